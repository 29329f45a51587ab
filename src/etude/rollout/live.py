"""An episode that its environment's `play` drives, by asking for replies whenever it likes.

A plain `def` agent calls `role`, `client` and `add_reward` from its own thread. The proxy's thread
may report a fault. All else runs on the rollout event loop.
"""

import asyncio
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from etude.core.env import Env, Observation, Step
from etude.core.errors import EtudeError
from etude.core.formats import FormatFailed, OutputFormat
from etude.core.policy import ContextFull, ToolSchema
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.chat_completions import MODEL, ChatCompletionsHandler
from etude.rollout.proxy import Access
from etude.rollout.recorder import Recorder, add_reward, as_metrics
from etude.rollout.timeouts import TimedCaller
from etude.rollout.transcript import Exchange, Shown, Transcript
from etude.sampler.format_check import check_format


class LiveEpisode:
    """The handle that an agent gets. `base_url`, `api_key` and `client` are the first role's."""

    model = MODEL

    def __init__(self, recorder: Recorder, seed: int, env: Env, caller: TimedCaller) -> None:
        self.seed = seed
        self.max_turns = recorder.ctx.config.max_turns
        self.metrics: dict[str, float] = {}
        self.refusals: list[str] | None = None
        """Given a list, a refused request after the first reply is put there, and is no fault.

        That is for a model that can send requests itself, and so could escape a low score.
        """
        self.sandbox, self.shared = env.sandbox, env.shared
        self.ctx, self.record = recorder.ctx, recorder.episode
        self._recorder, self._env, self._caller = recorder, env, caller
        self._transcript = Transcript(recorder, seed)
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._handlers: dict[str, tuple[ChatCompletionsHandler, Access]] = {}
        self._fault: Exception | None = None
        """An error that leaves the episode unscored, even if the agent catches it."""
        self._limit: ContextFull | None = None
        """The limit that the last request of a rewarded role ran into."""
        self._ended = False
        self._waits, self._waited, self._waiting_since = 0, 0.0, 0.0

    @property
    def seconds_waited(self) -> float:
        """For how long the agent has had at least one request to wait for."""
        return self._waited + (time.monotonic() - self._waiting_since if self._waits else 0.0)

    @property
    def at_limit(self) -> bool:
        """Whether the last request was refused for `rollout.max_turns` or `max_context`."""
        return self._limit is not None

    @property
    def base_url(self) -> str:
        return self.role(self.record.role).base_url

    @property
    def api_key(self) -> str:
        return self.role(self.record.role).api_key

    def client(self) -> Any:
        return self.role(self.record.role).client()

    def role(self, name: str) -> Access:
        """The API access of a role. One outside the environment's `roles` is never trained."""
        with self._lock:  # a plain def calls from its own thread
            if self._ended:
                raise RuntimeError("the episode has ended")
            if name not in self._handlers:
                generate = partial(self._generate, name)
                rewarded = name in self.record.rewards
                handler = ChatCompletionsHandler(
                    self.ctx, name, self._transcript, generate, self._refuse, rewarded
                )
                self._handlers[name] = (
                    handler,
                    self.ctx.resources.proxy.register(handler, self._loop),
                )
            return self._handlers[name][1]

    async def reply(
        self,
        messages: Observation,
        *,
        role: str | None = None,
        tools: Sequence[ToolSchema] = (),
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
    ) -> Message:
        """Get the assistant's next message with no HTTP client. At a limit, raise ContextFull.

        One of `json_schema`, `regex` and `choice` holds this reply to a format, over the recipe's.
        """
        settings = {}
        if output_format := OutputFormat.of(json_schema, regex, choice):
            await asyncio.to_thread(check_format, output_format)
            settings["format"] = output_format
        exchange = await self.exchange(
            role or self.record.role,
            as_messages(messages),
            tools,
            (),
            lambda r: (r, True),
            settings,
        )
        return as_messages(exchange.messages[-1])[0]

    def add_reward(self, reward: float | None, role: str | None = None) -> None:
        """Reward the role's last turn. What the agent returns is added to these rewards."""
        add_reward(self.record, role or self.record.role, reward)

    async def exchange(
        self,
        role: str,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        stop: Sequence[str] = (),
        shown: Shown | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Exchange:
        """Get a reply and record it. The arguments are those of `Transcript.generate`."""
        exchange = await self._generate(role, messages, tools, stop, shown, settings)
        self._transcript.record(exchange)
        return exchange

    async def _generate(self, role: str, *request: Any) -> Exchange:
        is_rewarded = role in self.record.rewards  # a judge's limit is no fault of the policy's
        if is_rewarded:
            self._limit = None  # an agent may get past a full context, by summarising
        try:
            with self._caller.paused(), self._waiting():
                exchange = await self._transcript.generate(role, *request)
        except ContextFull as error:
            if is_rewarded:
                self._limit = error
            raise
        except FormatFailed as error:
            self._refuse(error)
            raise
        except Exception as error:
            self._fail(error)
            raise
        self._caller.renew()
        return exchange

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if not self._waits:
            self._waiting_since = time.monotonic()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._waited += time.monotonic() - self._waiting_since

    def _refuse(self, error: Exception) -> None:
        if self.refusals is None or not self.record.turns:
            self._fail(error)
            return
        self.refusals.append(str(error))
        self.ctx.resources.notice("refusal", f"In a task's sandbox, {error}.")

    def _fail(self, error: Exception) -> None:
        self._fault = self._fault or error

    async def conduct(self, task: Task) -> None:
        """Call the environment's `play`, and record its result."""
        result = None
        try:
            result = await self._caller.call(partial(self._env.play, task, self), "play")
        except Exception as error:
            # Left unscored, an agent that runs into a limit would never learn not to.
            if not self._fault and not (self._limit and _caused_by(error, self._limit)):
                raise
        finally:
            self._end()
        if self._fault:
            raise self._fault
        if not self._recorder.has_rewarded_turn:
            if self._limit is None:
                raise EtudeError("the agent asked its episode for no reply")
            self._recorder.skip(self._limit)
            return
        if self._limit:
            self.record.truncated = True
            if result is None:  # whether the agent caught the error or not
                self._recorder.stop_at(self._limit)
                result = Step()
        self._add_result(result)

    def _end(self) -> None:
        with self._lock:
            self._ended = True
        for handler, access in self._handlers.values():
            self.ctx.resources.proxy.unregister(access)
            handler.close()

    def _add_result(self, result: Any) -> None:
        """Record what `play` returned. A plain number is every role's reward."""
        episode = self.record
        if isinstance(result, Step):
            self.metrics |= result.metrics
            episode.truncated |= result.truncated
            episode.turns[-1].info |= result.info
            rewards = [(episode.role, result.reward), *result.rewards.items()]
        elif isinstance(result, Mapping):
            rewards = list((dict.fromkeys(episode.rewards) | dict(result)).items())
        else:
            rewards = [(role, result) for role in episode.rewards]
        for role, reward in rewards:
            add_reward(episode, role, reward)
        episode.metrics |= as_metrics(self.metrics)


def _caused_by(error: BaseException | None, limit: ContextFull, depth: int = 20) -> bool:
    """Whether an exception's chain holds the limit, or an HTTP client's error for its response.

    While a limit stands, HTTP 400 means that limit: any other refusal is a fault of the episode.
    """
    if error is None or not depth:
        return False
    statuses = [getattr(error, name, None) for name in ("status_code", "status", "code")]
    statuses.append(getattr(getattr(error, "response", None), "status_code", None))
    if isinstance(error, type(limit)) or HTTPStatus.BAD_REQUEST in statuses:
        return True
    causes = [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return any(_caused_by(cause, limit, depth - 1) for cause in causes)
