"""A model's own chat template, and what a few trial conversations show about it."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from etude.core.errors import InputError, describe
from etude.core.images import Image
from etude.core.policy import Eyes, Reply, ToolCall, ToolSchema
from etude.core.task import Message
from etude.rollout import formats, pictures
from etude.rollout.codec import BREAK, Codec
from etude.rollout.prompted import with_prompted_tools

log = logging.getLogger(__name__)

MARK = "\U0010fff0"
"""A private-use character, put into a message to see where the template writes it."""
BASE_TEMPLATE = (
    "{% for m in messages %}"
    "{% if not loop.first and m.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}{{ m.content }}"
    "{% endfor %}"
)
"""For a model with no template: it continues the text, and a blank line comes before each input."""

LONGEST_OPENING = 64
"""How many characters at the end of a prompt a finished conversation may lack."""

USER: Message = {"role": "user", "content": "Hello"}
ASSISTANT: Message = {"role": "assistant", "content": MARK}
TRIAL_CALL = ToolCall("probe_tool", {"word": "007", "count": 3})
TRIAL_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": TRIAL_CALL.name,
        "description": "A trial.",
        "parameters": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "description": "A word."},
                "count": {"type": "integer", "description": "A count."},
            },
            "required": ["word", "count"],
        },
    },
}


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        kwargs: Mapping[str, Any] | None = None,
        eyes: Eyes | None = None,
    ) -> None:
        self.eyes = eyes
        self.codec = Codec(tokenizer)
        self._tokenizer, self._kwargs = tokenizer, dict(kwargs or {})
        self._opening = ""
        if not tokenizer.chat_template:
            self._kwargs["chat_template"] = BASE_TEMPLATE
            if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
                self._opening = tokenizer.bos_token
        self._always_parts = False
        if USER["content"] not in self._try([USER]):  # as a vision-language model's may be
            self._always_parts = True
            self._always_parts = USER["content"] in self._try([USER])
        try:
            trial = self._apply([USER], prompt=True)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"The model's chat template fails: {describe(error)}") from error
        if USER["content"] not in self.codec.decode(self.codec.encode(trial)):
            raise InputError(
                "A trial prompt does not survive the model's chat template and tokenizer. Check "
                "that the model has its tokenizer's files, and that the template writes `content`."
            )
        for key in kwargs or ():
            if not re.search(rf"\b{re.escape(key)}\b", str(tokenizer.chat_template)):
                raise InputError(
                    f"chat_template_kwargs.{key} is not used by this model's template."
                )

        self._has_system = MARK in self._try([{"role": "system", "content": MARK}, USER])
        self._alternates = not self._try([USER, USER])
        self._thinking_key = next(
            (
                key
                for key in ("reasoning_content", "thinking")
                if MARK in self._try([USER, {"role": "assistant", "content": "Hi", key: MARK}])
            ),
            None,
        )
        ending = self.codec.added.get(self._end_of_turn())
        stops = [ending, tokenizer.eos_token_id, *stop_ids]
        self._ending = [stop for stop in stops if stop is not None][:1]
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)
        self.native = self._native_format()
        """The template's own way to write tool calls. With None, tools are prompted."""
        for token in self.native.stops if self.native else ():
            self.stop_ids |= {self.codec.added[token]} if token in self.codec.added else set()

    @property
    def jinja(self) -> str:
        """The template that a checkpoint carries, so that a stock server writes these prompts."""
        return str(self._kwargs.get("chat_template") or self._tokenizer.chat_template)

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = True
    ) -> str:
        """The text for `encode`; with `prompt`, up to where the model's next reply begins."""
        shown = [self._with_thinking(pictures.with_places(message)) for message in messages]
        if not self.native:
            shown, tools = with_prompted_tools(shown, tools), ()
        merged: list[Message] = []
        for message in shown:
            if message["role"] in ("system", "developer") and not self._has_system:
                message = {**message, "role": "user"}
            joins = self._alternates and merged and merged[-1]["role"] == message["role"] == "user"
            if joins:
                message = {
                    **message,
                    "content": f"{merged.pop()['content']}\n\n{message['content']}",
                }
            merged.append(message)
        merged = self.codec.protect(merged)
        for message in merged:
            if message["role"] == "assistant" and "tool_calls" not in message:
                # Some templates refuse an empty reply. A break is encoded as nothing.
                message["content"] = message["content"] or BREAK
        return self._opening + self._apply(merged, self.codec.protect(list(tools)), prompt)

    def encode(self, text: str, images: Sequence[Image], continues: bool = False) -> list[int]:
        """`images` are those that `text` shows."""
        if not images:
            return self.codec.encode(text, continues)
        if self.eyes is None:
            raise InputError(
                "The conversation shows an image, and the model cannot take images. Name a "
                "vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return pictures.encode(text, images, self.codec, self.eyes, continues)

    def write(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]
    ) -> tuple[str, list[int]]:
        """The prompt, and the tokens with which the model would give `reply` after it."""
        prompt = self.render(messages, tools)
        whole = self.render([*messages, reply], tools, prompt=False)
        shared = commonprefix([prompt, whole])
        if shared != prompt:
            shared = re.sub(r"<[^<>]*\Z", "", shared)  # not half of a tag
        if len(prompt) - len(shared) > LONGEST_OPENING:
            raise InputError(
                "The model's chat template writes a conversation differently once it has a reply, "
                "so the reply cannot be told apart for SFT. Set model.chat_template."
            )
        thought = reply.get("reasoning_content", "")
        text = _with_thought(prompt, whole[len(shared) :], self.codec.protect(thought.strip()))
        if shared != prompt and thought and formats.open_thought(prompt) is None:
            prompt = shared  # it ends in an empty thought, and this reply has one
        tokens = self.codec.encode(text, continues=True)
        if (end := next((i for i, t in enumerate(tokens) if t in self.stop_ids), None)) is not None:
            return prompt, tokens[: end + 1]
        after_calls = self.native.stops if self.native and "tool_calls" in reply else ()
        endings = [self.codec.added[stop] for stop in after_calls if stop in self.codec.added]
        return prompt, tokens + (endings[:1] or self._ending)

    def read(self, raw: str, prompt: str, tools: Sequence[ToolSchema]) -> Reply:
        """What the model said in `raw`, which it wrote after `prompt`."""
        thinking, text = formats.split_thinking(raw, prompt)
        text, calls = (self.native or formats.HERMES).read(text, tools) if tools else (text, [])
        return Reply(text, thinking, calls, raw)

    def _with_thinking(self, message: Message) -> Message:
        """The message, with its thinking where this template looks for it."""
        message = dict(message)
        if thinking := message.pop("reasoning_content", None):
            if self._thinking_key is None:
                message["content"] = f"<think>{thinking}</think>{message['content']}"
            else:
                message[self._thinking_key] = thinking
            if self.native and self.native.name == "harmony" and "tool_calls" in message:
                message["content"] = ""  # gpt-oss refuses both beside a call
        return message

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = False
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [
                pictures.as_parts(m) if self._always_parts or pictures.PLACE in m["content"] else m
                for m in messages
            ],
            tools=list(tools) or None,
            add_generation_prompt=prompt,
            tokenize=False,
            **self._kwargs,
        )
        return text

    def _try(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = False
    ) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self._apply(messages, tools, prompt)
        except Exception:
            return ""

    def _end_of_turn(self) -> str:
        """The control token after a reply. In GLM it is the next speaker's."""
        endings = (
            self._try(m).partition(MARK)[2] for m in ([USER, ASSISTANT], [USER, ASSISTANT, USER])
        )
        return next(filter(None, map(self.codec.first_special, endings)), "")

    def _native_format(self) -> formats.Format | None:
        """The known format that reads back a call that the template has written."""
        prompt = self._try([USER], [TRIAL_TOOL], prompt=True)
        call = Reply("", calls=[TRIAL_CALL]).message(0)
        result = {"role": "tool", "name": TRIAL_CALL.name, "content": MARK}
        result["tool_call_id"] = call["tool_calls"][0]["id"]
        if TRIAL_CALL.name not in prompt or MARK not in self._try(
            [USER, call, result], [TRIAL_TOOL]
        ):
            return None
        written = self._try([USER, call], [TRIAL_TOOL])
        written = written[len(commonprefix([written, prompt])) :]
        for format_ in (*formats.NATIVE, *formats.declared_by(self._tokenizer)):
            body = written
            for stop in (*format_.stops, *(self.codec.decode([i]) for i in self.stop_ids)):
                body = body.partition(stop)[0] if stop else body
            if format_.read(body, [TRIAL_TOOL])[1] == [TRIAL_CALL]:
                return format_
        log.info("This template's own tool format is not a known one, so tools are prompted.")
        return None


def _with_thought(prompt: str, reply: str, thought: str) -> str:
    """A template may leave a finished reply's thought out, even one that its prompt opens."""
    closing = formats.open_thought(prompt)
    lost = thought not in reply
    if closing is None:
        return f"<think>\n{thought}\n</think>\n\n{reply.lstrip()}" if lost else reply
    for opening, _ in formats.THINKING_TAGS:
        reply = (
            reply.lstrip().removeprefix(opening) if reply.lstrip().startswith(opening) else reply
        )
    if lost:
        return f"{thought}\n{closing}\n\n{reply.removeprefix(closing).lstrip()}"
    return reply if closing in reply else closing + reply
