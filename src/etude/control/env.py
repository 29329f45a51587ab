"""The interface of a batched environment."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space
from torch import Tensor

Observation = Tensor | Mapping[str, Tensor]
"""Each tensor has one row an environment. The key `action_mask` says which choices are allowed."""
MASK = "action_mask"


class Transition(NamedTuple):
    """What `BatchEnv.step` returns. Each tensor has one row an environment."""

    observation: Observation
    """Where an episode has ended, the first observation of the next one."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor | None = None
    """Ended by a time limit, so that what would have followed still has value."""
    final_observation: Observation | None = None
    """What an episode ended on. Needed when one is truncated; other rows are ignored."""
    metrics: Mapping[str, Tensor] | None = None
    """Read where an episode ends, and logged as `env/NAME`."""


class BatchEnv:
    """Environments that step together, in tensors, and begin again by themselves.

    The constructor takes `num_envs`, and `device` if it wants it. Its other typed parameters are
    the `[env]` keys.
    """

    num_envs: int
    action_space: Space[Any]
    """The action space of one environment."""
    hertz: float = 25
    """Actions in a second of video."""

    def reset(self, seed: int) -> Observation:
        raise NotImplementedError(f"{type(self).__name__} needs a method reset(self, seed).")

    def step(self, actions: Any) -> Transition:
        """`actions` is a tensor with a row for each environment, or a dict or tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} needs a method step(self, actions).")

    def baselines(self) -> Mapping[str, Callable[[Observation], Any]]:
        """Rules from observations to actions, which an evaluation scores beside the policy."""
        return {}

    def render(self) -> Any:
        """A picture of the first environment, as bytes of (height, width, 3), for videos."""

    def frame(self) -> Any:
        """The first environment's state just before an action, for `report`."""

    def report(self, frames: Sequence[Any], actions: Sequence[Any], folder: Path) -> None:
        """Write files that show an evaluation's first episode."""

    def close(self) -> None:
        pass
