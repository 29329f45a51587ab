"""Rubrics: several reward functions and judges, weighted into one reward and each logged."""

import asyncio
import hashlib
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.task import Task
from etude.envs.function import SingleTurnEnv, arity
from etude.graders.judge import Judge
from etude.rollout.recorder import as_reward
from etude.system.user_code import name_of

RubricPart = Callable[..., Any] | Judge


class Rubric:
    """`Rubric(correct=f, brief=(g, 0.2))`: each name has a part, or a part and its weight.

    A rubric is a whole one-turn environment. If any weighted part gives None, there is no score.
    """

    def __init__(self, **parts: RubricPart | tuple[RubricPart, float]) -> None:
        self.parts = {k: v if isinstance(v, tuple) else (v, 1.0) for k, v in parts.items()}
        if not parts:
            raise InputError("A rubric needs at least one part, as in Rubric(correct=function).")
        for name, (part, weight) in self.parts.items():
            is_part = isinstance(part, Judge) or callable(part)
            if not is_part or not isinstance(weight, int | float):
                raise InputError(
                    f"The rubric's {name} is not a function or a Judge, with a weight."
                )
        self._judges = {k: part for k, (part, _) in self.parts.items() if isinstance(part, Judge)}
        self._functions = {k: part for k, (part, _) in self.parts.items() if callable(part)}
        self._arities = {name: arity(function) for name, function in self._functions.items()}

    @property
    def roles(self) -> list[str]:
        """The roles that the judges ask."""
        return [judge.role for judge in self._judges.values()]

    def step(self, env: Env, action: Action, task: Task) -> Awaitable[Step]:
        """The episode's last step. Plain functions run now, on the caller's thread."""
        arguments = (action.raw or action.text, task)
        results = {
            name: f(*arguments[: self._arities[name]]) for name, f in self._functions.items()
        }
        return self._finish(env, action, task, results)

    async def score_group(
        self, env: Env, episodes: Sequence[Episode], task: Task
    ) -> list[float | None]:
        """Each episode's reward, plus what the ranking judges give it."""
        rewards = [episode.reward for episode in episodes]
        for name, judge in self._judges.items():
            if not judge.ranks:
                continue
            ranks = await judge.rank(env, [episode.reply for episode in episodes], task)
            for i, rank in enumerate(ranks):
                episodes[i].metrics[name] = rank
                if (reward := rewards[i]) is not None:
                    rewards[i] = reward + self.parts[name][1] * rank
        return rewards

    async def _finish(self, env: Env, action: Action, task: Task, results: dict[str, Any]) -> Step:
        for name, judge in self._judges.items():
            if not judge.ranks:
                results[name] = judge.score(env, action.text, task)
        pending = {name: value for name, value in results.items() if inspect.isawaitable(value)}
        values = await asyncio.gather(*pending.values(), return_exceptions=True)
        for name, value in zip(pending, values, strict=True):
            if isinstance(value, BaseException):
                raise value
            results[name] = value
        scores = {name: as_reward(value) for name, value in results.items()}
        metrics = {name: score for name, score in scores.items() if score is not None}
        if any(self.parts[name][1] for name in scores.keys() - metrics.keys()):
            return Step(reward=None, done=True, metrics=metrics)
        total = sum(self.parts[name][1] * score for name, score in metrics.items())
        return Step(reward=total, done=True, metrics=metrics)


class _RubricEnv(SingleTurnEnv):
    rubric: Rubric

    @property
    def asks(self) -> list[str]:  # type: ignore[override]
        return self.rubric.roles

    def step(self, action: Action) -> Awaitable[Step]:
        return self.rubric.step(self, action, self.task)


class _RankedEnv(_RubricEnv):
    async def score_group(self, episodes: Sequence[Episode], task: Task) -> list[float | None]:
        return await self.rubric.score_group(self, episodes, task)


class Judged(_RankedEnv):
    """One reply to a prompt, scored or ranked by the policy that plays the role `judge`."""

    def __init__(
        self, criterion: str = "Judge how well the reply does the task.", ranks: bool = False
    ) -> None:
        self.rubric = Rubric(judge=Judge(criterion, ranks))


def rubric_env(definition: Rubric) -> type[Env]:
    """The single-turn environment of a rubric."""
    ranks = any(judge.ranks for judge in definition._judges.values())
    # It takes the module of the first function, so that a resume notices changes to that file.
    modules = (getattr(f, "__module__", None) for f in definition._functions.values())
    attributes = {"rubric": definition, "__module__": next(modules, __name__)}
    return type("Rubric", (_RankedEnv if ranks else _RubricEnv,), attributes)


def recipe_name(rubric: Rubric) -> str:
    """A name for the rubric in a recipe. It changes with the rewards, so a resume notices that."""
    parts = [
        [name, float(weight), part.criterion, part.ranks, part.role]
        if isinstance(part, Judge)
        else [name, float(weight), name_of(part).rpartition(":")[2]]
        for name, (part, weight) in rubric.parts.items()
    ]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return f"rubric:{'-'.join(rubric.parts)}-{digest[:6]}"
