"""What a step's or an evaluation's episodes add up to."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from etude.core.episode import Episode, Group
from etude.core.intervals import interval
from etude.rollout.machine import WITHOUT_SKILLS
from etude.skills.config import CURATOR

"""An episode passes, for pass@k, if it earns at least this."""


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def by_part(
    groups: Sequence[Group], summarise: Callable[[Sequence[Group]], dict[str, Any]]
) -> dict[str, Any]:
    """The summary of all, and of each part of a mix as `parts/NAME/KEY`."""
    summary = summarise(groups)
    for part in sorted({group[0].part for group in groups if group[0].part}):
        own = summarise([group for group in groups if group[0].part == part])
        summary |= {f"parts/{part}/{key}": value for key, value in own.items()}
    return summary


def is_unscored(episode: Episode, rewarded: bool) -> bool:
    """An algorithm that uses no reward loses only the episodes that failed."""
    return episode.reward is None if rewarded else episode.error is not None


def summarise(groups: Sequence[Group], rewarded: bool = True) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group]
    played = [episode for episode in episodes if not episode.skipped]
    turns = [turn for episode in played for turn in episode.turns]
    summary = {
        "reward": mean(episode.reward for episode in episodes),
        "reward_max": max((e.reward for e in episodes if e.reward is not None), default=None),
        "episodes": len(episodes),
        "unscored": sum(is_unscored(episode, rewarded) for episode in episodes),
        "errors": sum(episode.error is not None for episode in played),
        "skipped": len(episodes) - len(played),
        "truncated": sum(episode.truncated for episode in episodes),
        "turns": mean(len(episode.turns) for episode in played),
        "reply_tokens": mean(sum(t.end - t.start for t in episode.turns) for episode in played),
        "tool_calls": sum(turn.tool_calls for turn in turns),
        "tool_errors": sum(turn.tool_errors for turn in turns),
    }
    for role in dict.fromkeys(role for e in episodes if len(e.rewards) > 1 for role in e.rewards):
        summary[f"reward/{role}"] = mean(episode.rewards.get(role) for episode in episodes)
    for name in sorted({name for episode in episodes for name in episode.metrics}):
        summary[f"env/{name}"] = mean(episode.metrics.get(name) for episode in episodes)
    return summary


def summarise_evaluation(
    groups: Sequence[Group], solved: float, rewarded: bool = True
) -> dict[str, Any]:
    """The task is the unit: its samples are not independent of each other."""
    scored = [[e.reward for e in group if e.reward is not None] for group in groups]
    means = [fmean(rewards) for rewards in scored if rewards]
    summary = summarise(groups, rewarded)
    summary |= {"reward": mean(means), "reward_interval": interval(means), "tasks": len(groups)}
    summary |= _paired(groups)
    if groups[0][0].role == CURATOR and "env/first_success" in summary:  # its reward is no pass
        shares = (mean(e.metrics.get("success") for e in group) for group in groups)
        return summary | {"success_interval": interval([s for s in shares if s is not None])}
    size, passes = len(groups[0]), [[reward >= solved for reward in own] for own in scored]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        summary[f"pass@{k}"] = mean(pass_at(k, own) for own in passes if len(own) >= k)
    return summary


def _paired(groups: Sequence[Group]) -> dict[str, Any]:
    """What a skill library gains, over the episodes that were scored both with it and without."""

    def gain(episode: Episode) -> float | None:
        plain = episode.metrics.get(WITHOUT_SKILLS)
        return None if plain is None or episode.reward is None else episode.reward - plain

    gains = [own for group in groups if (own := mean(map(gain, group))) is not None]
    return (
        {"skills_gain": fmean(gains), "skills_gain_interval": interval(gains, signed=True)}
        if gains
        else {}
    )


def per_token(name: str, totals: Sequence[Sequence[float]]) -> dict[str, Any]:
    """A mean over tokens, from each task's sum and count. Its interval is the delta method's."""
    totals = [(total, count) for total, count in totals if count]
    if not totals:
        return {name: None, f"{name}_interval": None}
    usual = fmean(count for _, count in totals)
    value = fmean(total for total, _ in totals) / usual
    shares = [value + (total - value * count) / usual for total, count in totals]
    return {name: value, f"{name}_interval": interval(shares)}


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """The chance that k of these episodes, drawn without replacement, include a pass."""
    return 1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)


def first_error(groups: Sequence[Group]) -> str:
    """Why an episode went unscored, for when they all did."""
    episodes = [episode for group in groups for episode in group]
    for episode in sorted(episodes, key=lambda episode: episode.skipped):
        if episode.error:
            return f"task {episode.task_id}: {episode.error}"
    if all(episode.truncated for episode in episodes):
        return (
            "every episode was truncated, and has the reward None. Raise rollout.max_tokens, or "
            "set rollout.on_truncation"
        )
    return "the environment gave every episode the reward None"
