"""Playing episodes with loaded policies, for training and evaluation alike."""

import logging
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from etude.core.engines import SamplingParams
from etude.core.policy import ChatPolicy
from etude.envs.workload import Workload
from etude.rollout.context import RemoteRunner, RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import GroupRunner
from etude.rollout.lockstep import Lockstep
from etude.rollout.policies.model import ModelPolicy
from etude.sampler.loop import EngineLoop
from etude.training.config import Recipe
from etude.training.policies import LoadedPolicy
from etude.training.resources import RunResources

log = logging.getLogger(__name__)

T = TypeVar("T")


class RolloutWorker:
    def __init__(
        self,
        recipe: Recipe,
        workload: Workload,
        policies: Mapping[str, LoadedPolicy],
        shared: RunResources,
        background: EventLoopThread,
        remote_runner: RemoteRunner | None = None,
        check_health: Callable[[], None] = lambda: None,
    ) -> None:
        """`tend` is called now and then during a wait."""
        self._recipe, self._background, self._check_health = recipe, background, check_health
        background.closers.append(shared.close)
        self._engine_loop = EngineLoop(
            own for policy in policies.values() for own in policy.engines.stepped
        )
        self._layers = [layer for policy in policies.values() for layer in policy.engines.layers]
        self._samples_here = any(policy.engines.stepped for policy in policies.values())
        lockstep = Lockstep() if recipe.deterministic else None
        self._policies: dict[str, ChatPolicy] = {
            name: ModelPolicy(
                p.template, lockstep.gate(p.sampler) if lockstep else p.sampler, p.max_context
            )
            for name, p in policies.items()
        }
        self._policies |= shared.policies
        self._known_roles = {*workload.roles, *recipe.roles}
        rollout, is_sft = recipe.rollout, recipe.algorithm.is_sft
        sampling = SamplingParams(rollout.max_tokens, rollout.temperature, stop=tuple(rollout.stop))
        self.runner = GroupRunner(rollout.concurrency, lockstep)
        self.parts = workload.parts
        self.contexts = [
            RolloutContext(
                p.env.make,
                p.env.cls,
                self._policy_for_role,
                rollout,
                sampling,
                p.system_prompt,
                p.name,
                is_sft,
                shared.sandboxes,
                shared.resources,
                recipe.deterministic,
                remote_runner,
            )
            for p in workload.parts
        ]

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return self._background.submit(coroutine)

    def wait(self, future: Future[T]) -> T:
        return self._engine_loop.run_until(future, self._check)

    def meanwhile(self) -> AbstractContextManager[None]:
        """In an asynchronous run, sampling goes on while the caller learns or saves."""
        if self._recipe.rollout.max_staleness and self._samples_here:
            return self._engine_loop.in_background(self._layers)
        return nullcontext()

    def _check(self) -> None:
        self._background.check()
        self._check_health()

    def _policy_for_role(self, role: str) -> tuple[str, ChatPolicy]:
        if role not in self._known_roles:
            self._known_roles.add(role)
            log.warning("The role %r is not under [roles], so [model] answers for it.", role)
        name = self._recipe.policy_of(role)
        return name, self._policies[name]
