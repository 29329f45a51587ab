"""TRL's reward functions and reward models, as they are. A batch is one task's group."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.task import Message, Task
from etude.envs.function import check_math_verify
from etude.envs.reward_inputs import Dialogue
from etude.envs.reward_model import RewardModel
from etude.rollout.recorder import as_metrics, as_reward
from etude.system import user_code

TRL_ARGUMENTS = {
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_metric", "log_extra"),
}
RewardSource = str | RewardModel | Callable[..., Any]
"""A function or its name, or a reward model or its name."""


def is_batch_function(function: Callable[..., Any]) -> bool:
    """Whether it takes TRL's completions: by name, or in `**kwargs` after any `prompts`."""
    parameters = inspect.signature(function).parameters
    named = [name for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD]
    if len(named) < len(parameters) and named[:1] in ([], ["prompts"]):
        return True
    return bool({"completions", "completion_ids", "environments"} & set(named))


class NamedModel(RewardModel):
    """A reward model that is named in the list of functions. It reads what TRL would give it."""


class TrainerState:
    """What Etude knows of transformers' `TrainerState`."""

    is_world_process_zero = is_local_process_zero = True

    def __init__(self, global_step: int, max_steps: int | None) -> None:
        self.global_step = global_step
        if max_steps is not None:
            self.max_steps = max_steps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # Not an AttributeError, which `getattr(state, name, 0)` would turn into a wrong reward.
        remedy = "Set env.max_steps." if name == "max_steps" else "Use its global_step."
        raise InputError(
            f"A reward function reads trainer_state.{name}, which is unknown. {remedy}"
        )


