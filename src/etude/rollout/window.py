"""What a role's policy is shown: its whole conversation, until `Env.on_context_full` cuts that.

A cut never changes the episode's messages, which go on holding all that was said. It changes the
next prompt, whose tokens then begin a branch. So each reply is trained where it was sampled.
"""

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from etude.core.conversation import Conversation
from etude.core.env import Env
from etude.core.episode import CUT, SUMMARY, Turn
from etude.core.formats import OutputFormat
from etude.core.policy import ChatSession, ContextFull, Reply, ToolSchema, as_prefill
from etude.core.seeds import derive_seed
from etude.core.task import Message, images_in
from etude.data.messages import as_messages
from etude.rollout.policies.scripted import NoReply
from etude.rollout.recorder import Recorder
from etude.rollout.timeouts import TimedCaller

MAX_UNSEEN_CHARACTERS = 100_000
"""How much is stored of a message that did not fit in the context."""
CUTS_METRIC = "context_cuts"


def cuts_context(env: Env) -> bool:
    return type(env).on_context_full is not Env.on_context_full


class ContextWindow:
    """Samples and records one role's replies. It is made when the role is first to act."""

    def __init__(
        self,
        recorder: Recorder,
        role: str,
        tools: Sequence[ToolSchema],
        env: Env,
        caller: TimedCaller,
    ) -> None:
        self._recorder, self._role, self._tools = recorder, role, tools
        self._env, self._caller = env, caller
        self._history = recorder.episode.conversations[role]
        self._chat = self._new_chat()
        self._opening: list[Message] | None = None
        """All that came before the role's first reply, once it has given one."""
        self._kept: list[Message] = []
        self._since = 0
        """The policy is shown `_kept`, and then the history from this place on."""
        self._seen = 0
        """How many messages the history had after the last reply."""
        self._is_rewritten = False
        """Whether the next prompt is anything but the last one, its reply and the news since."""
        if cuts_context(env):
            recorder.episode.metrics.setdefault(CUTS_METRIC, 0.0)

    @property
    def messages(self) -> list[Message]:
        return self._kept + self._history[self._since :]

    @property
    def has_news(self) -> bool:
        return len(self._history) > self._seen

    async def sample(self, seed: int, held_to: OutputFormat | None = None) -> Reply:
        """Get a reply, after the cuts that it needs. Once none helps, it has what room is left."""
        sample, sampling = partial(self._recorder.sample, self._role), self._recorder.ctx.sampling
        if held_to:
            sampling = replace(sampling, format=held_to)
        while self._opening is not None and cuts_context(self._env):
            whole = replace(sampling, needs_room=True)
            try:
                return await sample(self._chat, as_prefill(self.messages), whole, seed)
            except NoReply:
                raise
            except ContextFull:
                if not await self._cut(self._opening, seed):
                    break
        return await sample(self._chat, as_prefill(self.messages), sampling, seed)

    def add_reply(self, reply: Reply) -> Turn:
        history, prompt = self._history, self.messages
        if _ends_in_prefill(prompt):  # the reply includes it
            prompt.pop()
            (history if len(history) > self._since else self._kept).pop()
        if self._opening is None:
            self._opening = prompt
        if self._is_rewritten:
            self.shorten_unseen(but=prompt)
        turn = self._record(reply, prompt if self._is_rewritten else None)
        self._is_rewritten = False
        self._seen = len(history)
        return turn

    def shorten_unseen(self, but: Sequence[Message] = ()) -> None:
        """Keep only the start of each very long message that the policy was never shown."""
        for i, message in enumerate(self._history[self._seen :], self._seen):
            excess = len(message["content"]) - MAX_UNSEEN_CHARACTERS
            if excess > 0 and "images" not in message and message not in but:
                head = message["content"][:MAX_UNSEEN_CHARACTERS]
                self._history[i] = message | {"content": f"{head}\n[{excess:,} more characters]"}

    async def _cut(self, opening: list[Message], seed: int) -> bool:
        """Show the policy what the hook returns from now on, if that is shorter."""
        before = self.messages
        if len(self._history) > self._since and _ends_in_prefill(self._history):
            self._history.pop()  # or a summary would come between it and the rest of its reply
        self._kept, self._since = before, len(self._history)
        write = partial(self._write_summary, seed)
        conversation = Conversation(self._role, _copied(before), _copied(opening), write)
        hook = partial(self._env.on_context_full, conversation)
        result = await self._caller.call(hook, "on_context_full")
        if result is None:
            return False
        if not (isinstance(result, list | tuple) and result):
            raise TypeError(f"on_context_full must return messages or None, not {result!r:.60}")
        # The role's own messages are not read again: that would join or tidy some of them.
        after = [m for item in result for m in ([item] if item in before else as_messages(item))]
        if _size(after) >= _size(before):
            return False
        self._kept, self._chat, self._is_rewritten = after, self._new_chat(), True
        self._recorder.episode.metrics[CUTS_METRIC] += 1
        return True

    async def _write_summary(self, seed: int, prompt: list[Message], needs_room: bool) -> str:
        """A turn that `rollout.max_turns` does not count. Its tool calls are not run."""
        sampling = replace(self._recorder.ctx.sampling, needs_room=needs_room, format=None)
        seed = derive_seed(seed, "summary", len(self._recorder.episode.turns))
        with self._caller.paused():
            reply = await self._new_chat().reply(prompt, sampling, seed)
        self._history.append(prompt[-1])
        self._record(replace(reply, calls=()), prompt).info[SUMMARY] = True
        self._since, self._is_rewritten = len(self._history), True
        return reply.text

    def _record(self, reply: Reply, cut_prompt: list[Message] | None) -> Turn:
        history = self._history
        info = {} if cut_prompt is None else {CUT: _places(cut_prompt, history)}
        history.append(reply.message(len(self._recorder.episode.turns)))
        turn = self._recorder.add_reply(self._role, reply, len(history) - 1)
        turn.info |= info
        return turn

    def _new_chat(self) -> ChatSession:
        return self._recorder.ctx.policy_for_role(self._role)[1].chat(self._tools)


def _ends_in_prefill(messages: Sequence[Message]) -> bool:
    return bool(as_prefill(messages[-1:])[0].get("prefix"))


def _copied(messages: Sequence[Message]) -> list[Message]:
    """A deep copy that shares the images."""
    return copy.deepcopy(list(messages), {id(image): image for image in images_in(messages)})


def _size(messages: Sequence[Message]) -> tuple[int, int]:
    """Images, and then characters. A cut must lower it, so cutting always comes to an end."""
    return len(images_in(messages)), len(json.dumps(messages, ensure_ascii=False, default=repr))


def _places(prompt: Sequence[Message], history: Sequence[Message]) -> list[Any]:
    """Each message's index in the history, or else the message itself, without its images."""
    places: list[Any] = []
    end = len(history)
    for message in reversed(prompt):  # of equal messages, a cut keeps the later
        place = next((i for i in reversed(range(end)) if history[i] == message), None)
        if place is None:
            places.append({key: value for key, value in message.items() if key != "images"})
        else:
            places.append(end := place)
    return places[::-1]
