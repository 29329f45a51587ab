"""A model's chat template: from a conversation to its prompt, and from a reply to its parts.

This is what runs at every turn. `template_traits` probes the template once, and `template_guard`
checks each new shape of conversation once, and any prompt that lacks a message's exact text.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from etude.chat import template_source, template_traits, thinking
from etude.chat.template_guard import MessageShape, TemplateGuard, words_of
from etude.chat.tokenizer import BREAK, IMAGE_SLOT, SafeTokenizer, broken_up
from etude.chat.tool_parsers import parse_reply
from etude.core.errors import InputError
from etude.core.images import MARKER, Image
from etude.core.policy import ImageProcessor, Reply, ToolSchema
from etude.core.task import Message


class ChatTemplate:
    """Renders and encodes prompts, and parses replies. Any thread may use it.

    It can be pickled. Loading it imports transformers only for an image processor, a tokenizer's
    `response_template`, or a tokenizer that the `tokenizers` library cannot run alone.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        kwargs: Mapping[str, Any] | None = None,
        image_processor: ImageProcessor | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self.image_processor = image_processor
        self.tokenizer = SafeTokenizer(tokenizer, vocabulary)
        source, had_preamble = template_source.without_preamble(
            template_source.source_of(tokenizer)
        )
        self.adapted = had_preamble
        """Whether any conversation so far has needed the preamble. It decides what `jinja` is."""
        self._source = source
        self._kwargs = dict(kwargs or {})
        for key in self._kwargs:
            if key not in words_of(source):
                raise InputError(
                    f"chat_template_kwargs.{key} is not used by this model's template."
                )
        self._variables = template_source.plain_data(
            {"documents": None, **tokenizer.special_tokens_map, **self._kwargs}
        )

        self._reads_parts = False
        if not template_traits.shows_content(self._apply):  # a vision-language model's may not
            self._reads_parts = True
            self._reads_parts = template_traits.shows_content(self._apply)
        template_traits.check_trial_prompt(self._apply, self.tokenizer)
        prober = template_traits.Prober(self._apply, source, tokenizer, self.tokenizer)
        self.traits = prober.traits
        self.reply_format = prober.reply_format(stop_ids)
        self.stop_ids = self.reply_format.stop_ids
        self._escaped = prober.escaped_tokens(self.stop_ids, image_processor)
        prompts_tools = self.reply_format.tool_parser is None
        preamble = template_source.preamble(self.traits, prompts_tools, self._reads_parts)
        self._adapted_source = preamble + source

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "guard"}

    @cached_property
    def guard(self) -> TemplateGuard:
        return TemplateGuard(self._apply, self._escape, self._source, self.traits)

    @property
    def jinja(self) -> str:
        """The template that a checkpoint carries, so that a stock server writes these prompts.

        It is the model's own, unchanged, wherever that is enough.
        """
        source = self._adapted_source if self.adapted else self._source
        return template_source.defaults(self._kwargs) + source

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prompt: bool = True,
        sampled: Collection[int] = (),
    ) -> str:
        """The text for `encode`; with `prompt`, up to where the model's next reply begins.

        `sampled` are the indices of the model's own replies. Of any other message, nothing may be
        left out but its thinking.
        """
        shapes = tuple(map(_shape_of, messages))
        adapts, lost = self.guard.check_shape(shapes, bool(tools), prompt)
        if tools:
            adapts |= self.guard.check_tools(json.dumps(tools, default=str))
            tools = self.tokenizer.escape(list(tools), self._escaped.in_prompts)
        if adapts:
            self.adapted = True
        escaped = [self._escape(message, i in sampled) for i, message in enumerate(messages)]
        try:
            text = self._apply(escaped, tools, prompt, adapts)
        except Exception:
            if not sampled:
                raise
            # A template may refuse markup in a reply, as gpt-oss's does. As text it passes.
            escaped = [self._escape(message) for message in messages]
            text = self._apply(escaped, tools, prompt, adapts)
        if lost or not _shows_verbatim(text, escaped, sampled):
            self.guard.check_prompt(text, messages, escaped, sampled, lost)
        return text

    def encode(self, text: str, images: Sequence[Image], continues: bool = False) -> list[int]:
        """The tokens of rendered text, which shows `images`."""
        if not images:
            return self.tokenizer.encode(text, continues)
        if self.image_processor is None:
            raise InputError(
                "The conversation shows an image, and the model cannot take images. Name a "
                "vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        first, *pieces = text.split(self.image_processor.placeholder)
        if len(pieces) != len(images):
            raise ValueError(f"the chat template shows {len(pieces)} of {len(images)} images")
        tokens = self.tokenizer.encode(first, continues)
        for image, piece in zip(images, pieces, strict=True):
            tokens += self.image_processor.tokens(image)
            tokens += self.tokenizer.encode(piece, continues=True)
        return tokens

    def read(self, sampled: str, prompt: str, tools: Sequence[ToolSchema]) -> Reply:
        """The reply that the model wrote. A thought that `prompt` opened is part of it."""
        parser, split_thinking = self.reply_format.tool_parser, self.reply_format.split_thinking
        raw = sampled
        if prompt.rstrip().endswith(thinking.OPENING_TAGS):
            raw = thinking.opened_thought(prompt) + sampled
        if not (tools or split_thinking or thinking.MARKUP.search(raw)):
            return Reply(raw, calls=[], raw=raw)
        return parse_reply(raw, tools, parser, split_thinking, self.traits.inlines_thinking)

    def escape(self, text: str) -> str:
        """A text from a file, in which the tokens that make up a conversation are mere text."""
        return str(self.tokenizer.escape(text, self._escaped.in_prompts))

    def _escape(self, message: Message, sampled: bool = False) -> Message:
        """A message as the template is given it: control tokens broken up, and images as slots."""
        role = message["role"]
        if sampled:
            tokens = self._escaped.in_samples
        else:
            tokens = self._escaped.in_results if role == "tool" else self._escaped.in_prompts
        fields = dict(message)
        images = fields.pop("images", ())
        content = message["content"].replace(IMAGE_SLOT, "")
        fields["content"] = content.replace(MARKER, IMAGE_SLOT, len(images))
        escaped: Message = self.tokenizer.escape(fields, tokens)
        if self.traits.thinking_key and escaped.get("reasoning_content"):
            escaped[self.traits.thinking_key] = escaped["reasoning_content"]
        if role != "assistant":
            return escaped
        content = escaped["content"]
        if not sampled and self._escaped.thinking_tags.search(content):
            # A template would take tags in the middle of a reply for a thought, and drop that.
            rest = thinking.after_thought(content)
            thought = content.removesuffix(rest)
            escaped["content"] = thought + self._escaped.thinking_tags.sub(broken_up, rest)
        if not content and "tool_calls" not in escaped and not self.traits.takes_empty_reply:
            escaped["content"] = BREAK  # which is encoded as nothing
        return escaped

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prompt: bool = False,
        adapts: bool = False,
    ) -> str:
        """Run the template, after the preamble if `adapts`. A template can raise anything."""
        if not messages:
            raise ValueError("the conversation is empty")
        conversation = []
        for message in messages:
            if self._reads_parts or IMAGE_SLOT in message["content"]:
                message = message | {"content": _as_parts(message["content"])}
            if len(message) > 2:  # a role and its content are plain already
                message = template_source.plain_message(message)
            conversation.append(message)
        return template_source.compiled(self._adapted_source if adapts else self._source).render(
            messages=conversation,
            tools=template_source.plain_data(list(tools)) if tools else None,
            add_generation_prompt=prompt,
            **self._variables,
        )


def _shape_of(message: Message) -> MessageShape:
    return MessageShape(
        message["role"],
        bool(message["content"].strip()),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls", ())),
    )


def _shows_verbatim(text: str, messages: Sequence[Message], sampled: Collection[int]) -> bool:
    """Whether the messages that were not sampled are plain text, all in `text` and in order."""
    position = 0
    for i, message in enumerate(messages):
        if i not in sampled:
            position = text.find(message["content"].strip(), position)
            if position < 0 or "tool_calls" in message:
                return False
    return True


def _as_parts(content: str) -> list[dict[str, str]]:
    """The list of text and image parts that a vision-language model's template reads."""
    parts = []
    for i, text in enumerate(content.split(IMAGE_SLOT)):
        if i > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts or [{"type": "text", "text": ""}]
