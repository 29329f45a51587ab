"""The trainer's side of rollouts, for training and evaluation alike.

Episodes are coroutines on the event loop's thread, and their requests wait in a sampler's queue.
A local sampler has no thread: the main thread steps it in `run_until`, and in an asynchronous run
a helper does so `while_learning`. All methods here are for the main thread.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from etude.core.engines import Request, Sample, SamplingParams, TokenGenerator
from etude.core.policy import ChatPolicy
from etude.envs.workload import Workload
from etude.rollout.config import RolloutConfig
from etude.rollout.context import Executor, RolloutContext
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


def _training_params(config: RolloutConfig, policies: Collection[LoadedPolicy]) -> SamplingParams:
    replays = config.router_replay is not False and any(p.replays_routes for p in policies)
    return SamplingParams(
        config.max_tokens,
        config.temperature,
        config.max_candidates,
        config.top_p,
        tuple(config.stop),
        reports_candidates=config.max_candidates > 0,
        reports_routes=replays,
        format=config.format,
        thinking_budget=config.thinking_budget,
        reports_masks=True,
    )


@dataclass(frozen=True, eq=False)
class _OwnReports:
    """A policy's sampler, asked only for the candidates and routes that its learner will read."""

    policy: LoadedPolicy

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        policy, narrowed = self.policy, []
        for request in requests:
            sampling = replace(
                request.sampling,
                reports_candidates=request.sampling.reports_candidates and policy.trains,
                reports_routes=request.sampling.reports_routes and policy.replays_routes,
            )
            narrowed.append(replace(request, sampling=sampling))
        return await policy.sampler.sample(narrowed)


class RolloutManager:
    def __init__(
        self,
        recipe: Recipe,
        workload: Workload,
        policies: Mapping[str, LoadedPolicy],
        resources: RunResources,
        event_loop: EventLoopThread,
        executor: Executor,
        check_health: Callable[[], None],
    ) -> None:
        """`check_health` is called about once a second while there is nothing to sample."""
        self.policies = policies
        self.parts = workload.parts
        self._recipe = recipe
        self._event_loop = event_loop
        self._check_health = check_health
        event_loop.closers.append(resources.close)

        engines = [policy.engines for policy in policies.values()]
        local_samplers = [each.stepped for each in engines if each.stepped]
        self._engine_loop = EngineLoop(local_samplers)
        self._samples_in_background = bool(local_samplers and recipe.rollout.max_staleness)
        self._threaded_layers = [layer for each in engines for layer in each.threaded_layers]

        lockstep = Lockstep() if recipe.deterministic else None
        self._chat_policies: dict[str, ChatPolicy] = dict(resources.policies)
        sampling = _training_params(recipe.rollout, policies.values())
        for name, policy in policies.items():
            sampler: TokenGenerator = policy.sampler
            if sampling.reports_routes or sampling.reports_candidates:
                sampler = _OwnReports(policy)
            if lockstep:
                sampler = lockstep.gate(sampler)
            self._chat_policies[name] = ModelPolicy(policy.template, sampler, policy.max_context)
        self._known_roles = {*workload.roles, *recipe.roles}

        config = recipe.rollout
        self.groups = GroupRunner(config.concurrency, lockstep, executor)
        self.contexts = [
            RolloutContext(
                part.env.make,
                part.env.cls,
                self.policy_for_role,
                config,
                sampling,
                part.system_prompt,
                part.name,
                resources.sandboxes,
                resources.resources,
                recipe.deterministic,
            )
            for part in workload.parts
        ]

    def sync_weights(self, step: int) -> None:
        """Give the samplers the weights that `step` steps have made."""
        recipe = self._recipe
        for policy in self.policies.values():
            if snapshots := policy.engines.snapshots:
                version = snapshots.step
            else:
                version = step if policy.trains else 0
            may_be_asleep = policy.trains and not recipe.rollout.max_staleness
            # A resumed run has no KV cache, so in a deterministic one frozen policies keep none.
            if policy.sampler.version != version or may_be_asleep or recipe.deterministic:
                policy.sampler.update_weights(version)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the episodes' event loop."""
        return self._event_loop.submit(coroutine)

    def run_until(self, future: Future[T]) -> T:
        """Sample on this thread until `future` is done, and return its result."""
        return self._engine_loop.run_until(future, self._on_idle)

    def while_learning(self) -> AbstractContextManager[None]:
        """A synchronous run's samplers free their memory. An asynchronous run's keep sampling."""
        if not self._recipe.rollout.max_staleness:
            for policy in self.policies.values():
                if policy.trains:
                    policy.sampler.sleep()
        return self.in_background()

    def in_background(self) -> AbstractContextManager[None]:
        """In an asynchronous run, sampling goes on during the block."""
        if self._samples_in_background:
            return self._engine_loop.in_background(self._threaded_layers)
        return nullcontext()

    def counters(self) -> Counter[str]:
        """The samplers' running totals, by the name of their metric."""
        totals: Counter[str] = Counter()
        for policy in self.policies.values():
            totals.update(policy.sampler.counters())
        return totals

    def policy_for_role(
        self, role: str, cast: Mapping[str, str] | None = None
    ) -> tuple[str, ChatPolicy]:
        """`cast` takes the place of the recipe's `[roles]`, for the roles that it has."""
        if role not in self._known_roles:
            self._known_roles.add(role)
            log.warning("The role %r is not under [roles], so [model] answers for it.", role)
        name = (cast or {}).get(role) or self._recipe.policy_of(role)
        return name, self._chat_policies[name]

    def _on_idle(self) -> None:
        self._event_loop.check()
        self._check_health()
