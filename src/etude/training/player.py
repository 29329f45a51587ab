"""Playing episodes with loaded policies, for training and evaluation alike."""

import logging
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from etude.core.engines import Sampling
from etude.core.policy import Policy
from etude.envs.workload import Workload
from etude.rollout.background import Background
from etude.rollout.chat import ModelPolicy
from etude.rollout.groups import Seats
from etude.rollout.lockstep import Lockstep
from etude.rollout.stage import Stage, Venue
from etude.sampler.driver import Driver
from etude.training.config import Recipe
from etude.training.policies import LoadedPolicy
from etude.training.shared import Shared

log = logging.getLogger(__name__)

T = TypeVar("T")


class Player:
    def __init__(
        self,
        recipe: Recipe,
        workload: Workload,
        policies: Mapping[str, LoadedPolicy],
        shared: Shared,
        background: Background,
        venue: Venue | None = None,
        tend: Callable[[], None] = lambda: None,
    ) -> None:
        """`tend` is called now and then during a wait."""
        self._recipe, self._background, self._tend = recipe, background, tend
        background.closers.append(shared.close)
        self._driver = Driver(own for policy in policies.values() for own in policy.engines.stepped)
        self._layers = [layer for policy in policies.values() for layer in policy.engines.layers]
        self._samples_here = any(policy.engines.stepped for policy in policies.values())
        lockstep = Lockstep() if recipe.deterministic else None
        self._policies: dict[str, Policy] = {
            name: ModelPolicy(
                p.template, lockstep.gate(p.sampler) if lockstep else p.sampler, p.max_context
            )
            for name, p in policies.items()
        }
        self._policies |= shared.policies
        self._known_roles = {*workload.roles, *recipe.roles}
        rollout, recites = recipe.rollout, recipe.algorithm.imitates
        sampling = Sampling(rollout.max_tokens, rollout.temperature, stop=tuple(rollout.stop))
        self.seats = Seats(rollout.concurrency, lockstep)
        self.parts = workload.parts
        self.stages = [
            Stage(
                p.env.make,
                p.env.cls,
                self._cast,
                rollout,
                sampling,
                p.system_prompt,
                p.name,
                recites,
                shared.sandboxes,
                shared.commons,
                recipe.deterministic,
                venue,
            )
            for p in workload.parts
        ]

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return self._background.submit(coroutine)

    def wait(self, future: Future[T]) -> T:
        return self._driver.wait(future, self._check)

    def meanwhile(self) -> AbstractContextManager[None]:
        """In an asynchronous run, sampling goes on while the caller learns or saves."""
        if self._recipe.rollout.max_staleness and self._samples_here:
            return self._driver.meanwhile(self._layers)
        return nullcontext()

    def _check(self) -> None:
        self._background.check()
        self._tend()

    def _cast(self, role: str) -> tuple[str, Policy]:
        if role not in self._known_roles:
            self._known_roles.add(role)
            log.warning("The role %r is not under [roles], so [model] answers for it.", role)
        name = self._recipe.policy_of(role)
        return name, self._policies[name]
