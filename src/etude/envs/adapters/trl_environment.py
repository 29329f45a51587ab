"""TRL's environment classes, as they are: `reset`, methods that are tools, and `get_reward`.

As in TRL, an instance is made once and reset for many episodes, and reward functions are shown the
instances as their episodes left them. Each instance has a thread of its own, on which it was made.
"""

import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial, wraps
from typing import Any

import cloudpickle
from pydantic import PositiveInt

from etude.chat.tools import Toolbox
from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.errors import EtudeError, InputError
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.envs.adapters.trl import TRL, TRL_ARGUMENTS, RewardSource, applicable, parsed_completion
from etude.rollout.timeouts import TimedCaller
from etude.system import user_code

Factory = Callable[[], Any]
INSTANCE = "environment"
"""In the last turn's `info`, until its group is scored: the instance that played the episode."""
OWN_REWARD = "get_reward"
"""There too: the name of the instance's class, and the reward that it gave."""
PLACEHOLDER_TASKS = 1024
"""How many tasks stand for a data set, where `reset` makes up the prompts."""
PLACEHOLDER = "placeholder_task"
"""The only column of such a task."""
NO_PROMPT = [{"role": "user", "content": ""}]


def is_factory(definition: Any) -> bool:
    """Whether this is what TRL takes as `environment_factory`, and nothing of Etude's own."""
    if isinstance(definition, Mapping):
        return bool(definition) and all(map(is_factory, definition.values()))
    inner = definition.func if isinstance(definition, partial) else definition
    if isinstance(inner, type):
        # TRL's tools have docstrings. A `step` with none is that of an Env that lacks its base.
        is_game = hasattr(inner, "step") and not getattr(inner.step, "__doc__", None)
        return hasattr(inner, "reset") and not issubclass(inner, Env) and not is_game
    return inspect.isfunction(inner) and not inspect.signature(inner).parameters


class PooledInstance:
    """One of the user's instances, with its thread and its methods as tools."""

    def __init__(self) -> None:
        self._caller = TimedCaller(math.inf)  # the episode's own caller has the deadline
        weakref.finalize(self, self._caller.close)
        self.own: Any = None
        self.tools: list[Callable[..., Any]] = []
        self.is_busy = False
        """Whether a call was given up, and may still be running."""
        self.failures = 0

    async def open(self, factory: Factory, tools: Sequence[Callable[..., Any]]) -> None:
        self.own = await self.call(factory)
        self.tools = [self._as_tool(function) for function in (*tools, *_methods(self.own))]

    async def call(self, function: Callable[[], Any]) -> Any:
        self.is_busy = True
        try:
            result = await self._caller.call(function, "the environment")
        except Exception:
            self.is_busy = False
            raise
        self.is_busy = False
        return result

    def _as_tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The model is told of a result or an error in TRL's words, which rewards may look for."""

        @wraps(function)
        async def tool(**arguments: Any) -> Any:
            try:
                result = await self.call(partial(function, **arguments))
            except EtudeError:
                raise
            except Exception as error:
                self.failures += 1
                return str({"error": str(error)})
            return _shown(result)

        return tool


class InstanceLoan:
    """An instance that an episode holds. It is idle again once nothing refers to this."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def __repr__(self) -> str:
        return type(self.own).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rollout worker may score the group. It gets a copy, if one can be made."""
        with suppress(Exception):
            return InstanceLoan, (cloudpickle.loads(cloudpickle.dumps(self.own)),)
        return InstanceLoan, (OutOfReach(),)


