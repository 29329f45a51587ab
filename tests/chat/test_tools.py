from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.chat import tool_parsers
from etude.chat.thinking import split_thinking
from etude.chat.tools import BadCall, Toolbox
from etude.core.policy import ToolCall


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
    _, (call,) = tool_parsers.HERMES.read(f"<tool_call>{written}</tool_call>", BOX.schemas)
    with pytest.raises(BadCall, match=told):
        BOX.bind(call)


def test_bare_values_are_typed_by_the_schema():
    glm = next(format_ for format_ in tool_parsers.KNOWN_PARSERS if format_.name == "glm")
    written = (
        "<tool_call>order\n<arg_key>code</arg_key><arg_value>007</arg_value>"
        "<arg_key>sizes</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    )
    assert glm.read(written, BOX.schemas)[1] == [
        ToolCall("order", {"code": "007", "sizes": [1, 2]})
    ]


def test_thinking_in_each_familys_tags_or_that_never_ends():
    assert split_thinking("<think>hm</think>\nyes") == ("hm", "yes")
    assert split_thinking("[THINK]hm[/THINK]yes") == ("hm", "yes")
    assert split_thinking("<|channel>thought\nhm<channel|>yes") == ("hm", "yes")
    assert split_thinking("<think>the answer is 7") == ("the answer is 7", "")


PIECES = """<tool_call> </tool_call> { } "name" "parameters" : [ ] order <arg_key> <function= >
    <|message|> <|channel|> [TOOL_CALLS] [ARGS] <think> null <parameter=a> </parameter> order( ' )
    <|tool_call>call:order{ <|"|> <function_calls> a= \\ <|content_invoke_tool_json|>"""


@given(st.lists(st.sampled_from([*PIECES.split(), " to=", "\n"])).map("".join))
def test_no_reply_makes_a_reader_raise(reply):
    for format_ in tool_parsers.KNOWN_PARSERS:
        text, calls = format_.read(split_thinking(reply)[1], BOX.schemas)
        assert isinstance(text, str) and all(isinstance(c.arguments, dict) for c in calls)


def test_tools_that_cannot_be_offered_are_refused():
    with pytest.raises(etude.InputError, match="with a name"):
        Toolbox([lambda x: x])
    with pytest.raises(etude.InputError, match="Two tools"):
        Toolbox([Shop().order, Shop().order])


def read(name, reply, **properties):
    tools = [{"function": {"name": "f", "parameters": {"properties": properties, "$defs": DEFS}}}]
    return next(parser for parser in tool_parsers.KNOWN_PARSERS if parser.name == name).read(
        reply, tools
    )


def qwen_call(**texts):
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


DEFS = {"Code": {"type": "string"}}


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("False", {"type": "boolean"}, False),
        ("TRUE", {"anyOf": [{"type": "boolean"}, {"type": "null"}]}, True),
        ("None", {"type": ["string", "null"]}, None),
        ("None", {"type": "string"}, "None"),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("1", {"enum": [1, 2]}, 1),
        ("12", {"$ref": "#/$defs/Code"}, "12"),
        ("12", {"allOf": [{"$ref": "#/$defs/Code"}]}, "12"),
        ("3.0", {"type": "integer"}, 3),
        ("['a', True]", {"type": "array"}, ["a", True]),
        ('{"on": "false"}', {"properties": {"on": {"type": "boolean"}}}, {"on": False}),
        ('"quoted"', {"type": "string"}, '"quoted"'),
        ("\n  two lines \n", {"type": "string"}, "\n  two lines \n"),
        (
            "a</parameter>\n</function>\n</tool_call>b",
            {},
            "a</parameter>\n</function>\n</tool_call>b",
        ),
        (qwen_call(a="1", b="2"), {"type": "string"}, qwen_call(a="1", b="2")),
    ],
)
def test_a_bare_value_arrives_whole_with_its_schemas_type(text, schema, value):
    _, calls = read("qwen-xml", qwen_call(a=text) + qwen_call(b="7"), a=schema)
    assert repr(calls) == repr([ToolCall("f", {"a": value}), ToolCall("f", {"b": 7})])


def test_an_argument_that_is_left_open_or_given_twice_is_an_error():
    unclosed = qwen_call(a="1", b="2").replace("</parameter>", "", 1)
    twice = qwen_call(a="1", b="2").replace("=b", "=a")
    for reply in (unclosed, twice):
        assert read("qwen-xml", reply, a={}, b={})[1][0].error


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("mistral", 'Ok[TOOL_CALLS]f[ARGS]{"from": ["[TOOL_CALLS])}", null]}'),
        (
            "mistral",
            'Ok[TOOL_CALLS] [{"name": "f", "arguments": {"from": ["[TOOL_CALLS])}", null]}}]',
        ),
        ("lfm", "Ok<|tool_call_start|>[f(from=('[TOOL_CALLS])}', None,))]<|tool_call_end|>"),
        ("gemma", 'Ok<|tool_call>call:f{from:[<|"|>[TOOL_CALLS])}<|"|>,None]}<tool_call|>'),
    ],
)
def test_markup_inside_a_string_does_not_end_a_call(name, reply):
    assert read(name, reply) == ("Ok", [ToolCall("f", {"from": ["[TOOL_CALLS])}", None]})])


def test_a_tool_with_a_schema_gets_its_types_or_the_model_is_told():
    properties = {"force": {"type": "boolean"}, "codes": {"items": {"type": "string"}}}
    box = Toolbox([etude.Tool("wipe", "", {"properties": properties}, repr)])
    call = ToolCall("wipe", {"force": "false", "codes": [7], "other": "1"})
    assert box.bind(call)() == "{'force': False, 'codes': ['7'], 'other': '1'}"
    with pytest.raises(BadCall, match="force: it must be of type boolean"):
        box.bind(ToolCall("wipe", {"force": "perhaps"}))
    with pytest.raises(BadCall, match="code: it must be of type string"):
        BOX.bind(ToolCall("order", {"code": 3.10, "sizes": []}))
