"""The whole recipe, put together from each component's own settings."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from etude.algorithms.config import ASYNC_DEFAULT, PRESETS, AlgorithmConfig, preset_loss
from etude.algorithms.preferences import DpoLoss
from etude.core.errors import suggest
from etude.core.settings import OPERATIONAL, Settings
from etude.engines.config import ClusterConfig
from etude.envs.config import EnvConfig
from etude.learner.config import LearnerConfig
from etude.model.config import DEFAULT_POLICY, KEYS_BY_KIND, ModelConfig
from etude.optim.config import OptimizerConfig
from etude.rollout.config import RolloutConfig
from etude.runs.config import CheckpointConfig, LoggingConfig
from etude.sampler.config import SamplerConfig
from etude.sandbox.config import SandboxConfig

TEACHER = "teacher"
REFERENCE = "reference"
EARLIER = "_earlier"
"""The policy that plays earlier selves for a rating, if the recipe has no pool."""
OFFLINE_BATCH = 16
PREFERENCE_LR = {False: 1e-6, True: 1e-5}
"""Without LoRA and with it. These losses push replies down without bound, so they go slowly."""


def default_anchor(quantization: str | None) -> str:
    """The `clip` loss's. Importance weights correct for FP8, so that its noise is not clipped."""
    return "learner" if quantization else "sampler"


def _with_preference_lr(table: dict[str, Any]) -> dict[str, Any]:
    model, optimizer = table.get("model", {}), table.get("optimizer", {})
    if not (isinstance(model, dict) and isinstance(optimizer, dict)) or optimizer.get("lr"):
        return table
    lr = PREFERENCE_LR[model.get("lora_rank") not in (None, 0, "0")]
    return table | {"optimizer": optimizer | {"lr": lr}}


