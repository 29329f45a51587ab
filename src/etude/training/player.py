"""Playing episodes with loaded policies, for training and evaluation alike."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from etude.core.engines import Sampling
from etude.core.episode import Group
from etude.core.errors import NothingScored
from etude.core.policy import Policy
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.envs.registry import Environment
from etude.rollout.background import Background
from etude.rollout.chat import ModelPolicy
from etude.rollout.groups import play_groups
from etude.rollout.lockstep import Lockstep
from etude.rollout.machine import Stage
from etude.sampler.driver import Driver
from etude.training.config import Recipe
from etude.training.metrics import first_error, summarise_evaluation
from etude.training.policies import LoadedPolicy

log = logging.getLogger(__name__)

Tick = Callable[[], None]


class Player:
    def __init__(
        self,
        recipe: Recipe,
        env: Environment,
        policies: Mapping[str, LoadedPolicy],
        background: Background,
    ) -> None:
        self._recipe, self._background = recipe, background
        self._driver = Driver(policy.sampler for policy in policies.values())
        self._lockstep = lockstep = Lockstep() if recipe.deterministic else None
        self._policies = {
            name: ModelPolicy(
                p.template, lockstep.gate(p.sampler) if lockstep else p.sampler, p.max_context
            )
            for name, p in policies.items()
        }
        self._known_roles = {*env.cls.roles, *recipe.roles}
        rollout = recipe.rollout
        sampling = Sampling(rollout.max_tokens, rollout.temperature, stop=tuple(rollout.stop))
        self._stage = Stage(
            env.make, env.cls, self._cast, rollout, sampling, recipe.env.system_prompt
        )

    def roll_out(self, tasks: Sequence[Task], step: int, tick: Tick) -> list[Group]:
        size, seed = self._recipe.rollout.group_size, derive_seed(self._recipe.seed, step)
        return self._play(self._stage, tasks, size, seed, tick)

    def evaluate(self, tasks: Sequence[Task], tick: Tick) -> tuple[dict[str, Any], list[Group]]:
        """Every evaluation of a run uses the same seeds."""
        config, stage = self._recipe.eval, self._stage
        temperature = config.temperature
        if temperature is None:
            temperature = stage.sampling.temperature if config.samples > 1 else 0.0
        shaped = replace(
            stage.sampling, temperature=temperature, top_k=config.top_k, top_p=config.top_p
        )
        # Evaluation reports the environment's own reward: `on_truncation` is a device for training.
        unshaped = stage.config.model_copy(update={"on_truncation": "keep"})
        stage = replace(stage, sampling=shaped, config=unshaped)
        seed = derive_seed(self._recipe.seed, "eval")
        groups = self._play(stage, tasks, config.samples, seed, tick)
        summary = summarise_evaluation(groups)
        if summary["reward"] is None:
            raise NothingScored(f"No evaluation episode was scored: {first_error(groups)}.")
        return summary, groups

    def _play(
        self, stage: Stage, tasks: Sequence[Task], size: int, seed: int, tick: Tick
    ) -> list[Group]:
        playing = play_groups(stage, tasks, size, seed, self._lockstep, tick)
        return self._driver.wait(self._background.submit(playing), self._background.check)

    def _cast(self, role: str) -> tuple[str, Policy]:
        if role not in self._known_roles:
            self._known_roles.add(role)
            log.warning("The role %r is not under [roles], so [model] answers for it.", role)
        name = self._recipe.policy_of(role)
        return name, self._policies[name]
