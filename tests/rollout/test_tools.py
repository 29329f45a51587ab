from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.core.policy import ToolCall
from etude.rollout import formats
from etude.rollout.tools import BadCall, Toolbox


class Shop:
    def order(self, code: str, sizes: list[int], schema: Literal["a", "b"] = "a") -> str:
        """Order a thing.

        Args:
            code: Its code,
                with leading zeros.
            sizes (list): The sizes.

        Returns:
            code: not a parameter.
        """
        return f"{code} {sizes} {schema}"


BOX = Toolbox([Shop().order])


def test_a_schema_comes_from_the_signature_and_the_docstring():
    properties = {
        "code": {"type": "string", "description": "Its code, with leading zeros."},
        "sizes": {"type": "array", "items": {"type": "integer"}, "description": "The sizes."},
        "schema": {"type": "string", "enum": ["a", "b"], "default": "a"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["code", "sizes"]}
    function = {"name": "order", "description": "Order a thing.", "parameters": parameters}
    assert BOX.schemas == [{"type": "function", "function": function}]


def test_arguments_arrive_with_their_types():
    assert BOX.bind(ToolCall("order", {"code": 7, "sizes": ["1", 2]}))() == "7 [1, 2] a"


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ('{"name": "order", "arguments": {"x": 1', "not valid JSON"),
        ('{"name": "order", "arguments": [1]}', "must be a JSON object"),
        ('{"name": "order", "arguments": null}', "must be a JSON object"),
        ("[1]", '"name" and "arguments"'),
        ('{"name": "cancel", "arguments": {}}', "no tool 'cancel'. The tools are: order"),
        ('{"name": "order", "arguments": {"code": "1"}}', "sizes: Field required"),
        ('{"name": "order", "arguments": {"code": "1", "sizes": [], "x": 1}}', "x: Extra"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_call_becomes_a_message_for_the_model(written, told):
    _, (call,) = formats.HERMES.read(f"<tool_call>{written}</tool_call>", BOX.schemas)
    with pytest.raises(BadCall, match=told):
        BOX.bind(call)


def test_bare_values_are_typed_by_the_schema():
    glm = next(format_ for format_ in formats.NATIVE if format_.name == "glm")
    written = (
        "<tool_call>order\n<arg_key>code</arg_key><arg_value>007</arg_value>"
        "<arg_key>sizes</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    )
    assert glm.read(written, BOX.schemas)[1] == [
        ToolCall("order", {"code": "007", "sizes": [1, 2]})
    ]


def test_thinking_that_the_prompt_opened_or_that_never_ends():
    assert formats.split_thinking("hm</think>\nyes", "<think>\n") == ("hm", "yes")
    assert formats.split_thinking("[THINK]hm[/THINK]yes") == ("hm", "yes")
    assert formats.split_thinking("<|channel>thought\nhm<channel|>yes") == ("hm", "yes")
    assert formats.split_thinking("<think>the answer is 7") == ("the answer is 7", "")


PIECES = """<tool_call> </tool_call> { } "name" "parameters" : [ ] order <arg_key> <function= >
    <|message|> <|channel|> [TOOL_CALLS] [ARGS] <think> null"""


@given(st.lists(st.sampled_from([*PIECES.split(), " to=", "\n"])).map("".join))
def test_no_reply_makes_a_reader_raise(reply):
    for format_ in formats.NATIVE:
        text, calls = format_.read(formats.split_thinking(reply)[1], BOX.schemas)
        assert isinstance(text, str) and all(isinstance(c.arguments, dict) for c in calls)


def test_tools_that_cannot_be_offered_are_refused():
    with pytest.raises(etude.InputError, match="with a name"):
        Toolbox([lambda x: x])
    with pytest.raises(etude.InputError, match="Two tools"):
        Toolbox([Shop().order, Shop().order])
