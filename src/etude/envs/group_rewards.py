"""The rewards that are given to a whole group at once: reward models' and judges'.

A rubric adds them to its functions' rewards. `[env.reward_models]` and `[env.judges]` add them to
those of any environment.
"""

import inspect
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.task import Task
from etude.envs.config import OneEnv
from etude.envs.function import SingleTurnEnv
from etude.envs.reward_model import RewardModel
from etude.graders.judge import Judge, JudgeError
from etude.rollout.recorder import as_reward
from etude.rollout.timeouts import all_of


@dataclass(frozen=True)
class GroupRewards:
    parts: Mapping[str, tuple[Judge | RewardModel, float]]
    """Each with its weight, by the name that it is logged under."""

    async def add(self, env: Env, episodes: Sequence[Episode], task: Task) -> list[float | None]:
        """Each episode's reward, plus the parts' weighted scores.

        An episode that has no score, or gets none from a weighted part, is shown to no later one.
        Rankings come last, so that they are among the episodes that will be compared.
        """
        rewards = [episode.reward for episode in episodes]
        for name, (part, weight) in sorted(self.parts.items(), key=lambda item: _ranks(item[1][0])):
            totals = {i: reward for i, reward in enumerate(rewards) if reward is not None}
            if not totals:
                break
            scores = await _scores(name, part, env, [episodes[i] for i in totals], task)
            for (i, total), score in zip(totals.items(), scores, strict=True):
                if not isinstance(score, str):
                    episodes[i].metrics[name] = score
                    rewards[i] = total + weight * score
                elif weight:
                    episodes[i].unscore(score)
                    rewards[i] = None
        return rewards


def _ranks(part: Judge | RewardModel) -> bool:
    return isinstance(part, Judge) and part.ranks


async def _scores(
    name: str, part: Judge | RewardModel, env: Env, episodes: Sequence[Episode], task: Task
) -> Sequence[float | str]:
    """Each episode's score, or why it has none."""
    if isinstance(part, RewardModel):
        results = await part.results(env, episodes)
        if part.config.truncate:
            for episode, result in zip(episodes, results, strict=True):
                episode.metrics[f"{name}_cut"] = float(result.cut)
        return [str(r.fault) if r.value is None else r.value for r in results]
    if part.ranks and not env._scoring.evaluates:
        try:
            return await part.rank(env, episodes, task)
        except JudgeError as error:
            return [str(error)] * len(episodes)

    async def score(episode: Episode) -> float | str:
        try:
            return await part.score(env, episode, task)
        except JudgeError as error:
            return str(error)

    # Equal episodes are judged once, since a hosted judge need not repeat itself.
    keys = [repr(episode.conversations) for episode in episodes]
    distinct = dict(zip(keys, episodes, strict=True))
    if env._scoring.lockstep:  # which counts on one request at a time
        scores = [await score(episode) for episode in distinct.values()]
    else:
        scores = await all_of(map(score, distinct.values()))
    by_key = dict(zip(distinct, scores, strict=True))
    return [by_key[key] for key in keys]


class Scored(SingleTurnEnv):
    """One reply to a prompt, scored by the recipe's `[env.reward_models]` and `[env.judges]`."""

    def step(self, action: Action) -> Step:
        return Step(done=True)

    def validate(self, tasks: Sequence[Task]) -> None:
        if not self._scores_by_models:
            raise ValueError(
                "scored gives no reward of its own. Name a reward model, as in "
                "env.reward_models.helpful.name=runs/rm"
            )


def with_group_rewards(cls: type[Env], config: OneEnv) -> tuple[type[Env], tuple[RewardModel, ...]]:
    """Subclass an environment, to add the recipe's reward models and judges to its reward."""
    if len(cls.roles) > 1:
        raise InputError(
            "env.reward_models and env.judges score one role, and this environment has several. "
            "Call them from its own score_group."
        )
    parts: dict[str, tuple[Judge | RewardModel, float]] = {}
    for name, model in config.reward_models.items():
        parts[name] = RewardModel(**model.model_dump(exclude={"weight"})), model.weight
    for name, judge in config.judges.items():
        parts[name] = Judge(**judge.model_dump(exclude={"weight"})), judge.weight
    group_rewards = GroupRewards(parts)
    is_only_scorer = not has_own_score_group(cls)

    class WithGroupRewards(cls):  # type: ignore[valid-type,misc]
        _scores_by_models = is_only_scorer or cls._scores_by_models
        _without_group_rewards = cls

        def score_group(self, episodes: Sequence[Episode], task: Task) -> Awaitable[list[Any]]:
            """The environment's own runs now, on the caller's thread."""
            return self._add_to(super().score_group(episodes, task), episodes, task)

        async def _add_to(self, own: Any, episodes: Sequence[Episode], task: Task) -> list[Any]:
            rewards = list(await own if inspect.isawaitable(own) else own)
            if len(rewards) != len(episodes):
                return rewards  # which Etude refuses
            for episode, reward in zip(episodes, rewards, strict=True):
                if isinstance(reward, Mapping):
                    reward = reward.get(episode.role, episode.reward)
                episode.rewards[episode.role] = as_reward(reward)
            return await group_rewards.add(self, episodes, task)

    if config.judges:
        WithGroupRewards.asks = _also_asks(cls, [judge.role for judge in config.judges.values()])
    models = tuple(part for part, _ in parts.values() if isinstance(part, RewardModel))
    return WithGroupRewards, models


def has_own_score_group(cls: type[Env]) -> bool:
    """Whether it has one, apart from that which adds the recipe's reward models and judges."""
    return getattr(cls, "_without_group_rewards", cls).score_group is not Env.score_group


def _also_asks(cls: type[Env], roles: Sequence[str]) -> Any:
    """`cls.asks` with more roles. It is a property only if it was one."""
    own: Any = cls.asks
    if isinstance(own, property):
        return property(lambda env: [*own.__get__(env), *roles])
    return (*own, *roles)


def for_workers(config: OneEnv, cls: type[Env], models: Sequence[RewardModel]) -> OneEnv:
    """The settings for a rollout worker: without the models, or with the trainer's very ones."""
    if cls._scores_by_models and not config.skills.curate:  # a stream scores its own episodes
        return config.model_copy(update={"reward_models": {}, "judges": {}})
    tables = dict(config.reward_models)
    for name, model in zip(tables, models, strict=True):
        with suppress(InputError):  # which loading it will raise
            tables[name] = tables[name].model_copy(update={"name": model.source.name})
    return config.model_copy(update={"reward_models": tables})