class TRL(Env):
    """One reply, scored by the weighted sum of TRL's reward functions and reward models."""

    requires: ClassVar[Sequence[str]] = ("prompt",)
    _shows_task_tools = True
    _arguments = TRL_ARGUMENTS

    def __init__(
        self,
        functions: Annotated[list[RewardSource], Field(min_length=1)],
        weights: list[float] | None = None,
        conversational: bool | None = None,
        max_steps: PositiveInt | None = None,
    ) -> None:
        self.functions = [found(f) if isinstance(f, str) else f for f in functions]
        self.weights, self.conversational = weights or [1.0] * len(functions), conversational
        self.max_steps = max_steps
        if len(self.weights) != len(functions):
            raise ValueError(f"env.weights must have {len(functions)} numbers, one a function")
        self._callables = [f for f in self.functions if not isinstance(f, RewardModel)]
        for function in self._callables:
            if hasattr(function, "state_dict"):
                raise ValueError("save the reward model, and put its folder's name in the list")
            if not callable(function):
                raise ValueError(f"{function!r:.60} is neither a function nor a reward model")

    @property
    def version(self) -> str:  # type: ignore[override]
        return " ".join(dict.fromkeys(str(user_code.version_of(f)) for f in self._callables))

    @property
    def needs_tokens(self) -> bool:
        return any("completion_ids" in inspect.signature(f).parameters for f in self._callables)

    def validate(self, tasks: Sequence[Task]) -> None:
        for function in self._callables:
            parameters = inspect.signature(function).parameters.values()
            takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
            if not (takes_all or is_batch_function(function)):
                raise ValueError(f"{_name(function)} takes no `completions`")
            check_math_verify(function)
            for p in parameters:
                is_named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
                needed = is_named and p.default is p.empty and p.name not in self._arguments
                if needed and p.name == "environments":
                    raise ValueError(
                        f"{_name(function)} takes `environments`. Name their class in env.name"
                    )
                if needed and not any(p.name in task.row for task in tasks):
                    raise ValueError(
                        f"{_name(function)} takes {p.name!r}, which is no task's column"
                    )

    def step(self, action: Action) -> Any:
        return Step(done=True, info={"raw": action.raw} if action.raw != action.text else {})

    def score_group(self, episodes: Sequence[Episode], task: Task) -> Awaitable[list[float | None]]:
        """Plain functions run now, on the caller's thread."""
        return self._score(episodes, task, [None] * len(episodes))

    def _score(
        self, episodes: Sequence[Episode], task: Task, totals: list[float | None], **more: Any
    ) -> Awaitable[list[float | None]]:
        """Call each function with TRL's keywords and `more`, and add its rewards to `totals`."""
        logged: dict[str, list[float]] = {}

        def log_metric(name: str, value: float) -> None:
            logged.setdefault(name, []).append(float(value))
            for episode in episodes:
                episode.metrics |= as_metrics({name: fmean(logged[name])})

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.turns[-1].info[column] = value

        more |= {"log_metric": log_metric, "log_extra": log_extra}
        results = []
        for function in self.functions:
            batch = self._batch(episodes, task.copy()) | more
            if isinstance(function, RewardModel):
                results.append(self._model_scores(function, episodes, batch))
            else:
                results.append(_call(function, batch))
        return self._sum(episodes, results, totals)

    def _batch(self, episodes: Sequence[Episode], task: Task) -> dict[str, Any]:
        """The keyword arguments that TRL would pass to a reward function."""
        columns = task.row.keys() - {"prompt", "completion", "completion_ids"}
        batch: dict[str, Any] = {
            k: [v] * len(episodes) for k, v in task.row.items() if k in columns
        }
        batch["prompts"], batch["completions"] = self._texts(episodes, task)
        ids = [_completion_ids(episode) for episode in episodes]
        if all(ids):  # an endpoint's reply, or a recorded one, has no ids
            batch["completion_ids"] = ids
        # Weights' versions count the steps that made them, as TRL's global step does.
        step = max((v for e in episodes for turn in e.turns for v in turn.versions[-1:]), default=0)
        return batch | {"trainer_state": TrainerState(step, self.max_steps)}

    def _texts(self, episodes: Sequence[Episode], task: Task) -> tuple[list[Any], list[Any]]:
        """TRL's `prompts` and `completions`: texts, or lists of messages."""
        conversational = self.conversational
        if conversational is None:
            conversational = isinstance(task.prompt, list)
        if conversational:
            return [task.messages] * len(episodes), list(map(_completion, episodes))
        turns = [episode.turns[-1] for episode in episodes]
        return [task.prompt] * len(episodes), [t.info.get("raw", t.text) for t in turns]

    async def _model_scores(
        self, model: RewardModel, episodes: Sequence[Episode], batch: dict[str, Any]
    ) -> list[float | None]:
        pairs = zip(batch["prompts"], batch["completions"], strict=True)
        dialogues = [Dialogue.of_trl(*pair) for pair in pairs]
        results = await model.results(
            self, dialogues if isinstance(model, NamedModel) else episodes
        )
        for episode, result in zip(episodes, results, strict=True):
            if result.fault:  # which is not the None of "does not apply"
                episode.unscore(result.fault)
        return [result.value for result in results]

    async def _sum(
        self, episodes: Sequence[Episode], results: list[Any], totals: list[float | None]
    ) -> list[float | None]:
        """As in TRL, a None is passed over, and an episode with nothing else is unscored."""
        results = await asyncio.gather(*map(_awaited, results), return_exceptions=True)
        names = _distinct(list(map(_name, self.functions)))
        for name, weight, result in zip(names, self.weights, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            if not isinstance(result, Iterable):
                raise TypeError(f"{name} must return a list of rewards, not {result!r:.60}")
            values = list(result)
            if len(values) != len(episodes):
                raise ValueError(f"{name} gave {len(values)} rewards for {len(episodes)}")
            for i, value in enumerate(values):
                if (reward := applicable(value)) is not None:
                    episodes[i].metrics[name] = reward
                    totals[i] = (totals[i] or 0.0) + weight * reward
        return [None if e.error else total for e, total in zip(episodes, totals, strict=True)]


def batch_env(function: Callable[..., Any]) -> type[Env]:
    """The environment of one TRL-style reward function."""

    class BatchFunctionEnv(TRL):
        def __init__(
            self, conversational: bool | None = None, max_steps: PositiveInt | None = None
        ) -> None:
            super().__init__([function], None, conversational, max_steps)

    return BatchFunctionEnv


def applicable(value: Any) -> float | None:
    """A reward, or None where TRL takes it to mean that the function does not apply."""
    is_nan = hasattr(value, "__float__") and math.isnan(value)
    return None if is_nan else as_reward(value)


def _completion(episode: Episode) -> list[Message]:
    """All that was written. With tool calls, TRL gives the reply as it was parsed."""
    turn = episode.turns[-1]
    if turn.tool_calls:
        return parsed_completion(episode)
    return [{"role": "assistant", "content": turn.info.get("raw", turn.text)}]


def parsed_completion(episode: Episode) -> list[Message]:
    """The messages from the first reply to the last."""
    first, last = episode.turns[0], episode.turns[-1]
    return [_without_ids(m) for m in episode.messages[first.message : last.message + 1]]


def _without_ids(message: Message) -> Message:
    plain = {key: value for key, value in message.items() if key != "tool_call_id"}
    if calls := plain.get("tool_calls"):
        plain["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    return plain


def _completion_ids(episode: Episode) -> list[int]:
    """The tokens from the first reply to the last. After a fork, the replies' alone."""
    first, last = episode.turns[0], episode.turns[-1]
    if not last.end:
        return []
    if first.branch == last.branch:
        return episode.branches[last.branch][first.start : last.end]
    return [i for t in episode.turns for i in episode.branches[t.branch][t.start : t.end]]


def found(name: str) -> Any:
    """A name is a model's, as in TRL, unless it is written as that of code."""
    return user_code.cached(name) if user_code.is_code(name) else NamedModel(name)


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _call(function: Callable[..., Any], batch: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        batch = {key: value for key, value in batch.items() if key in parameters}
    return function(**batch)


def _name(function: Any) -> str:
    if isinstance(function, RewardModel):
        return function.config.name.rstrip("/").rpartition("/")[2]
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def _distinct(names: list[str]) -> list[str]:
    """A second function of one name is logged as `NAME_2`."""
    return [f"{n}_{names[:i].count(n) + 1}" if n in names[:i] else n for i, n in enumerate(names)]
