"""What a step's or an evaluation's episodes add up to."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from etude.core.episode import Episode, Group
from etude.core.intervals import interval
from etude.core.scores import Outcome, scores_of, worst_ending
from etude.skills.config import CURATOR, WITHOUT_SKILLS

MAX_UNSCORED_TASKS = 64
"""A run stops after this many tasks in a row with no score, or all its tasks if it has fewer."""


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def by_part(
    groups: Sequence[Group], summarise: Callable[[Sequence[Group]], dict[str, Any]]
) -> dict[str, Any]:
    """The summary of all, and of each part of a mix as `parts/NAME/KEY`."""
    summary = summarise(groups)
    for part in sorted({group[0].part for group in groups if group[0].part}):
        part_summary = summarise([group for group in groups if group[0].part == part])
        summary |= {f"parts/{part}/{key}": value for key, value in part_summary.items()}
    return summary


def is_unscored(episode: Episode, rewarded: bool) -> bool:
    """An algorithm that uses no reward loses only the episodes that failed."""
    return episode.reward is None if rewarded else episode.error is not None


def reward_of(episode: Episode, trained: Collection[str]) -> float | None:
    return episode.rewards[_role_of(episode, trained)]


def _role_of(episode: Episode, trained: Collection[str]) -> str:
    """Its first role among `trained`, or else its first role."""
    return next((role for role in episode.rewards if role in trained), episode.role)


def summarise(
    groups: Sequence[Group],
    rewarded: bool = True,
    trained: Collection[str] = (),
    pooled: Collection[str] = (),
) -> dict[str, Any]:
    """`pooled` are the roles of past selves, which in training improve as the run does."""
    episodes = [episode for group in groups for episode in group]
    rewards = [reward_of(episode, trained) for episode in episodes]
    played = [episode for episode in episodes if not episode.skipped]
    turns = [turn for episode in played for turn in episode.turns]
    summary = {
        "reward": mean(rewards),
        "reward_max": max((reward for reward in rewards if reward is not None), default=None),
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
    earned = [{e.rewards.get(role) for role in (*trained, *pooled)} - {None} for e in episodes]
    if rivalry := mean(len(rewards) > 1 for rewards in earned):
        summary["rivalry"] = rivalry
    for name in sorted({name for episode in episodes for name in episode.metrics}):
        summary[f"env/{name}"] = mean(episode.metrics.get(name) for episode in episodes)
    return summary


def summarise_evaluation(
    groups: Sequence[Group], solved: float, rewarded: bool = True, trained: Collection[str] = ()
) -> dict[str, Any]:
    """An episode that failed counts as the worst. The task is the unit of every mean."""
    episodes = [episode for group in groups for episode in group]
    scores = _scores(episodes, trained)
    unscored = [episode for episode in episodes if reward_of(episode, trained) is None]
    failed = {id(episode) for episode in unscored if scores[id(episode)] is not None}
    if not rewarded and len(unscored) == len(episodes):
        scores = dict.fromkeys(scores)
    means = _task_means(groups, scores)
    summary = summarise(groups, rewarded, trained)
    summary |= {"reward": mean(means), "reward_interval": interval(means), "tasks": len(groups)}
    summary |= {"failed": len(failed), "missing": summary["unscored"] - len(failed)}
    for role in [key.removeprefix("reward/") for key in summary if key.startswith("reward/")]:
        role_scores = _scores([episode for episode in episodes if role in episode.rewards], [role])
        summary[f"reward/{role}"] = mean(_task_means(groups, role_scores))
    unjudged = {id(episode) for episode in episodes if episode.unjudged} - failed
    if failed or unjudged:
        summary |= _rates(episodes, failed | unjudged)
    # With these, `best_of` can hold all of a run's evaluations to the same worst values.
    outcomes = [Outcome.of(episode, _role_of(episode, trained)) for episode in episodes]
    lowest = min([0.0, *(score for score in scores.values() if score is not None)])
    worst = {"unjudged": len(unjudged), "lowest": lowest, "lowest_ending": worst_ending(outcomes)}
    summary |= {key: value for key, value in worst.items() if value}
    summary |= _paired(groups, scores)
    if groups[0][0].role == CURATOR and "env/first_success" in summary:  # its reward is no pass
        shares = {id(e): 0.0 if id(e) in failed else e.metrics.get("success") for e in episodes}
        return summary | {"success_interval": interval(_task_means(groups, shares))}
    passes = [
        [id(e) not in failed and score >= solved for e in g if (score := scores[id(e)]) is not None]
        for g in groups
    ]
    size = len(groups[0])
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        summary[f"pass@{k}"] = mean(pass_at(min(k, len(task)), task) for task in passes if task)
    return summary


def _scores(episodes: Sequence[Episode], roles: Collection[str]) -> dict[int, float | None]:
    """By each episode's `id`."""
    scores = scores_of([Outcome.of(episode, _role_of(episode, roles)) for episode in episodes])
    return dict(zip(map(id, episodes), scores, strict=True))


def _task_means(groups: Sequence[Group], scores: Mapping[int, float | None]) -> list[float]:
    means = (mean(scores.get(id(episode)) for episode in group) for group in groups)
    return [value for value in means if value is not None]


def _rates(episodes: Sequence[Episode], failed: Collection[int]) -> dict[str, float]:
    """An environment's metrics that lie between 0 and 1, with 0 where a `failed` one has none."""
    rates = {}
    for name in {name for episode in episodes for name in episode.metrics}:
        parts = {episode.part for episode in episodes if name in episode.metrics}
        values = [
            episode.metrics.get(name, 0.0)
            for episode in episodes
            if name in episode.metrics or (id(episode) in failed and episode.part in parts)
        ]
        if all(0 <= value <= 1 for value in values):
            rates[f"env/{name}"] = fmean(values)
    return rates


def _paired(groups: Sequence[Group], scores: Mapping[int, float | None]) -> dict[str, Any]:
    """What a skill library gains, over the episodes that were scored both with it and without."""

    def gain(episode: Episode) -> float | None:
        plain, score = episode.metrics.get(WITHOUT_SKILLS), scores[id(episode)]
        return None if plain is None or score is None else score - plain

    gains = [task_gain for group in groups if (task_gain := mean(map(gain, group))) is not None]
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
