"""What a chat template can and cannot write, as trial conversations show."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Protocol

from etude.chat.thinking import THINKING_TAGS, opened_thought, split_thinking
from etude.chat.tool_parsers import ToolParser
from etude.core.policy import Reply, ToolCall, ToolSchema, tool_schema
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
    def __call__(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = False
    ) -> str:
        """The template's text, which is empty if the template refuses the conversation."""


@dataclass(frozen=True)
class Traits:
    first_roles: list[str]
    """Of `system` and `developer`, those that may open a conversation."""
    later_roles: list[str]
    """Those that may also come later."""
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
    """It is not a reasoning model's, so a server leaves any thinking in a reply's content."""


def probe(render: Render, source: str) -> Traits:
    def shows(*messages: Message, tools: Sequence[ToolSchema] = ()) -> bool:
        text = render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        values = [value for message in messages for value in message.values()]
        return all(mark in text for mark in (MARK, OTHER_MARK) if mark in values)

    def may_follow(role: str) -> bool:
        first, later = {"role": "system", "content": OTHER_MARK}, {"role": role, "content": MARK}
        return (
            shows(first, later, USER)
            and shows(first, USER, later)
            and shows(first, USER, ASSISTANT, later, USER)
        )

    # Many templates write any role that they are given, though their model has never seen it.
    knows_developer = "'developer'" in source or '"developer"' in source
    roles = ["system", "developer"] if knows_developer else ["system"]
    call, result = _exchange(TRIAL_CALL)
    tools, spoken = [TRIAL_TOOL], call | {"content": MARK}
    thinking_key = None
    for key in ("thinking", "reasoning_content"):
        alone = shows(USER, ASSISTANT | {key: MARK})
        if alone or shows(USER, call | {key: MARK}, result, tools=tools):
            thinking_key = key
    at_once = render([USER, spoken, result], tools)
    later = render([USER, spoken, result, ASSISTANT, USER], tools)
    nested = render([USER], [NESTED_TOOL])
    return Traits(
        first_roles=[role for role in roles if shows({"role": role, "content": MARK}, USER)],
        later_roles=[role for role in roles if may_follow(role)],
        alternates=not render([USER, USER]),
        takes_empty_reply=bool(render([USER, ASSISTANT | {"content": ""}, USER])),
        takes_lone_result=shows(USER, ASSISTANT, result | {"content": MARK}, tools=tools),
        describes_parameters="A word." in render([USER], tools),
        shows_whole_schemas=all(word in nested for word in ("$ref", "innermost", "7301")),
        call_text_is_thought=bool(later) and MARK not in later and MARK in at_once,
        thinking_key=thinking_key,
        thinking_tags=next((tags for tags in THINKING_TAGS if tags[1] in source), THINKING_TAGS[0]),
        inlines_thinking=not thinking_key and not opened_thought(render([USER], prompt=True)),
    )


def ends_of_turn(render: Render, specials_in: Callable[[str], list[str]]) -> list[str]:
    """The tokens that end a last reply and an earlier one. In GLM it is the next speaker's."""
    reply = {"role": "assistant", "content": MARK, "reasoning_content": OTHER_MARK}
    reply["thinking"] = OTHER_MARK
    # Some families write a reply as several parts, and end each with another token.
    within = specials_in(render([USER, reply]).partition(MARK)[0].partition(OTHER_MARK)[2])
    found = []
    for messages in ([USER, reply], [USER, reply, USER]):
        closing = render(messages).partition(MARK)[2].partition(USER["content"])[0]
        found += [token for token in specials_in(closing) if token not in within][:1]
    return found


def native_format(
    render: Render, formats: Sequence[ToolParser], stops: Sequence[str]
) -> ToolParser | None:
    """The first of the formats that best reads back calls which the template has written."""
    prompt = render([USER], [TRIAL_TOOL], prompt=True)
    call, result = _exchange(TRIAL_CALL)
    answered = render([USER, call, result | {"content": MARK}], [TRIAL_TOOL])
    if TRIAL_CALL.name not in prompt or MARK not in answered:
        return None

    def reads(format_: ToolParser, call: ToolCall) -> bool:
        whole = render([USER, _exchange(call)[0]], [TRIAL_TOOL])
        written = whole[len(shared_start(prompt, whole)) :]
        for stop in filter(None, (*format_.stops, *stops)):
            written = written.partition(stop)[0]
        return format_.read(split_thinking(written)[1], [TRIAL_TOOL])[1] == [call]

    readers = [format_ for format_ in formats if reads(format_, TRIAL_CALL)]
    if not readers:
        log.info("This template's own tool format is not a known one, so tools are prompted.")
        return None
    return max(readers, key=lambda format_: sum(reads(format_, call) for call in HARDER_CALLS))


def shared_start(prompt: str, whole: str) -> str:
    """What a prompt has in common with the conversation once it has a reply. Never half a tag."""
    shared = commonprefix([prompt, whole])
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):
        return shared[: shared.rindex("<")]
    return shared


def _exchange(call: ToolCall) -> tuple[Message, Message]:
    message = Reply("", calls=[call]).message(0)
    result = {"role": "tool", "name": call.name, "content": "Done"}
    return message, result | {"tool_call_id": message["tool_calls"][0]["id"]}
