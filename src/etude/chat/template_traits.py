"""Probing a chat template: what it can and cannot write, as trial conversations show."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any, Protocol

from etude.chat import tool_parsers
from etude.chat.thinking import THINKING_TAGS, opened_thought, split_thinking
from etude.chat.tokenizer import SafeTokenizer, any_of
from etude.chat.tool_parsers import ThinkingParser, ToolParser
from etude.core.errors import InputError, describe
from etude.core.policy import ImageProcessor, Reply, ToolCall, ToolSchema, tool_schema
from etude.core.task import Message

log = logging.getLogger(__name__)

MARK, OTHER_MARK = "\U0010fff0", "\U0010fff1"
"""Private-use characters, put into messages to see where the template writes them."""
USER: Message = {"role": "user", "content": "Hello"}
ASSISTANT: Message = {"role": "assistant", "content": "Hi"}

TRIAL_TOOL = tool_schema(
    "probe_tool",
    "A trial.",
    {
        "properties": {
            "word": {"type": "string", "description": "A word."},
            "count": {"type": "integer", "description": "A count."},
            "flag": {"type": "boolean", "description": "A flag."},
            "words": {"type": "array", "items": {"type": "string"}, "description": "Words."},
        },
        "required": ["word"],
    },
)
NESTED_TOOL = tool_schema(
    "probe_tool",
    "A trial.",
    {
        "properties": {"one": {"anyOf": [{"$ref": "#/$defs/Inner"}]}, "two": {"maximum": 7301}},
        "$defs": {"Inner": {"type": "object", "properties": {"innermost": {"type": "string"}}}},
    },
)
TRIAL_CALL = ToolCall("probe_tool", {"word": "007", "count": 3})
CLOSING_TAGS = "</parameter></arg_value></tool_call><tool_call|>)]<|tool_call_end|>"
HARDER_CALLS = (
    ToolCall("probe_tool", {"word": "False", "flag": False, "words": ["a, b", "c"]}),
    ToolCall("probe_tool", {"word": '  it\'s "indented"\n\\n '}),
    ToolCall("probe_tool", {"word": f"a{CLOSING_TAGS}b"}),
)


class Render(Protocol):
    """Runs a template, after the preamble if `adapts`. It raises if the template refuses."""

    def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prompt: bool = False,
        adapts: bool = False,
    ) -> str: ...


@dataclass(frozen=True)
class Traits:
    """What a template can write. The preamble reads these by name, and an export holds them."""

    first_roles: list[str]
    """Which of `system` and `developer` may open a conversation."""
    later_roles: list[str]
    """Which of those two roles may also come later."""
    alternates: bool
    """Two messages of the user's may not follow each other."""
    takes_empty_reply: bool
    takes_lone_result: bool
    """A tool's result may follow a reply that has no `tool_calls`."""
    describes_parameters: bool
    shows_whole_schemas: bool
    call_text_is_thought: bool
    """Text beside a call is written as thinking, and dropped with it."""
    thinking_key: str | None
    """The field of a message from which it reads thinking."""
    thinking_tags: tuple[str, str]
    inlines_thinking: bool
    """The template is not a reasoning model's, so a server leaves thinking in the content."""


@dataclass(frozen=True)
class ReplyFormat:
    """How a model ends a reply, and writes its tool calls and its thinking."""

    stop_ids: frozenset[int]
    end_of_turn: list[int]
    """The token that ends a reply, if the model has one."""
    end_of_call: list[int]
    """The tokens that end a reply with a call, where the family has its own."""
    tool_parser: ToolParser | None
    """The template's own way to write tool calls. With None, tools are prompted."""
    split_thinking: ThinkingParser | None
    """The tokenizer's parser, if no other reads a thought that the template has written."""
    call_openings: tuple[str, ...] = ()
    """What a reply that is only a call begins with, if that is known."""


@dataclass(frozen=True)
class EscapedTokens:
    """The tokens whose text is mere text, in each kind of message.

    A prompt cannot use those that make up a conversation. It keeps any other, such as one that the
    user has added to the tokenizer.
    """

    in_samples: re.Pattern[str]
    in_prompts: re.Pattern[str]
    in_results: re.Pattern[str]
    thinking_tags: re.Pattern[str]
    """In the middle of a reply that was not sampled."""


def try_render(render: Render, *arguments: Any, **options: Any) -> str:
    """The template's text, which is empty if the template refuses the conversation."""
    try:
        return render(*arguments, **options)
    except Exception:  # a template is a program, and can raise anything
        return ""


