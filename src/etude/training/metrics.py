"""What a step's or an evaluation's episodes add up to."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from etude.core.episode import Group

Z = 1.96
PASS_REWARD = 1.0
"""An episode passes, for pass@k, if it earns at least this."""


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group]
    played = [episode for episode in episodes if not episode.skipped]
    turns = [turn for episode in played for turn in episode.turns]
    summary = {
        "reward": mean(episode.reward for episode in episodes),
        "episodes": len(episodes),
        "unscored": sum(episode.reward is None for episode in episodes),
        "errors": sum(episode.error is not None for episode in played),
        "skipped": len(episodes) - len(played),
        "truncated": sum(episode.truncated for episode in episodes),
        "turns": mean(len(episode.turns) for episode in played),
        "reply_tokens": mean(sum(len(t.logprobs) for t in episode.turns) for episode in played),
        "tool_calls": sum(turn.tool_calls for turn in turns),
        "tool_errors": sum(turn.tool_errors for turn in turns),
    }
    if len(roles := episodes[0].rewards) > 1:
        summary |= {f"reward/{role}": mean(e.rewards[role] for e in episodes) for role in roles}
    for name in sorted({name for episode in episodes for name in episode.metrics}):
        summary[f"env/{name}"] = mean(episode.metrics.get(name) for episode in episodes)
    return summary


def summarise_evaluation(groups: Sequence[Group]) -> dict[str, Any]:
    """The task is the unit: its samples are not independent of each other."""
    scored = [[e.reward for e in group if e.reward is not None] for group in groups]
    means = [fmean(rewards) for rewards in scored if rewards]
    summary = summarise(groups)
    summary |= {"reward": mean(means), "interval": interval(means), "tasks": len(groups)}
    size = len(groups[0])
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        summary[f"pass@{k}"] = mean(pass_at(k, rewards) for rewards in scored if len(rewards) >= k)
    return summary


def interval(values: Sequence[float]) -> list[float] | None:
    """A 95% interval for the mean: Wilson's if every value is 0 or 1, else the normal one."""
    count = len(values)
    if count < 2:
        return None
    centre = fmean(values)
    if not set(values) <= {0, 1}:
        half = Z * stdev(values) / math.sqrt(count)
        return [centre - half, centre + half]
    shrink = 1 + Z**2 / count
    half = Z * math.sqrt(centre * (1 - centre) / count + (Z / count) ** 2 / 4) / shrink
    centre = (centre + Z**2 / (2 * count)) / shrink
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these episodes, drawn without replacement, include a pass."""
    failures = sum(reward < PASS_REWARD for reward in rewards)
    return 1 - math.comb(failures, k) / math.comb(len(rewards), k)


def first_error(groups: Sequence[Group]) -> str:
    """Why an episode went unscored, for when they all did."""
    episodes = [episode for group in groups for episode in group]
    for episode in sorted(episodes, key=lambda episode: episode.skipped):
        if episode.error:
            return f"task {episode.task_id}: {episode.error}"
    if all(episode.truncated for episode in episodes):
        return "every episode was truncated. Raise rollout.max_tokens, or set rollout.on_truncation"
    return "the environment gave every episode the reward None"