class EvalConfig(Settings):
    every: Annotated[int, OPERATIONAL] = Field(10, ge=0)
    """Also before the first step and after the last. 0 turns evaluation off."""
    tasks: int | None = Field(None, ge=1)
    """Use a fixed random sample of this many, from each part of a mix. By default, all."""
    samples: int = Field(1, ge=1)
    """Episodes of each task: the largest k of pass@k."""
    temperature: float | None = Field(None, ge=0)
    """By default 0 (greedy) for one sample, and `rollout.temperature` for more or for `distill`."""
    top_k: int = Field(0, ge=0)
    """Sample among the k likeliest tokens. 0 is all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    rating: bool | None = None
    """In a game of two roles, [rate](games.md#ratings) the weights by games against earlier ones.
    By default, if there is a pool of past selves."""
    opponents: list[str] = []
    """In such a game, `[policies]` that each evaluation also plays from both seats."""
    games: Annotated[int | None, OPERATIONAL] = Field(None, ge=1)
    """Games in each role of such a match. By default as many as the evaluation has episodes, up to
    50."""

    @model_validator(mode="after")
    def _greedy_is_one_sample(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("eval.samples above 1 needs eval.temperature above 0.")
        greedy = self.temperature == 0 or (self.temperature is None and self.samples == 1)
        if greedy and (self.top_k or self.top_p < 1):
            raise ValueError("eval.top_k and eval.top_p need eval.temperature above 0.")
        return self


class CurriculumConfig(Settings):
    keep_easy: float = Field(1.0, ge=0.01, le=1)
    """The chance that an easy task is played when its turn comes."""
    keep_hard: float = Field(1.0, ge=0.01, le=1)
    """The same, for a hard one."""
    easy_from: float = Field(0.9, gt=0, le=1)
    """A task is easy if at least this share of its last group solved it."""
    hard_up_to: float = Field(0.1, ge=0, lt=1)
    """It is hard if at most this share did."""

    @model_validator(mode="after")
    def _pools_are_used(self) -> Self:
        if self.hard_up_to >= self.easy_from:
            raise ValueError("curriculum.hard_up_to must be below curriculum.easy_from.")
        if self.thins:
            return self
        for key, value in self:
            if value != type(self).model_fields[key].default:
                raise ValueError(f"curriculum.{key} needs keep_easy or keep_hard below 1.")
        return self

    @property
    def thins(self) -> bool:
        """Whether any task is ever passed over."""
        return min(self.keep_easy, self.keep_hard) < 1


class Recipe(Settings):
    steps: Annotated[int, OPERATIONAL] = Field(30, ge=1)
    """How many batches to learn from."""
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
    curriculum: CurriculumConfig = CurriculumConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sampler: Annotated[SamplerConfig, OPERATIONAL] = SamplerConfig()
    learner: Annotated[LearnerConfig, OPERATIONAL] = LearnerConfig()
    cluster: Annotated[ClusterConfig, OPERATIONAL] = ClusterConfig()
    sandbox: SandboxConfig = SandboxConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, OPERATIONAL] = CheckpointConfig()
    logging: Annotated[LoggingConfig, OPERATIONAL] = LoggingConfig()

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_follow_other_tables(cls, table: Any) -> Any:
        names = ("algorithm", "rollout", "env")
        if not isinstance(table, dict) or not all(
            isinstance(table.get(n, {}), dict) for n in names
        ):
            return table
        algorithm, rollout, env = (dict(table.get(name, {})) for name in names)
        if rollout.get("max_staleness") not in (None, 0, "0") and "loss" not in algorithm:
            algorithm.setdefault("name", ASYNC_DEFAULT)
        is_offline = preset_loss(str(algorithm.get("name"))).learns_from != "tasks"
        if is_offline or algorithm.get("name") in ("distill", "self_distill"):
            env.setdefault("name", "chat")
        if is_offline:
            rollout.setdefault("tasks_per_step", OFFLINE_BATCH)
        if issubclass(preset_loss(str(algorithm.get("name"))), DpoLoss):
            table = _with_preference_lr(table)
        sampler, name = table.get("sampler"), algorithm.get("name", "grpo")
        quantization = sampler.get("quantization") if isinstance(sampler, dict) else None
        if quantization and (PRESETS.get(str(name), {}) | algorithm).get("loss", "clip") == "clip":
            algorithm.setdefault("anchor", default_anchor(quantization))
        return table | {"algorithm": algorithm, "rollout": rollout, "env": env}

    @model_validator(mode="after")
    def _engines_agree(self) -> Self:
        cluster, sampler = self.cluster, self.sampler
        if sampler.backend == "vllm" and self.deterministic:
            raise ValueError(
                "vLLM's samples are not repeatable, so deterministic needs the built-in sampler."
            )
        held, budget = self.rollout.format, self.rollout.thinking_budget
        if sampler.backend == "vllm" and held and budget is not None:
            raise ValueError(
                f"vLLM cannot go on in mid-format, so rollout.{held.kind} with "
                "rollout.thinking_budget needs the built-in sampler."
            )
        if not cluster.address:
            return self
        if sampler.base_url and cluster.sampler_count > 1:
            raise ValueError("sampler.base_url is one server, so cluster.samplers must be 1.")
        if sampler.gpus > 1 and cluster.colocated:
            raise ValueError(
                "A colocated sampler has its rank's one GPU. For sampler.gpus above 1, set "
                "cluster.placement = 'disaggregated'."
            )
        if any(":" in config.device for config in self.models.values()):
            raise ValueError(
                "Ray gives each worker its GPU, so model.device names no index on a cluster."
            )
        if cluster.env_workers and self.rollout.workers:
            raise ValueError(
                "Set rollout.workers for processes on this machine, or cluster.env_workers for "
                "Ray actors, not both."
            )
        return self

    @model_validator(mode="after")
    def _algorithm_agrees(self) -> Self:
        algorithm, rollout = self.algorithm, self.rollout
        if self.deterministic and rollout.max_staleness:
            raise ValueError(
                "deterministic needs rollout.max_staleness = 0: timing decides which weights an "
                "asynchronous episode meets."
            )
        if algorithm.is_offline and rollout.max_staleness:
            raise ValueError(
                f"{algorithm.name} samples nothing, so rollout.max_staleness must be 0."
            )
        if algorithm.is_offline and (rollout.max_candidates or rollout.router_replay):
            raise ValueError(
                f"{algorithm.name} samples nothing, so rollout.top_k, top_p and router_replay have "
                "no effect."
            )
        if algorithm.learns_from == "labels" and rollout.tasks_per_step < 2:
            raise ValueError(
                "kto measures its baseline on other rows' replies, so rollout.tasks_per_step must "
                "be at least 2."
            )
        if self.curriculum.thins and not algorithm.rewarded:
            raise ValueError(f"[curriculum] goes by rewards, which {algorithm.name} does not use.")
        parts = self.env.parts
        if unknown := algorithm.teachers.keys() - parts.keys():
            hint = suggest(min(unknown), parts) if parts else "It is for env.name = 'mix'."
            raise ValueError(f"algorithm.teachers.{min(unknown)} names no part of a mix. {hint}")
        for name in self.scorers:
            if name not in self.policies:
                raise ValueError(f"{algorithm.name} needs a teacher: set policies.{name}.name.")
        not_local = self.models.keys() - self.local_models.keys()
        if not algorithm.rewarded and not_local & {DEFAULT_POLICY, *self.scorers}:
            raise ValueError(
                f"{algorithm.name} needs log-probs, which no base_url or script gives."
            )
        if algorithm.minibatches > rollout.tasks_per_step:
            raise ValueError(
                "algorithm.minibatches take whole groups, so it must be at most "
                "rollout.tasks_per_step."
            )
        if algorithm.length_free >= rollout.max_tokens:
            raise ValueError("algorithm.length_free must be below rollout.max_tokens.")
        if self.optimizer.value_lr != OptimizerConfig().value_lr and not algorithm.has_values:
            raise ValueError(
                "optimizer.value_lr is for a value head, which only algorithm.name = 'ppo' has."
            )
        return self

    @model_validator(mode="after")
    def _roles_meet_policies(self) -> Self:
        for name, policy in self.policies.items():
            if name == DEFAULT_POLICY or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
                raise ValueError(
                    f"policies.{name}: a policy's name is letters, digits, - and _, and is not "
                    f"{DEFAULT_POLICY!r}, which is [model]."
                )
            if not {"name", "script", "past"} & policy.model_fields_set:
                raise ValueError(f"policies.{name}.name is not set.")
            if name not in (*self.roles.values(), *self.scorers, *self.eval.opponents):
                raise ValueError(f"No role is played by policies.{name}. Add one under [roles].")
        written = {DEFAULT_POLICY: self.model, **self.policies}
        for name, config in written.items():
            past = config.past
            if past and (past not in written or not written[past].is_trainable):
                raise ValueError(
                    f"The past of {name!r} must be a policy that is trained, not {past!r}."
                )
        fixed = [name for name, policy in self.policies.items() if not policy.past]
        for name in self.eval.opponents:
            if name not in fixed:
                raise ValueError(
                    f"eval.opponents: {name!r} is not a script, a model or an endpoint under "
                    f"[policies]. {suggest(name, fixed)}"
                )
        for role, name in self.roles.items():
            if name not in written:
                hint = suggest(name, written)
                raise ValueError(f"roles.{role}: there is no policy {name!r}. {hint}")
        return self

    @property
    def models(self) -> dict[str, ModelConfig]:
        """Every policy by name. A pool of past selves has the settings of their policy."""
        models = {DEFAULT_POLICY: self.model, **self.policies}
        has_pool = any(config.past for config in models.values())
        if self.eval.rating and self.model.is_trainable and not has_pool:
            models[EARLIER] = ModelConfig(past=DEFAULT_POLICY)
        for name, config in list(models.items()):
            if config.past and config.past in models:
                pool_keys = {key: getattr(config, key) for key in KEYS_BY_KIND["past"]}
                models[name] = models[config.past].model_copy(update=pool_keys)
        return models

    @property
    def local_models(self) -> dict[str, ModelConfig]:
        return {name: config for name, config in self.models.items() if config.is_local}

    @property
    def scorers(self) -> list[str]:
        """The frozen policies whose log-probs the loss reads: teachers, or a reference."""
        if self.algorithm.prefers and self.algorithm.has_reference and REFERENCE in self.policies:
            return [REFERENCE]
        if not self.algorithm.distils or self.algorithm.teaches_itself:
            return []
        return list(dict.fromkeys(map(self.teacher_of, self.env.parts or [None])))

    @property
    def measures_teacher_kl(self) -> bool:
        """Whether evaluations do. A hinted self is no fixed mark to measure against."""
        return self.algorithm.distils and not self.algorithm.teaches_itself

    def teacher_of(self, part: str | None) -> str:
        return self.algorithm.teachers.get(part or "", TEACHER)

    @property
    def group_size(self) -> int:
        return 1 if self.algorithm.is_offline else self.rollout.group_size

    @property
    def rollout_workers(self) -> int:
        """How many processes or Ray actors play the episodes."""
        if self.cluster.address and self.cluster.env_workers:
            return self.cluster.env_workers
        return self.rollout.workers

    @property
    def temperature(self) -> float:
        return 1.0 if self.algorithm.is_offline else self.rollout.temperature

    def rate(self, step: int, policy: str) -> float:
        return self.optimizer.rate(step, self.steps, self.models[policy].lora_rank > 0)

    def changed(self, **tables: Mapping[str, Any]) -> Self:
        """A copy with these keys of these tables replaced. It is not validated again."""
        new = {name: getattr(self, name).model_copy(update=keys) for name, keys in tables.items()}
        return self.model_copy(update=new)

    def trained_roles(self, roles: list[str]) -> list[str]:
        return [role for role in roles if self.models[self.policy_of(role)].is_trainable]

    def policy_of(self, role: str) -> str:
        return self.roles.get(role, DEFAULT_POLICY)