def shows_content(render: Render) -> bool:
    return USER["content"] in try_render(render, [USER])


def check_trial_prompt(render: Render, tokenizer: SafeTokenizer) -> None:
    try:
        trial = render([USER], prompt=True)
    except Exception as error:  # as above
        raise InputError(f"The model's chat template fails: {describe(error)}") from error
    if USER["content"] not in tokenizer.decode(tokenizer.encode(trial)):
        raise InputError(
            "A trial prompt does not survive the model's chat template and tokenizer. Check "
            "that the model has its tokenizer's files, and that the template writes `content`."
        )


class Prober:
    """Finds a template's traits, its reply format and its control tokens."""

    def __init__(
        self, render: Render, source: str, hf_tokenizer: Any, tokenizer: SafeTokenizer
    ) -> None:
        self._render = partial(try_render, render)
        self._source = source
        self._hf_tokenizer = hf_tokenizer
        self._tokenizer = tokenizer
        self.traits = self._traits()

    def reply_format(self, stop_ids: Iterable[int]) -> ReplyFormat:
        """`stop_ids` are those that the model's generation config names."""
        added = self._tokenizer.added
        candidates = [*map(added.get, self._ends_of_turn()), self._hf_tokenizer.eos_token_id]
        stops = [stop for stop in (*candidates, *stop_ids) if stop is not None]
        stop_texts = [self._tokenizer.decode([stop]) for stop in stops]
        declared = tool_parsers.declared_parser(self._hf_tokenizer)
        known = tool_parsers.KNOWN_PARSERS
        parser = self._best_parser([declared, *known] if declared else known, stop_texts)
        parsers = [parser]
        if declared and parser is declared:  # which names no stops, so a known twin's are taken
            parsers.append(self._best_parser(known, stop_texts[:1]))
        call_stops = [stop for found in parsers if found for stop in found.stops]
        end_of_call = [added[stop] for stop in call_stops if stop in added]
        return ReplyFormat(
            stop_ids=frozenset([*stops, *end_of_call]),
            end_of_turn=stops[:1],
            end_of_call=end_of_call,
            tool_parser=parser,
            split_thinking=self._declared_thinking_parser() if declared else None,
            call_openings=tuple(
                opening for found in parsers for opening in (found or tool_parsers.HERMES).openings
            )
            if parser is None or parsers[-1]
            else (),
        )

    def escaped_tokens(
        self, stop_ids: Iterable[int], image_processor: ImageProcessor | None
    ) -> EscapedTokens:
        tokenizer, tags = self._tokenizer, self.traits.thinking_tags
        always = {tokenizer.decode([stop]) for stop in stop_ids} & tokenizer.special
        if image_processor:
            always.add(image_processor.placeholder)
        opening = [{"role": "system", "content": OTHER_MARK}] if self.traits.first_roles else []
        written = self._render([*opening, USER, ASSISTANT, USER], prompt=True) + self._source
        named = self._hf_tokenizer.special_tokens_map.values()
        structural = {token for token in tokenizer.special if token in written or token in named}
        structural -= {tag for pair in THINKING_TAGS for tag in pair}
        drops_thoughts = tags[1] in self._source
        return EscapedTokens(
            in_samples=any_of(always | tokenizer.unembedded),
            in_prompts=any_of(always | structural),
            in_results=any_of(always | tokenizer.unembedded | tokenizer.special),
            thinking_tags=any_of(tags if drops_thoughts else ()),
        )

    def _traits(self) -> Traits:
        render, shows, source = self._render, self._shows, self._source
        # Many templates write any role that they are given, though their model has never seen it.
        knows_developer = "'developer'" in source or '"developer"' in source
        roles = ["system", "developer"] if knows_developer else ["system"]
        call, result = _exchange(TRIAL_CALL)
        call_with_text = call | {"content": MARK}
        tools = [TRIAL_TOOL]
        thinking_key = None
        for key in ("thinking", "reasoning_content"):
            alone = shows(USER, ASSISTANT | {key: MARK})
            if alone or shows(USER, call | {key: MARK}, result, tools=tools):
                thinking_key = key
        at_once = render([USER, call_with_text, result], tools)
        later = render([USER, call_with_text, result, ASSISTANT, USER], tools)
        nested = render([USER], [NESTED_TOOL])
        tags = next((tags for tags in THINKING_TAGS if tags[1] in source), THINKING_TAGS[0])
        return Traits(
            first_roles=[role for role in roles if shows({"role": role, "content": MARK}, USER)],
            later_roles=[role for role in roles if self._may_come_later(role)],
            alternates=not render([USER, USER]),
            takes_empty_reply=bool(render([USER, ASSISTANT | {"content": ""}, USER])),
            takes_lone_result=shows(USER, ASSISTANT, result | {"content": MARK}, tools=tools),
            describes_parameters="A word." in render([USER], tools),
            shows_whole_schemas=all(word in nested for word in ("$ref", "innermost", "7301")),
            call_text_is_thought=bool(later) and MARK not in later and MARK in at_once,
            thinking_key=thinking_key,
            thinking_tags=tags,
            inlines_thinking=not thinking_key and not opened_thought(render([USER], prompt=True)),
        )

    def _shows(self, *messages: Message, tools: Sequence[ToolSchema] = ()) -> bool:
        """Whether the template writes the marks that the messages hold."""
        text = self._render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        values = [value for message in messages for value in message.values()]
        return all(mark in text for mark in (MARK, OTHER_MARK) if mark in values)

    def _may_come_later(self, role: str) -> bool:
        first = {"role": "system", "content": OTHER_MARK}
        later = {"role": role, "content": MARK}
        return (
            self._shows(first, later, USER)
            and self._shows(first, USER, later)
            and self._shows(first, USER, ASSISTANT, later, USER)
        )

    def _ends_of_turn(self) -> list[str]:
        """The tokens that end a last reply and an earlier one. In GLM it is the next speaker's."""
        specials_in = self._tokenizer.specials_in
        reply = {"role": "assistant", "content": MARK, "reasoning_content": OTHER_MARK}
        reply["thinking"] = OTHER_MARK
        # Some families write a reply as several parts, and end each with another token.
        before_content = self._render([USER, reply]).partition(MARK)[0]
        between_parts = specials_in(before_content.partition(OTHER_MARK)[2])
        found = []
        for messages in ([USER, reply], [USER, reply, USER]):
            closing = self._render(messages).partition(MARK)[2].partition(USER["content"])[0]
            found += [token for token in specials_in(closing) if token not in between_parts][:1]
        return found

    def _best_parser(
        self, parsers: Sequence[ToolParser], stops: Sequence[str]
    ) -> ToolParser | None:
        """The first of the parsers that best reads back calls which the template has written."""
        prompt = self._render([USER], [TRIAL_TOOL], prompt=True)
        call, result = _exchange(TRIAL_CALL)
        answered = self._render([USER, call, result | {"content": MARK}], [TRIAL_TOOL])
        if TRIAL_CALL.name not in prompt or MARK not in answered:
            return None

        def reads(parser: ToolParser, call: ToolCall) -> bool:
            whole = self._render([USER, _exchange(call)[0]], [TRIAL_TOOL])
            written = whole[len(shared_start(prompt, whole)) :]
            for stop in filter(None, (*parser.stops, *stops)):
                written = written.partition(stop)[0]
            return parser.read(split_thinking(written)[1], [TRIAL_TOOL])[1] == [call]

        readers = [parser for parser in parsers if reads(parser, TRIAL_CALL)]
        if not readers:
            log.info("This template's own tool format is not a known one, so tools are prompted.")
            return None
        return max(readers, key=lambda parser: sum(reads(parser, call) for call in HARDER_CALLS))

    def _declared_thinking_parser(self) -> ThinkingParser | None:
        prompt = self._render([USER], prompt=True)
        whole = self._render([USER, ASSISTANT | {self.traits.thinking_key or "thinking": MARK}])
        written = opened_thought(prompt) + whole[len(shared_start(prompt, whole)) :]
        declared = partial(tool_parsers.split_declared_thinking, self._hf_tokenizer)
        if split_thinking(written)[0] != MARK and declared(written)[0] == MARK:
            return declared
        return None


def shared_start(prompt: str, whole: str) -> str:
    """What a prompt has in common with the conversation once it has a reply. Never half a tag."""
    shared = commonprefix([prompt, whole])
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):
        return shared[: shared.rindex("<")]
    return shared


def _exchange(call: ToolCall) -> tuple[Message, Message]:
    """The assistant's message that makes a call, and the tool's that answers it."""
    message = Reply("", calls=[call]).message(0)
    result = {"role": "tool", "name": call.name, "content": "Done"}
    return message, result | {"tool_call_id": message["tool_calls"][0]["id"]}
