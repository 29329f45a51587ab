"""TRL's batch reward functions, as they are. A batch is one task's group."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.task import Message, Task
from etude.envs.function import check_math_verify
from etude.rollout.recorder import as_metrics, as_reward
from etude.system import user_code

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "log_metric", "log_extra"}


def is_batch_function(function: Callable[..., Any]) -> bool:
    return bool({"completions", "completion_ids"} & set(inspect.signature(function).parameters))


class TRL(Env):
    """One reply, scored by the weighted sum of TRL-style functions of `completions`."""

    requires = ("prompt",)
    _shows_task_tools = True

    def __init__(
        self,
        functions: Annotated[list[str | Callable[..., Any]], Field(min_length=1)],
        weights: list[float] | None = None,
        conversational: bool | None = None,
    ) -> None:
        self.functions = [user_code.cached(f) if isinstance(f, str) else f for f in functions]
        self.weights, self.conversational = weights or [1.0] * len(functions), conversational
        if len(self.weights) != len(functions):
            raise ValueError(f"env.weights must have {len(functions)} numbers, one a function")

    @property
    def version(self) -> str:  # type: ignore[override]
        return " ".join(dict.fromkeys(str(user_code.version_of(f)) for f in self.functions))

    @property
    def needs_tokens(self) -> bool:
        return any("completion_ids" in inspect.signature(f).parameters for f in self.functions)

    def validate(self, tasks: Sequence[Task]) -> None:
        for function in self.functions:
            if not is_batch_function(function):
                raise ValueError(f"{_name(function)} takes no `completions`")
            check_math_verify(function)
            for p in inspect.signature(function).parameters.values():
                is_named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
                needed = is_named and p.default is p.empty
                if (
                    needed
                    and p.name not in TRL_ARGUMENTS
                    and not any(p.name in t.row for t in tasks)
                ):
                    raise ValueError(
                        f"{_name(function)} takes {p.name!r}, which is no task's column"
                    )

    def step(self, action: Action) -> Step:
        return Step(done=True, info={"raw": action.raw} if action.raw != action.text else {})

    def score_group(self, episodes: Sequence[Episode], task: Task) -> Awaitable[list[float | None]]:
        """Plain functions run now, on the caller's thread."""
        results = [_call(f, self._batch(episodes, task.copy())) for f in self.functions]
        return self._sum(episodes, results)

    def _batch(self, episodes: Sequence[Episode], task: Task) -> dict[str, Any]:
        """The keyword arguments that TRL would pass to a reward function."""
        count, turns = len(episodes), [episode.turns[-1] for episode in episodes]
        texts: list[Any] = [turn.info.get("raw", turn.text) for turn in turns]
        prompt = task.prompt
        conversational = self.conversational
        if conversational is None:
            conversational = isinstance(prompt, list)
        if conversational:
            prompt = task.messages
            texts = [[_completion(e, text)] for e, text in zip(episodes, texts, strict=True)]

        def log_metric(name: str, value: float) -> None:
            for episode in episodes:
                episode.metrics |= as_metrics({name: value})

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for turn, value in zip(turns, values, strict=True):
                turn.info[column] = value

        batch: dict[str, Any] = {
            k: [v] * count for k, v in task.row.items() if k not in ("prompt", "completion")
        }
        batch |= {"prompts": [prompt] * count, "completions": texts}
        if all(turn.end for turn in turns):  # an endpoint's reply, or a recorded one, has no ids
            pairs = zip(episodes, turns, strict=True)
            batch["completion_ids"] = [e.branches[t.branch][t.start : t.end] for e, t in pairs]
        return batch | {"log_metric": log_metric, "log_extra": log_extra}

    async def _sum(self, episodes: Sequence[Episode], results: list[Any]) -> list[float | None]:
        """As in TRL, a None is passed over, and an episode with nothing else is unscored."""
        totals: list[float | None] = [None] * len(episodes)
        for function, weight, result in zip(self.functions, self.weights, results, strict=True):
            values = list(await result if inspect.isawaitable(result) else result)
            if len(values) != len(episodes):
                raise ValueError(
                    f"{_name(function)} gave {len(values)} rewards for {len(episodes)}"
                )
            for i, value in enumerate(values):
                if value is not None and not math.isnan(value):
                    episodes[i].metrics[_name(function)] = reward = as_reward(value) or 0.0
                    totals[i] = (totals[i] or 0.0) + weight * reward
        return totals


def batch_env(function: Callable[..., Any]) -> type[Env]:
    """The environment of one TRL-style reward function."""

    class BatchFunctionEnv(TRL):
        def __init__(self, conversational: bool | None = None) -> None:
            super().__init__([function], None, conversational)

    return BatchFunctionEnv


def _completion(episode: Episode, raw: str) -> Message:
    """With tools, TRL gives a reward function the reply as it was parsed."""
    if episode.turns[-1].tool_calls:
        return episode.messages[episode.turns[-1].message]
    return {"role": "assistant", "content": raw}


def _call(function: Callable[..., Any], batch: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        batch = {key: value for key, value in batch.items() if key in parameters}
    return function(**batch)


def _name(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__)