class OutOfReach:
    """In `environments`, an instance that could not leave the process that played its episode."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(
            f"A reward function reads environments[i].{name}, and that instance is in another "
            "process. Give its class a get_reward method, or play the episodes in the trainer."
        )


class Stateless:
    """The environment of a `trl` recipe that has tools and no class."""

    def reset(self, **row: Any) -> None:
        return None


class TRLEnvironment(TRL):
    """An episode of tool calls. It ends with the first reply that makes none."""

    factories: Mapping[str | None, Factory]
    """By the value of a row's `environment` column. A lone factory is under None."""
    requires = ()
    reads = ("*",)
    _shows_task_tools = False
    _arguments = TRL_ARGUMENTS | {"environments"}

    def __init__(
        self,
        functions: list[RewardSource] = [],  # noqa: B006 (a recipe's default, never changed)
        weights: list[float] | None = None,
        tools: list[str | Callable[..., Any]] = [],  # noqa: B006
        max_steps: PositiveInt | None = None,
    ) -> None:
        super().__init__(functions, weights, True, max_steps)
        self._tools = [user_code.cached(t) if isinstance(t, str) else t for t in tools]

    @property
    def version(self) -> str:  # type: ignore[override]
        code = [*self.factories.values(), *self._tools, *self._callables]
        return " ".join(dict.fromkeys(str(user_code.version_of(each)) for each in code))

    def tasks(self, split: str) -> Iterable[Mapping[str, Any]]:
        if None not in self.factories:
            raise ValueError("name a task file in env.data, with a column `environment`")
        return [{PLACEHOLDER: i} for i in range(PLACEHOLDER_TASKS if split == "train" else 0)]

    def validate(self, tasks: Sequence[Task]) -> None:
        super().validate(tasks)
        for task in tasks:
            self._kind(task)
        for factory in self.factories.values():
            own = factory()
            if not callable(getattr(own, "reset", None)):
                raise ValueError(
                    f"a function of no arguments is one of TRL's environment factories, and "
                    f"{own!r:.60} has no reset. A reward function takes (reply, task)"
                )
            if not self.functions and not hasattr(own, "get_reward"):
                raise ValueError(
                    f"nothing rewards {type(own).__name__}. Give it a get_reward method, or name "
                    "reward functions in env.functions"
                )
            Toolbox([*self._tools, *_methods(own)])

    async def reset(self, task: Task) -> list[Message]:
        kind = self._kind(task)
        factory = self.factories[kind]
        idle: list[PooledInstance] = await self.shared(
            (PooledInstance, factory, *self._tools), lambda: nullcontext([])
        )
        instance = idle.pop() if idle else PooledInstance()
        if instance.own is None:
            await instance.open(factory, self._tools)
        self._instance, self._loan = instance, InstanceLoan(instance.own)
        weakref.finalize(self._loan, _give_back, instance, idle)
        instance.failures = 0
        row = {key: value for key, value in task.row.items() if kind is None or key != INSTANCE}
        if PLACEHOLDER in row:
            row = {"prompt": list(map(dict, NO_PROMPT))}
        observation = await instance.call(partial(instance.own.reset, **row))
        return _with_observation(task.messages or list(map(dict, NO_PROMPT)), observation)

    def tools(self) -> list[Callable[..., Any]]:
        return self._instance.tools

    async def step(self, action: Action) -> Step:
        instance = self._instance
        info: dict[str, Any] = {}
        if self._callables:
            info[INSTANCE] = self._loan
        if hasattr(instance.own, "get_reward"):
            reward = applicable(await instance.call(instance.own.get_reward))
            info[OWN_REWARD] = [type(instance.own).__name__, reward]
        return Step(done=True, info=info, metrics={"tool_failures": instance.failures})

    async def on_limit(self, limit: str) -> Step | None:
        """TRL scores the state that was reached."""
        return None if limit == "time" else await self.step(Action(""))

    async def close(self) -> None:
        vars(self).pop("_loan", None)

    def score_group(self, episodes: Sequence[Episode], task: Task) -> Awaitable[list[float | None]]:
        loans = [episode.turns[-1].info.pop(INSTANCE, None) for episode in episodes]
        totals: list[float | None] = []
        for episode in episodes:
            name, reward = episode.turns[-1].info.get(OWN_REWARD, (None, None))
            if reward is not None:
                episode.metrics[name] = reward
            totals.append(reward)
        instances = [loan.own if isinstance(loan, InstanceLoan) else OutOfReach() for loan in loans]
        return _holding(loans, self._score(episodes, task, totals, environments=instances))

    def _texts(self, episodes: Sequence[Episode], task: Task) -> tuple[list[Any], list[Any]]:
        prompts = [list(map(dict, e.messages[: e.turns[0].message])) for e in episodes]
        return prompts, list(map(parsed_completion, episodes))

    def _kind(self, task: Task) -> str | None:
        if None in self.factories:
            return None
        if (kind := task.row.get(INSTANCE)) not in self.factories:
            names = ", ".join(map(str, self.factories))
            raise ValueError(f"task {task.id} has the environment {kind!r}, and there are {names}")
        return str(kind)


def factory_env(definition: Any) -> type[Env]:
    """The environment of a factory, or of a dict of them."""
    factories = dict(definition) if isinstance(definition, Mapping) else {None: definition}
    return type("Factory", (TRLEnvironment,), {"factories": factories, "__module__": __name__})


def _methods(own: Any) -> list[Callable[..., Any]]:
    """The public methods. They are looked up on the class, so that no property is read."""
    names = [name for name, _ in inspect.getmembers(type(own), inspect.isfunction)]
    hidden = ("reset", "get_reward")
    return [getattr(own, n) for n in names if not n.startswith("_") and n not in hidden]


def _give_back(instance: PooledInstance, idle: list[PooledInstance]) -> None:
    if not instance.is_busy:
        idle.append(instance)


async def _holding(loans: object, rewards: Awaitable[list[float | None]]) -> list[float | None]:
    """No other episode may reset these instances while an async function reads them."""
    return await rewards


def _shown(result: Any) -> Any:
    """A list of content parts is shown as text and images. Anything else is its `str`."""
    is_parts = isinstance(result, list) and all(isinstance(p, dict) and "type" in p for p in result)
    if not (is_parts and result):
        return str(result)
    parts = [part["image"] if part["type"] == "image" else part.get("text", "") for part in result]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _with_observation(messages: list[Message], observation: Any) -> list[Message]:
    """What `reset` returns follows the last message's text, with nothing between them."""
    if observation is None:
        return messages
    (added,) = as_messages({"role": "user", "content": observation})
    last = messages[-1] | {"content": messages[-1]["content"] + added["content"]}
    if images := [*last.get("images", ()), *added.get("images", ())]:
        last["images"] = images
    return [*messages[:-1], last]
