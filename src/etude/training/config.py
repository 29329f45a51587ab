"""The whole recipe, put together from each component's own settings."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from etude.algorithms.config import AlgorithmConfig
from etude.core.errors import suggest
from etude.core.settings import OPERATIONAL, Settings
from etude.envs.config import EnvConfig
from etude.learner.config import LearnerConfig
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.optim.config import OptimizerConfig
from etude.rollout.config import RolloutConfig
from etude.sampler.config import SamplerConfig


class EvalConfig(Settings):
    every: Annotated[int, OPERATIONAL] = Field(10, ge=0)
    """Also before the first step and after the last. 0 turns evaluation off."""
    tasks: int | None = Field(None, ge=1)
    """Use a fixed random sample of this many. By default, all."""
    samples: int = Field(1, ge=1)
    """Episodes of each task: the largest k of pass@k."""
    temperature: float | None = Field(None, ge=0)
    """By default 0 (greedy) for one sample, and `rollout.temperature` for more."""
    top_k: int = Field(0, ge=0)
    """Sample among the k likeliest tokens. 0 is all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""

    @model_validator(mode="after")
    def _greedy_is_one_sample(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("eval.samples above 1 needs eval.temperature above 0.")
        greedy = self.temperature == 0 or (self.temperature is None and self.samples == 1)
        if greedy and (self.top_k or self.top_p < 1):
            raise ValueError("eval.top_k and eval.top_p need eval.temperature above 0.")
        return self


class CheckpointConfig(Settings):
    every: int = Field(10, ge=0)
    """Also after the last step, on Ctrl-C, and at a best evaluation. 0 saves only then."""
    keep: int = Field(2, ge=1)
    """How many of the newest are kept, besides the best."""


class Recipe(Settings):
    steps: Annotated[int, OPERATIONAL] = Field(30, ge=1)
    """How many updates to make."""
    seed: int = 0
    """Fixes the order of tasks, every sample's seed, and a new adapter's weights."""
    deterministic: bool = False
    """Sample in waves, so that on a CPU a run and its resume are bit-exact."""
    model: ModelConfig = ModelConfig()
    policies: dict[str, ModelConfig] = {}
    """More policies by name, each with the keys of `[model]`."""
    roles: dict[str, str] = {}
    """The policy that plays each role. A role that is not listed is played by `[model]`."""
    env: EnvConfig
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sampler: Annotated[SamplerConfig, OPERATIONAL] = SamplerConfig()
    learner: Annotated[LearnerConfig, OPERATIONAL] = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, OPERATIONAL] = CheckpointConfig()

    @model_validator(mode="before")
    @classmethod
    def _temperature_only(cls, table: Any) -> Any:
        rollout = table.get("rollout") if isinstance(table, dict) else None
        for key in ("top_k", "top_p"):
            if isinstance(rollout, dict) and key in rollout:
                raise ValueError(
                    f"rollout.{key} is refused: training samples with temperature only, or its "
                    f"gradient would be biased. For evaluation, set eval.{key}."
                )
        return table

    @model_validator(mode="after")
    def _roles_meet_policies(self) -> Self:
        for name, policy in self.policies.items():
            if name == DEFAULT_POLICY or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
                raise ValueError(
                    f"policies.{name}: a policy's name is letters, digits, - and _, and is not "
                    f"{DEFAULT_POLICY!r}, which is [model]."
                )
            if "name" not in policy.model_fields_set:
                raise ValueError(f"policies.{name}.name is not set.")
            if name not in self.roles.values():
                raise ValueError(f"No role is played by policies.{name}. Add one under [roles].")
        for role, name in self.roles.items():
            if name not in self.models:
                hint = suggest(name, self.models)
                raise ValueError(f"roles.{role}: there is no policy {name!r}. {hint}")
        return self

    @property
    def models(self) -> dict[str, ModelConfig]:
        return {DEFAULT_POLICY: self.model, **self.policies}

    def policy_of(self, role: str) -> str:
        return self.roles.get(role, DEFAULT_POLICY)
