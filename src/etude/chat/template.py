"""A model's chat template: from a conversation to its prompt, and from a reply to its parts."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from etude.chat import image_tokens, preamble, thinking, tool_parsers
from etude.chat import template_guard as guard
from etude.chat import template_traits as trials
from etude.chat.template_traits import ASSISTANT, MARK, OTHER_MARK, TRIAL_TOOL, USER
from etude.chat.tokenizer import BREAK, SafeTokenizer, any_of, broken_up
from etude.core.errors import InputError, describe
from etude.core.images import Image
from etude.core.policy import ImageProcessor, Reply, ToolSchema
from etude.core.task import Message

BASE_TEMPLATE = (
    "{% for m in messages %}"
    "{% if not loop.first and m.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}{{ m.content }}"
    "{% endfor %}"
)
"""For a model with no template: it continues the text, and a blank line comes before each input."""
MEND = "Change the conversation, or name another template in model.chat_template."


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        kwargs: Mapping[str, Any] | None = None,
        eyes: ImageProcessor | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self.eyes, self.codec = eyes, SafeTokenizer(tokenizer, vocabulary)
        self._tokenizer, self._kwargs = tokenizer, dict(kwargs or {})
        self._source, self.adapted = preamble.without_adapting(_source(tokenizer))
        """Whether any conversation so far has needed the preamble."""
        self._words = set(guard.WORD.findall(self._source))
        for key in self._kwargs:
            if key not in self._words:
                raise InputError(
                    f"chat_template_kwargs.{key} is not used by this model's template."
                )
        self._reads_parts = False
        if USER["content"] not in self._try([USER]):  # as a vision-language model's may be
            self._reads_parts = True
            self._reads_parts = USER["content"] in self._try([USER])
        self._check_trial_prompt()
        self.traits = trials.probe(self._try, self._source)

        endings = map(self.codec.added.get, trials.ends_of_turn(self._try, self.codec.specials_in))
        stops = [stop for stop in (*endings, tokenizer.eos_token_id, *stop_ids) if stop is not None]
        self.ending = stops[:1]
        """The token that ends a reply, if the model has one."""
        declared = tool_parsers.declared_format(tokenizer)
        self.native = trials.native_format(
            self._try,
            [declared, *tool_parsers.NATIVE] if declared else tool_parsers.NATIVE,
            [self.codec.decode([stop]) for stop in stops],
        )
        """The template's own way to write tool calls. With None, tools are prompted."""
        self.call_endings = self._call_endings()
        self.stop_ids = frozenset([*stops, *self.call_endings])
        self.split_thinking = self._thinking_parser() if declared else thinking.split_thinking

        self._preamble = preamble.adapting(self.traits, not self.native, self._reads_parts)
        drops_thoughts = self.traits.thinking_tags[1] in self._source
        self._tags_in_replies = any_of(self.traits.thinking_tags if drops_thoughts else ())
        self._check_shape = lru_cache(4096)(self._check_shape_anew)
        self._check_tools = lru_cache(256)(self._check_tools_anew)
        self._in_samples, self._in_prompts, self._in_results = self._control_tokens()

    @property
    def jinja(self) -> str:
        """The template that a checkpoint carries, so that a stock server writes these prompts.

        It is the model's own, unchanged, wherever that is enough.
        """
        adapting = self._preamble if self.adapted else ""
        return preamble.with_defaults(self._kwargs) + adapting + self._source

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prompt: bool = True,
        sampled: Collection[int] = (),
    ) -> str:
        """The text for `encode`; with `prompt`, up to where the model's next reply begins.

        `sampled` are the places of the model's own replies. Of any other message, nothing may be
        left out but its thinking.
        """
        shapes = tuple(map(guard.shape_of, messages))
        adapts, lost = self._check_shape(shapes, bool(tools), prompt)
        if tools:
            adapts |= self._check_tools(json.dumps(tools, default=str))
        self.adapted |= adapts
        shown = [self._shown(message, i in sampled) for i, message in enumerate(messages)]
        tools = self.codec.protect(list(tools), self._in_prompts)
        try:
            text = self._apply(shown, tools, prompt, adapts)
        except Exception:
            if not sampled:
                raise
            # A template may refuse markup in a reply, as gpt-oss's does. As text it passes.
            shown = [self._shown(message, sampled=False) for message in messages]
            text = self._apply(shown, tools, prompt, adapts)
        for piece in (*lost, *self.lost_from(text, shown, sampled)):
            if piece.message not in sampled:
                raise InputError(
                    f"The model's chat template leaves out the {piece.kind} of "
                    f"{_named(messages, piece.message)}. {MEND}"
                )
        return text

    def lost_from(
        self, text: str, messages: Sequence[Message], exempt: Collection[int] = ()
    ) -> Iterator[guard.PromptPiece]:
        """The pieces of the messages that are not in `text`."""
        pieces = guard.pieces_of(messages, self.traits.call_text_is_thought)
        return guard.lost_pieces(text, (p for p in pieces if p.message not in exempt), self._words)

    def encode(self, text: str, images: Sequence[Image], continues: bool = False) -> list[int]:
        """`images` are those that `text` shows."""
        if not images:
            return self.codec.encode(text, continues)
        if self.eyes is None:
            raise InputError(
                "The conversation shows an image, and the model cannot take images. Name a "
                "vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return image_tokens.encode(text, images, self.codec, self.eyes, continues)

    def read(self, sampled: str, prompt: str, tools: Sequence[ToolSchema]) -> Reply:
        """What the model said in `sampled`. A thought that `prompt` opened is part of it."""
        raw = thinking.opened_thought(prompt) + sampled
        thought, rest = self.split_thinking(raw)
        text, calls = (
            (self.native or tool_parsers.HERMES).read(rest, tools) if tools else (rest, [])
        )
        inline = self.traits.inlines_thinking and raw.endswith(rest)
        return Reply(
            text,
            thought,
            calls,
            raw,
            inline_thought=raw[: len(raw) - len(rest)] if inline else "",
            unparsed=rest if any(call.error for call in calls) else None,
        )

    def protect(self, text: str) -> str:
        """A text from a file, in which the tokens that make up a conversation are mere text."""
        return str(self.codec.protect(text, self._in_prompts))

    def _shown(self, message: Message, sampled: bool) -> Message:
        """The message as the template is given it."""
        controls = self._in_results if message["role"] == "tool" else self._in_prompts
        shown: Message = self.codec.protect(
            image_tokens.with_places(message), self._in_samples if sampled else controls
        )
        if shown["role"] == "assistant" and not sampled:
            # A template would take tags in the middle of a reply for a thought, and drop that.
            rest = thinking.after_thought(shown["content"])
            thought = shown["content"].removesuffix(rest)
            shown["content"] = thought + self._tags_in_replies.sub(broken_up, rest)
        if self.traits.thinking_key and shown.get("reasoning_content"):
            shown[self.traits.thinking_key] = shown["reasoning_content"]
        is_empty_reply = shown["role"] == "assistant" and not shown["content"]
        if is_empty_reply and "tool_calls" not in shown and not self.traits.takes_empty_reply:
            shown["content"] = BREAK  # which is encoded as nothing
        return shown

    def _check_shape_anew(
        self, shapes: tuple[guard.ConversationShape, ...], has_tools: bool, prompt: bool
    ) -> tuple[bool, list[guard.PromptPiece]]:
        """Whether conversations of this shape need the preamble, and what they lose even so."""
        messages = [self._shown(message, False) for message in guard.marked_conversation(shapes)]
        tools = [TRIAL_TOOL] if has_tools else []
        try:
            text = self._apply(messages, tools, prompt, adapts=True)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(self._refusal(messages, tools, error)) from error
        return text != self._try(messages, tools, prompt), list(self.lost_from(text, messages))

    def _refusal(self, messages: list[Message], tools: list[ToolSchema], error: Exception) -> str:
        """Names the message after the longest opening that the template takes."""
        lengths = range(len(messages) - 1, 0, -1)
        taken = next((n for n in lengths if self._try(messages[:n], tools, adapts=True)), 0)
        roles = ", ".join(message["role"] for message in messages[: taken + 1][-8:])
        return (
            f"The model's chat template refuses message {taken + 1}, the last of: {roles} "
            f"({describe(error)}). {MEND}"
        )

    def _check_tools_anew(self, as_json: str) -> bool:
        """Whether these tools need the preamble to be shown whole."""
        tools = json.loads(as_json)
        try:
            text = self._apply([USER], tools, prompt=True, adapts=True)
        except Exception as error:  # as above
            names = ", ".join(tool["function"]["name"] for tool in tools)
            raise InputError(
                f"The model's chat template refuses the tools {names:.200} ({describe(error)})."
            ) from error
        if piece := next(guard.lost_pieces(text, guard.schema_pieces(tools), self._words), None):
            raise InputError(
                f"The model's chat template leaves {piece.text!r:.80} out of the schema of the "
                f"tool {piece.kind}. Simplify the schema, or set model.chat_template."
            )
        return text != self._try([USER], tools, prompt=True)

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        prompt: bool,
        adapts: bool = False,
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [
                image_tokens.as_parts(m)
                if self._reads_parts or image_tokens.PLACE in m["content"]
                else m
                for m in messages
            ],
            tools=list(tools) or None,
            chat_template=self._preamble + self._source if adapts else self._source,
            add_generation_prompt=prompt,
            tokenize=False,
            **self._kwargs,
        )
        return text

    def _try(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prompt: bool = False,
        adapts: bool = False,
    ) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self._apply(messages, tools, prompt, adapts)
        except Exception:
            return ""

    def _check_trial_prompt(self) -> None:
        try:
            trial = self._apply([USER], (), prompt=True)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"The model's chat template fails: {describe(error)}") from error
        if USER["content"] not in self.codec.decode(self.codec.encode(trial)):
            raise InputError(
                "A trial prompt does not survive the model's chat template and tokenizer. Check "
                "that the model has its tokenizer's files, and that the template writes `content`."
            )

    def _call_endings(self) -> list[int]:
        """The tokens that end a reply with a call, where the family has its own."""
        same = [self.native] if self.native else []
        if self.native and self.native.name == "declared":
            stops = [self.codec.decode([stop]) for stop in self.ending]
            same += filter(None, [trials.native_format(self._try, tool_parsers.NATIVE, stops)])
        endings = [stop for format_ in same for stop in format_.stops]
        return [self.codec.added[stop] for stop in endings if stop in self.codec.added]

    def _thinking_parser(self) -> Callable[[str], tuple[str, str]]:
        """The tokenizer's own, if it alone can read a thought that the template has written."""
        prompt = self._try([USER], prompt=True)
        whole = self._try([USER, ASSISTANT | {self.traits.thinking_key or "thinking": MARK}])
        written = thinking.opened_thought(prompt) + whole[len(trials.shared_start(prompt, whole)) :]
        declared = partial(tool_parsers.split_declared_thinking, self._tokenizer)
        if thinking.split_thinking(written)[0] != MARK and declared(written)[0] == MARK:
            return declared
        return thinking.split_thinking

    def _control_tokens(self) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
        """The tokens that are mere text in the model's own reply, in a prompt and in a result.

        A prompt cannot use those that make up a conversation. It keeps any other, such as one that
        the user has added to the tokenizer.
        """
        never = {self.codec.decode([stop]) for stop in self.stop_ids} & self.codec.special
        if self.eyes:
            never.add(self.eyes.placeholder)
        opening = [{"role": "system", "content": OTHER_MARK}] if self.traits.first_roles else []
        written = self._try([*opening, USER, ASSISTANT, USER], prompt=True) + self._source
        named = self._tokenizer.special_tokens_map.values()
        structural = {t for t in self.codec.special if t in written or t in named}
        structural -= {tag for tags in thinking.THINKING_TAGS for tag in tags}
        return (
            any_of(never | self.codec.unembedded),
            any_of(never | structural),
            any_of(never | self.codec.unembedded | self.codec.special),
        )


def _source(tokenizer: Any) -> str:
    """One template, where a tokenizer may have none, or another for conversations with tools."""
    if not tokenizer.chat_template:
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return "{{ bos_token }}" + BASE_TEMPLATE if adds_bos else BASE_TEMPLATE
    try:
        plain: str = tokenizer.get_chat_template()
        with_tools: str = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
    except ValueError as error:  # it has named templates, and none is the default
        raise InputError(f"{error} Set model.chat_template.") from error
    if plain == with_tools:
        return plain
    plain, with_tools = plain.removesuffix("\n"), with_tools.removesuffix("\n")
    return "{% if tools %}" + with_tools + "{% else %}" + plain + "{% endif %}"


def _named(messages: Sequence[Message], place: int) -> str:
    message = messages[place]
    calls = ", ".join(call["function"]["name"] for call in message.get("tool_calls", ()))
    return f"message {place + 1} ({message['role']}: {message['content'] or calls!r:.60})"
