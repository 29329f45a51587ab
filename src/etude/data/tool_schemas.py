"""Tools and calls as data sets write them, turned into OpenAI's shape. A fault is a ValueError."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.core.policy import ToolSchema
from etude.data.cells import nested
from etude.system.user_code import parse_python

PARAMETERS = ("parameters", "input_schema", "inputSchema")
ARGUMENTS = ("arguments", "parameters", "args", "input")
JSON_TYPES = {
    **dict.fromkeys(("string", "str"), "string"),
    **dict.fromkeys(("integer", "int", "long"), "integer"),
    **dict.fromkeys(("number", "float", "double"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    **dict.fromkeys(("array", "list", "tuple", "set", "sequence"), "array"),
    **dict.fromkeys(("object", "dict", "mapping"), "object"),
    **dict.fromkeys(("null", "none"), "null"),
}
ANNOTATION = re.compile(r"\s*(\w+)\s*(?:\[(.*)\])?\s*(?:,\s*(?:optional|default).*)?", re.S | re.I)


def as_tools(value: Any) -> list[ToolSchema]:
    """A list of tools in the shape of OpenAI, Anthropic, Gemini, MCP, BFCL or xLAM."""
    value = nested(value)
    if value in ("null", "None"):  # a table's cell, for a row that has none
        return []
    tools = []
    for tool in map(nested, value if isinstance(value, list | tuple) else [value]):
        if not isinstance(tool, Mapping):
            raise ValueError("is not a list of tool schemas, each with a name")
        if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
            tools += as_tools(declared)
        else:
            tools.append({"type": "function", "function": _function(tool)})
    return tools


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    fields = nested(tool.get("function")) or {k: v for k, v in tool.items() if k != "type"}
    if not isinstance(fields, Mapping) or not isinstance(fields.get("name"), str):
        raise ValueError("is not a list of tool schemas, each with a name")
    function: dict[str, Any] = {}
    for key, value in fields.items():
        if key in PARAMETERS and value is not None:
            function["parameters"] = _parameters(nested(value) or {})
        elif value is not None:
            function[key] = value
    # Chat templates read both without asking.
    function.setdefault("description", "")
    function.setdefault("parameters", _parameters({}))
    return function


def _parameters(parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters, Mapping):
        raise ValueError(f"has parameters that are not an object: {parameters!r:.60}")
    properties = parameters.get("properties")
    is_schema = isinstance(parameters.get("type"), str) or (
        isinstance(properties, Mapping) and not isinstance(properties.get("type"), str)
    )
    if is_schema or not all(isinstance(value, Mapping) for value in parameters.values()):
        return dict(_schema(parameters))
    # xLAM lists the parameters alone. It gives many required ones a `default`, as an example.
    properties, required = {}, []
    for name, parameter in parameters.items():
        is_optional = re.search(r"optional|default", str(parameter.get("type")), re.I)
        if parameter.get("required", not is_optional):
            required.append(name)
        properties[name] = _schema(
            {k: v for k, v in parameter.items() if not (k == "required" and isinstance(v, bool))}
        )
    return {"type": "object", "properties": properties, "required": required}


def _schema(original: Any) -> Any:
    """A JSON schema, with Python's type names replaced at every level."""
    if not isinstance(original, Mapping):
        return original
    schema: dict[str, Any] = {}
    for key, value in original.items():
        if key == "type" and isinstance(value, str):
            schema = _annotated(value) | schema if "items" in schema else schema | _annotated(value)
        elif key in ("properties", "$defs") and isinstance(value, Mapping):
            schema[key] = {name: _schema(v) for name, v in value.items() if v is not None}
        elif key in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
            schema[key] = list(map(_schema, value))
        elif key in ("items", "additionalProperties"):
            schema[key] = _schema(value)
        else:
            schema[key] = value
    return schema


def _annotated(annotation: str) -> dict[str, Any]:
    """The schema of a type such as `List[int], optional`. An unknown type is left as it is."""
    match = ANNOTATION.fullmatch(annotation)
    if not match:
        return {"type": annotation}
    name, inner = match[1].lower(), _split(match[2] or "")
    if name == "optional" and inner:
        return _annotated(inner[0])
    if name == "union" and inner:
        return {"anyOf": list(map(_annotated, inner))}
    if name not in JSON_TYPES:
        return {"type": annotation}
    kinds = set(inner) - {"..."}
    if JSON_TYPES[name] == "array" and len(kinds) == 1:
        return {"type": "array", "items": _annotated(kinds.pop())}
    return {"type": JSON_TYPES[name]}


def _split(arguments: str) -> list[str]:
    """The comma-separated parts of a type's arguments, outside any brackets."""
    parts: list[str] = []
    for piece in arguments.split(","):
        if parts and parts[-1].count("[") > parts[-1].count("]"):
            parts[-1] += "," + piece
        elif piece.strip():
            parts.append(piece.strip())
    return parts


def as_call(call: Any) -> dict[str, Any]:
    """One call, with its arguments as the object that templates want, not as JSON text."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"a tool call has no name: {call!r:.60}")
    arguments: Any = next((function[key] for key in ARGUMENTS if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = from_json(arguments, "a tool call's arguments")
    id_ = call.get("call_id") or call.get("id")
    return {
        **({"id": id_} if id_ else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def python_calls(text: str) -> list[dict[str, Any]]:
    """Calls that are written as `name(key=value)`, one a line, as in OLMo's data."""
    calls = []
    try:
        for line in parse_python(text.strip()).body:
            if line.value.args:
                raise ValueError("an argument has no name")
            arguments = {word.arg: _literal(word.value) for word in line.value.keywords}
            calls.append(as_call({"name": ast.unparse(line.value.func), "arguments": arguments}))
    except (SyntaxError, AttributeError, ValueError, TypeError) as error:
        raise ValueError(f"a tool call is not NAME(KEY=VALUE, ...) ({error})") from error
    return calls


def _literal(node: ast.expr) -> Any:
    with suppress(ValueError):
        return ast.literal_eval(node)
    return json.loads(ast.unparse(node).replace("'", '"'))  # it has JSON's true, false or null


def calls_in(answer: Any, tools: Sequence[ToolSchema]) -> list[dict[str, Any]]:
    """The calls that an answer consists of, as in xLAM and BFCL. Any other answer has none."""
    answer = nested(answer)
    items = list(map(nested, answer)) if isinstance(answer, list | tuple) else [answer]
    if not tools or not all(isinstance(item, Mapping) for item in items):
        return []
    names = {tool["function"]["name"] for tool in tools}
    calls = []
    for item in items:
        name = next(iter(item), None)
        if len(item) == 1 and name in names:
            calls.append(as_call({"name": name, "arguments": _first_allowed(item[name])}))
        elif isinstance(item.get("function"), Mapping) or (
            "name" in item and (item.keys() & ARGUMENTS or str(item["name"]) in names)
        ):
            calls.append(as_call(item))
        else:
            return []
    return calls


def _first_allowed(arguments: Any) -> Any:
    """Arguments from BFCL's lists of allowed values, in which a blank one means optional."""
    if isinstance(arguments, list):
        return list(map(_first_allowed, arguments))
    if not isinstance(arguments, Mapping):
        return arguments
    if not all(isinstance(allowed, list) for allowed in arguments.values()):
        return arguments
    return {k: _first_allowed(v[0]) for k, v in arguments.items() if v and v[0] != ""}


def from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be valid JSON ({error})") from error
