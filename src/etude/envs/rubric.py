"""Rubrics: reward functions, judges and reward models, weighted into one reward and each logged."""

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
from etude.envs.group_rewards import GroupRewards, has_own_score_group
from etude.envs.reward_model import RewardModel
from etude.graders.judge import Judge
from etude.rollout.recorder import as_reward
from etude.system.user_code import name_of

RubricPart = Callable[..., Any] | Judge | RewardModel


class Rubric:
    """`Rubric(correct=f, brief=(g, 0.2))`: each name has a part, or a part and its weight.

    A rubric is a whole one-turn environment. If any weighted part gives None, there is no score.
    """

    def __init__(self, **parts: RubricPart | tuple[RubricPart, float]) -> None:
        self.parts = {k: v if isinstance(v, tuple) else (v, 1.0) for k, v in parts.items()}
        if not parts:
            raise InputError("A rubric needs at least one part, as in Rubric(correct=function).")
        for name, (part, weight) in self.parts.items():
            is_part = isinstance(part, Judge | RewardModel) or callable(part)
            if not is_part or not isinstance(weight, int | float):
                raise InputError(
                    f"The rubric's {name} is not a function, a Judge or a RewardModel, with a "
                    "weight."
                )
        self._judges = {k: part for k, (part, _) in self.parts.items() if isinstance(part, Judge)}
        self._functions = {k: part for k, (part, _) in self.parts.items() if callable(part)}
        self._arities = {name: arity(function) for name, function in self._functions.items()}
        self._of_groups = GroupRewards(
            {
                name: (part, weight)
                for name, (part, weight) in self.parts.items()
                if isinstance(part, RewardModel) or (isinstance(part, Judge) and part.ranks)
            }
        )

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
        """Each episode's reward, plus what the ranking judges and the reward models give it."""
        return await self._of_groups.add(env, episodes, task)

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
        if self._of_groups.parts and not has_own_score_group(type(env)):
            raise InputError(
                f"The rubric's {next(iter(self._of_groups.parts))} scores whole groups. Give "
                "its environment a score_group that returns rubric.score_group(self, episodes, "
                "task)."
            )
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
    _scores_by_models = True

    async def score_group(self, episodes: Sequence[Episode], task: Task) -> list[float | None]:
        return await self.rubric.score_group(self, episodes, task)


class Judged(_RankedEnv):
    """One reply to a prompt, scored or ranked by the policy that plays the role `judge`."""

    def __init__(
        self,
        criterion: str = "Judge how well the reply does the task.",
        ranks: bool = False,
        both_orders: bool = False,
    ) -> None:
        self.rubric = Rubric(judge=Judge(criterion, ranks, both_orders=both_orders))


def rubric_env(definition: Rubric) -> type[Env]:
    """The single-turn environment of a rubric."""
    # It takes the module of the first function, so that a resume notices changes to that file.
    modules = (getattr(f, "__module__", None) for f in definition._functions.values())
    attributes = {"rubric": definition, "__module__": next(modules, __name__)}
    return type("Rubric", (_RankedEnv if definition._of_groups.parts else _RubricEnv,), attributes)


def recipe_name(rubric: Rubric) -> str:
    """A name for the rubric in a recipe. It changes with the rewards, so a resume notices that."""
    parts = [
        [name, float(weight), *_identity(part)] for name, (part, weight) in rubric.parts.items()
    ]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return f"rubric:{'-'.join(rubric.parts)}-{digest[:6]}"


def _identity(part: RubricPart) -> list[Any]:
    if isinstance(part, Judge):
        settings = [part.criterion, part.ranks, part.role]
        return [*settings, "both orders"] if part.both_orders else settings
    if isinstance(part, RewardModel):
        return [part.config.model_dump(exclude_defaults=True, exclude={"device", "dtype"})]
    return [name_of(part).rpartition(":")[2]]
