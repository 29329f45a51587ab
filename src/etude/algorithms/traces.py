"""A trace: one role's side of one episode, with an array entry for each token that it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from etude.algorithms.advantages import Doubles, by_turn, differ
from etude.algorithms.config import AlgorithmConfig
from etude.core.engines import Branch, Datum
from etude.core.episode import Episode, Group, Turn


@dataclass
class Trace:
    episode: Episode
    turns: list[Turn]
    reward: float = 0.0
    turn_rewards: Doubles = field(default_factory=lambda: np.empty(0))
    """They add up to `reward`, unless there are no turns."""
    length_costs: Doubles = field(default_factory=lambda: np.empty(0))
    """One for each turn. They are kept apart from what the environment gave."""
    inputs: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    loss_weights: Doubles | None = None
    """For SFT: what each token's loss is multiplied by, which is its message's weight."""

    @classmethod
    def of(cls, episode: Episode, role: str) -> "Trace":
        turns = [turn for turn in episode.turns if turn.role == role and turn.end > turn.start]
        reward, earned = episode.rewards[role] or 0.0, np.array([t.reward for t in turns], float)
        earned[-1:] += reward - earned.sum()  # what `score_group` or `on_truncation` changed
        trace = cls(episode, turns, reward, earned, np.zeros(len(turns)))
        if sampled := [logprob for turn in turns for logprob in turn.logprobs]:
            trace.put("sampled_logprobs", sampled)
        return trace

    @property
    def sizes(self) -> list[int]:
        return [turn.end - turn.start for turn in self.turns]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def length(self) -> int:
        """Its tokens with their context, as plain sequences."""
        return sum(len(self.episode.branches[i]) for i in {turn.branch for turn in self.turns})

    @property
    def versions(self) -> NDArray[np.int64]:
        return np.array([version for turn in self.turns for version in turn.versions], np.int64)

    @property
    def has_gradient(self) -> bool:
        """Whether its advantages or its own entropy bonus give it one."""
        return bool(self.inputs["advantages"].any()) or "entropy_bonus" in self.inputs

    def put(self, name: str, values: ArrayLike) -> None:
        """One value, or one for each token."""
        self.inputs[name] = np.full(self.size, values, dtype=np.float32)

    def charge_length(self, penalty: float, free: int, max_tokens: int) -> None:
        over = np.maximum(np.array(self.sizes, dtype=np.float64) - free, 0)
        self.length_costs = penalty * over / (max_tokens - free)

    def mark_turns(self, trained: bool, credited: bool) -> None:
        """For whoever reads the episode."""
        parts = np.split(self.inputs["advantages"], np.cumsum(self.sizes, dtype=np.int64))
        for turn, own in zip(self.turns, parts[:-1], strict=True):
            turn.advantage = float(f"{own.mean():.6g}") if credited else None
            turn.trained = trained

    def datum(self) -> Datum:
        targets: dict[int, list[int]] = {}
        for turn in self.turns:  # a role never returns to an earlier branch, so these stay in order
            targets.setdefault(turn.branch, []).extend(range(turn.start, turn.end))
        branches, images = self.episode.branches, self.episode.images
        return Datum([Branch(branches[i], at, images) for i, at in targets.items()], self.inputs)


def usable(episode: Episode, role: str, config: AlgorithmConfig) -> bool:
    return episode.rewards[role] is not None if config.rewarded else episode.error is None


def traces_of(group: Group, role: str, config: AlgorithmConfig) -> list[Trace]:
    """Of the episodes that can be learned from."""
    traces = [Trace.of(episode, role) for episode in group if usable(episode, role, config)]
    if config.is_sft:
        for trace in traces:
            weights = [turn.info.get("weight", 1.0) for turn in trace.turns]
            trace.loss_weights = np.repeat(np.array(weights, np.float64), trace.sizes)
    return traces


def has_signal(group: Group, roles: Sequence[str], config: AlgorithmConfig) -> bool:
    """Whether the environment's own rewards tell its episodes apart."""
    for role in set(roles) & group[0].rewards.keys():
        traces = traces_of(group, role, config)
        compared: Sequence[Sequence[float]] = [[trace.reward for trace in traces]]
        if config.advantage == "returns":
            compared = by_turn([trace.turn_rewards for trace in traces], config.gamma)
        if any(map(differ, compared)):
            return True
    return False
