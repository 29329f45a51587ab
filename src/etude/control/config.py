"""A control recipe's tables."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from etude.core.settings import OPERATIONAL, Refers, Settings
from etude.runs.config import CheckpointConfig, LoggingConfig

Width = Annotated[int, Field(ge=1, le=65536)]


class ControlEnvConfig(Settings):
    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Refers.CODE]
    """`maintenance`, `quadruped`, a Gymnasium id, `file.py:Name` or `module:Name`."""


class PolicyConfig(Settings):
    hidden: list[Width] = [64, 64]
    """The widths of the actor's hidden layers, and of the critic's."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """Between the layers."""
    init: Literal["orthogonal", "uniform"] = "orthogonal"
    """An MLP's first weights. `uniform` is torch's default, which rsl_rl keeps."""
    actor: Annotated[str | None, Refers.CODE] = None
    """Your own module in place of the MLP, as `file.py:Name`: `Name(inputs, outputs)`."""
    critic: Annotated[str | None, Refers.CODE] = None
    """Your own critic, named as `actor` is. It has one output."""
    actor_inputs: list[str] | None = Field(None, min_length=1)
    """The keys that the actor sees. By default `policy` or `actor`, or all but `critic`."""
    critic_inputs: list[str] | None = Field(None, min_length=1)
    """The observation's keys that the critic sees. By default `critic`, or the actor's."""
    normalize: bool = True
    """Standardise each input by its running mean and deviation."""
    initial_std: float = Field(1.0, gt=0)
    """A continuous action's learned deviation at first, in halves of its range if it is finite."""


class ControlRolloutConfig(Settings):
    envs: int = Field(32, ge=1, le=1 << 20)
    """Environments that run side by side."""
    length: int = Field(128, ge=1, le=1 << 20)
    """Actions that each takes between two updates."""


class PPOConfig(Settings):
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """0 trusts the critic, and 1 the rewards."""
    clip: float = Field(0.2, gt=0)
    """How far a probability's ratio may move from 1 and still earn a gradient."""
    value_clip: float = Field(0.0, ge=0)
    """How far a value may move in one update, in the scaled reward's units. 0 turns it off."""
    value_weight: float = Field(0.5, gt=0)
    """The weight of the critic's squared error."""
    entropy_weight: float = Field(0.0, ge=0)
    """The weight of an entropy bonus."""
    reward_scale: float = Field(1.0, gt=0)
    """Rewards are multiplied by this for learning. Logs show them unscaled."""
    epochs: int = Field(4, ge=1)
    """Passes over each rollout."""
    minibatches: int = Field(8, ge=1)
    """Optimiser steps in each pass."""


class ControlOptimizerConfig(Settings):
    lr: float = Field(1e-3, gt=0)
    """Adam's learning rate at the start."""
    schedule: Literal["constant", "linear", "adaptive"] = "constant"
    """`linear` falls to 0 over `steps`; `adaptive` holds the KL near `target_kl`."""
    target_kl: float = Field(0.01, gt=0)
    """Between the policy that acted and the one being trained."""
    std_space: Literal["log", "linear"] = "log"
    """Adam moves a Gaussian's log-deviation, or the deviation itself, which then shrinks sooner."""
    eps: float = Field(1e-5, gt=0)
    """Adam's. It slows the weights whose gradients are no larger, as under small rewards."""
    max_grad_norm: float = Field(0.5, ge=0)
    """For the actor and the critic, each by itself. 0 turns clipping off."""

    @model_validator(mode="after")
    def _target_is_used(self) -> Self:
        default = type(self).model_fields["target_kl"].default
        if self.target_kl != default and self.schedule != "adaptive":
            raise ValueError("optimizer.target_kl needs optimizer.schedule = 'adaptive'.")
        return self


class ControlEvalConfig(Settings):
    every: Annotated[int, OPERATIONAL] = Field(50, ge=0)
    """Also before the first step and after the last. 0 turns evaluation off."""
    episodes: int = Field(32, ge=1, le=1 << 20)
    """One from each of this many fresh environments, with the same seed every time."""
    max_length: int = Field(10_000, ge=1)
    """An episode is cut after this many actions, and counted as `cut`."""
    greedy: bool = True
    """Take the likeliest actions. If false, draw them as training does."""
    shared: bool = False
    """Make every evaluation of an rsl_rl environment in the instance that trains."""
    video_seconds: Annotated[float, OPERATIONAL] = Field(10.0, ge=0, le=600)
    """How much of the first episode to record, if the environment can draw. 0 records nothing."""
    env: Annotated[dict[str, Any], Refers.ARGUMENT] = {}
    """Keys of `[env]` that differ in evaluation."""


class ControlRecipe(Settings):
    steps: Annotated[int, OPERATIONAL] = Field(100, ge=1)
    """How many updates to make."""
    seed: int = 0
    """Fixes the first weights, the environments and the actions."""
    device: Annotated[str, OPERATIONAL] = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """Where the networks, the rollout and a batched environment live."""
    compile: Annotated[bool, OPERATIONAL] = False
    """Use torch.compile for the loss and for your own networks. See [speed](control.md#speed)."""
    cuda_graph: Annotated[bool, OPERATIONAL] = True
    """On CUDA, replay each update as one graph, if that gives the plain update's weights."""
    env: ControlEnvConfig
    policy: PolicyConfig = PolicyConfig()
    rollout: ControlRolloutConfig = ControlRolloutConfig()
    algorithm: PPOConfig = PPOConfig()
    optimizer: ControlOptimizerConfig = ControlOptimizerConfig()
    eval: ControlEvalConfig = ControlEvalConfig()
    checkpoint: Annotated[CheckpointConfig, OPERATIONAL] = CheckpointConfig(every=50)
    logging: Annotated[LoggingConfig, OPERATIONAL] = LoggingConfig()

    @model_validator(mode="before")
    @classmethod
    def _checkpoints_are_rarer(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("checkpoint"), dict):
            return table
        defaults = cls.model_fields["checkpoint"].default.model_dump()
        return table | {"checkpoint": defaults | table["checkpoint"]}

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        size = self.rollout.envs * self.rollout.length
        if self.algorithm.minibatches > size:
            raise ValueError(f"algorithm.minibatches must be at most the rollout's {size} actions.")
        if "name" in self.eval.env:
            raise ValueError("eval.env may change the environment's keys, and not its name.")
        if self.eval.shared and self.eval.env:
            raise ValueError("eval.env needs an instance of its own, so eval.shared must be false.")
        return self
