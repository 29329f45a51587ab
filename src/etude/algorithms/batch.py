"""From scored groups to what one policy's learner is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from etude.algorithms.advantages import group_relative
from etude.algorithms.config import AlgorithmConfig
from etude.core.engines import Branch, Datum
from etude.core.episode import Episode, Group, Turn


@dataclass
class Batch:
    data: list[Datum] = field(default_factory=list)
    """The episodes whose loss does not vanish."""
    tokens_flat: int = 0
    """The summed lengths of all the policy's episodes."""
    tokens_skipped: int = 0
    """The part of that in episodes that are unscored, or whose loss vanishes."""
    groups: int = 0
    groups_with_signal: int = 0


def build_batch(groups: Sequence[Group], roles: Sequence[str], config: AlgorithmConfig) -> Batch:
    """Advantages are taken within a group and a role. The loss is a mean over scored tokens."""
    batch = Batch()
    kept, scored_tokens = [], 0
    for group in groups:
        for role in roles:
            rewards = [episode.rewards[role] for episode in group]
            advantages = group_relative(rewards, config.divide_by_std)
            batch.groups += 1
            batch.groups_with_signal += any(advantages)
            for episode, reward, advantage in zip(group, rewards, advantages, strict=True):
                turns = [t for t in episode.turns if t.role == role and t.end > t.start]
                length = sum(len(episode.branches[i]) for i in {turn.branch for turn in turns})
                batch.tokens_flat += length
                if reward is not None:
                    scored_tokens += sum(turn.end - turn.start for turn in turns)
                if turns and reward is not None and (advantage or config.kl):
                    kept.append((episode, turns, advantage))
                else:
                    batch.tokens_skipped += length
    batch.data = [_datum(*entry, weight=1 / scored_tokens) for entry in kept]
    return batch


def _datum(episode: Episode, turns: Sequence[Turn], advantage: float, weight: float) -> Datum:
    targets: dict[int, list[int]] = {}
    for turn in turns:  # a role never returns to an earlier branch, so these stay in order
        targets.setdefault(turn.branch, []).extend(range(turn.start, turn.end))
    sampled = np.array([logprob for turn in turns for logprob in turn.logprobs], dtype=np.float32)
    return Datum(
        [Branch(episode.branches[i], positions) for i, positions in targets.items()],
        {
            "sampled_logprobs": sampled,
            "advantages": np.full_like(sampled, advantage),
            "weights": np.full_like(sampled, weight),
        },
    )
