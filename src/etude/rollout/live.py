"""An episode that its environment conducts, by asking for replies whenever it likes."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from etude.core.env import Env, Observation, Step
from etude.core.episode import Episode
from etude.core.errors import EtudeError
from etude.core.policy import ContextFull, ToolSchema
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.chat_completions import MODEL, ChatCompletionsHandler
from etude.rollout.context import RolloutContext
from etude.rollout.proxy import Access
from etude.rollout.recorder import add_reward, as_metrics
from etude.rollout.timeouts import TimedCaller
from etude.rollout.transcript import Brief, Exchange, OutOfTurns, Shown, Transcript


class LiveEpisode:
    """What an agent is given. `base_url`, `api_key` and `client` are those of the first role."""

    model = MODEL

    def __init__(
        self,
        ctx: RolloutContext,
        episode: Episode,
        seed: int,
        env: Env,
        caller: TimedCaller,
        brief: Brief,
    ) -> None:
        self.seed, self.max_turns = seed, ctx.config.max_turns
        self.metrics: dict[str, float] = {}
        self.sandbox, self.shared = env.sandbox, env.shared
        self.ctx, self.record, self._env, self._caller = ctx, episode, env, caller
        self._transcript = Transcript(ctx, episode, seed, brief)
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._handlers: dict[str, tuple[ChatCompletionsHandler, Access]] = {}
        self._fault: Exception | None = None
        self._limit: ContextFull | None = None
        self._ended = False

    @property
    def base_url(self) -> str:
        return self.role(self.record.role).base_url

    @property
    def api_key(self) -> str:
        return self.role(self.record.role).api_key

    def client(self) -> Any:
        return self.role(self.record.role).client()

    def role(self, name: str) -> Access:
        """One that is not among the environment's `roles` is logged, and never trained."""
        with self._lock:  # a plain def calls from its own thread
            if self._ended:
                raise RuntimeError("the episode has ended")
            if name not in self._handlers:
                generate = partial(self._generate, name)
                rewarded = name in self.record.rewards
                handler = ChatCompletionsHandler(
                    self.ctx, self._transcript, generate, self._fail, rewarded
                )
                self._handlers[name] = handler, self.ctx.resources.proxy.open(handler, self._loop)
            return self._handlers[name][1]

    async def reply(
        self, messages: Observation, *, role: str | None = None, tools: Sequence[ToolSchema] = ()
    ) -> Message:
        """The assistant's next message, with no client. At a limit it raises."""
        role, asked = role or self.record.role, as_messages(messages)
        exchange = await self.exchange(role, asked, tools, shown=lambda reply: (reply, True))
        return as_messages(exchange.messages[-1])[0]

    def add_reward(self, reward: float | None, role: str | None = None) -> None:
        """For the role's last turn. What the agent returns is added to these."""
        add_reward(self.record, role or self.record.role, reward)

    async def exchange(
        self,
        role: str,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        stop: Sequence[str] = (),
        shown: Shown | None = None,
    ) -> Exchange:
        exchange = await self._generate(role, messages, tools, stop, shown)
        self._transcript.record(exchange)
        return exchange

    async def _generate(self, role: str, *request: Any) -> Exchange:
        learns = role in self.record.rewards  # a judge's limit is no fault of the policy's
        if learns:
            self._limit = None  # an agent may get past a full context, by summarising
        try:
            with self._caller.paused():
                exchange = await self._transcript.generate(role, *request)
        except ContextFull as error:
            self._limit = error if learns else self._limit
            raise
        except Exception as error:
            self._fail(error)
            raise
        self._caller.renew()
        return exchange

    def _fail(self, error: Exception) -> None:
        self._fault = self._fault or error

    async def conduct(self, task: Task) -> str | None:
        """Returns the limit that ended the agent, if one did."""
        episode, result, cut_by = self.record, None, None
        try:
            result = await self._caller.call(partial(self._env.play, task, self), "play")
        except Exception as error:
            # Left unscored, an agent that runs into a limit would never learn not to.
            if not self._fault and not (self._limit and _comes_from(error, self._limit)):
                raise
        finally:
            self._end()
        if self._fault:
            raise self._fault
        if not any(turn.role in episode.rewards for turn in episode.turns):
            episode.skipped = bool(self._limit)
            raise EtudeError(str(self._limit or "the agent asked its episode for no reply"))
        episode.truncated |= bool(self._limit)
        if result is None and self._limit:  # whether the agent caught the limit or not
            result, cut_by = Step(), "turns" if isinstance(self._limit, OutOfTurns) else "context"
        self._settle(result)
        return cut_by

    def _end(self) -> None:
        with self._lock:
            self._ended = True
        for handler, access in self._handlers.values():
            self.ctx.resources.proxy.shut(access)
            handler.close()

    def _settle(self, result: Any) -> None:
        """A plain number is every role's reward."""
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


def _comes_from(error: BaseException | None, limit: ContextFull, depth: int = 20) -> bool:
    """By its words, since a client makes an error of its own from ours."""
    if error is None or not depth:
        return False
    inner = [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return str(limit)[:22] in str(error) or any(_comes_from(e, limit, depth - 1) for e in inner)
