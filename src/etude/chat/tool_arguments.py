"""A tool call's arguments: reading the values that a model writes, and typing them by a schema."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from etude.core.errors import InputError
from etude.data import limits
from etude.system.user_code import parse_python

Schema = Mapping[str, Any]

PYTHON_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
GEMMA_STRING = r'<\|"\|>.*?<\|"\|>'
_PYTHON_TOKEN = re.compile(
    rf"(?P<string>{PYTHON_STRING})|(?<![\w.-])(?P<key>[\w.-]+)\s*=|\w+|[()]|,\s*(?=[)\]}}])", re.S
)
_GEMMA_TOKEN = re.compile(
    rf'(?P<string>{GEMMA_STRING})|(?<=[{{,])\s*(?P<key>[^{{}}\[\],:"<]+):|"[^"]*"|\w+', re.S
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_DECODER = json.JSONDecoder(strict=False)


def read_json(text: str) -> Any:
    """The one JSON value in a text. A fault is a ValueError, in words for the model."""
    value, end = read_json_at(text, 0)
    if text[end:].strip():
        raise ValueError("the call is not valid JSON (there is more after its end)")
    return value


def read_json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value that begins at `start`, after any blanks, and where it ends."""
    start = len(text) - len(text[start:].lstrip())
    try:
        value, end = _DECODER.raw_decode(text, start)
        limits.check_row(value, "it")
    except (ValueError, RecursionError, InputError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"the call is not valid JSON ({cause})") from None
    return value, end


def read_python(text: str) -> Any:
    """A Python or JSON literal, in which `key=value` may stand for `"key": value`."""

    def as_json(token: re.Match[str]) -> str:
        if token["string"]:
            return json.dumps(_python_string(token["string"]))
        if token["key"]:
            return json.dumps(token["key"]) + ":"
        return _AS_JSON.get(token[0].strip(), token[0])

    return read_json(_PYTHON_TOKEN.sub(as_json, text))


def read_gemma(text: str) -> Any:
    """Gemma 4's JSON, which has bare keys, and a token of its own for a quotation mark."""

    def as_json(token: re.Match[str]) -> str:
        if token["string"]:
            return json.dumps(token["string"][5:-5])
        if token["key"]:
            return json.dumps(token["key"].strip()) + ":"
        return _AS_JSON.get(token[0], token[0])

    return read_json(_GEMMA_TOKEN.sub(as_json, text))


def _python_string(quoted: str) -> str:
    if quoted.startswith('"'):
        with suppress(ValueError):
            return str(_DECODER.decode(quoted))
    try:
        one_line = quoted.replace("\n", "\\n").replace("\r", "\\r")
        return str(ast.literal_eval(parse_python(one_line, "eval")))
    except (SyntaxError, ValueError):
        raise ValueError(f"the string {quoted:.40} has an escape that is not valid") from None


def from_bare_text(text: str, schema: Any, root: Schema) -> Any:
    """A value of an XML format. With no quotes, only its schema tells "7" from a number."""
    options = list(_options(schema, root))
    if any(text in _allowed_values(option) for option in options):
        return text
    types = _types(options)
    if types == {"string"}:
        return text
    value = _literal(text)
    if isinstance(value, str) or (types and not _has_type(value, types)):
        return text
    with suppress(ValueError):
        return with_types(value, schema, root)
    return value


def with_types(value: Any, schema: Any, root: Schema, path: str = "") -> Any:
    """`value` with the types of `schema`, at every depth. Raises ValueError where it cannot be.

    A null is left for the tool to judge, since models often write one for an optional argument.
    """
    options = list(_options(schema, root))
    types = _types(options)
    if types and value is not None and not _has_type(value, types):
        value = _converted(value, types, path)
    if isinstance(value, float) and "integer" in types and "number" not in types:
        return int(value)
    if isinstance(value, list):
        items = {"anyOf": [option["items"] for option in options if "items" in option]}
        return [with_types(item, items, root, f"{path}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            key: with_types(item, property_of(schema, key, root), root, f"{path}.{key}".lstrip("."))
            for key, item in value.items()
        }
    return value


def property_of(schema: Any, key: str, root: Schema) -> Schema:
    """The schema of an object's value under `key`."""
    found = []
    for option in _options(schema, root):
        properties = option.get("properties")
        if isinstance(properties, Mapping) and key in properties:
            found.append(properties[key])
        elif isinstance(option.get("additionalProperties"), Mapping):
            found.append(option["additionalProperties"])
    return {"anyOf": found}


def inline_references(schema: Any, root: Schema, within: tuple[str, ...] = ()) -> Any:
    """`schema` with each `$ref` replaced by what it names. One that names itself is left."""
    if isinstance(schema, list):
        return [inline_references(item, root, within) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    rest = {key: inline_references(value, root, within) for key, value in schema.items()}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference in within:
        return rest
    del rest["$ref"]
    return inline_references(_referred(reference, root), root, (*within, reference)) | rest


def _literal(text: str) -> Any:
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    for read in (read_json, read_python):
        with suppress(ValueError):
            return read(text)
    return text


def _converted(value: Any, types: set[str], path: str) -> Any:
    if isinstance(value, str):
        parsed = _literal(value)
        if _has_type(parsed, types):
            return parsed
    if "string" in types and isinstance(value, int):  # a float's text is lost: 3.10 is now 3.1
        return json.dumps(value)
    for kind, python_type in (("boolean", bool), ("integer", int), ("number", float)):
        if kind in types:
            with suppress(ValidationError):  # such as "yes", "007" or ".5"
                return TypeAdapter(python_type).validate_python(value)
    raise ValueError(f"{path or 'the arguments'}: it must be of type {' or '.join(sorted(types))}")


def _has_type(value: Any, types: set[str]) -> bool:
    kind = _JSON_TYPES.get(type(value))
    if kind == "number" and value.is_integer():
        kind = "integer"
    return kind in types or (kind == "integer" and "number" in types)


def _options(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The alternatives of a schema, with references followed."""
    if not isinstance(schema, Mapping) or depth > limits.MAX_DEPTH:
        return
    inner = [
        option
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for option in schema[key]
    ]
    if isinstance(schema.get("$ref"), str):
        inner.append(_referred(schema["$ref"], root))
    if not inner or schema.keys() & {"type", "enum", "const", "properties"}:
        yield schema
    for option in inner:
        yield from _options(option, root, depth + 1)


def _referred(reference: str, root: Schema) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key, {}) if isinstance(found, Mapping) else {}
    return found


def _allowed_values(option: Schema) -> list[Any]:
    if "const" in option:
        return [option["const"]]
    return option["enum"] if isinstance(option.get("enum"), list) else []


def _types(options: list[Schema]) -> set[str]:
    """The JSON types that a value may have. Empty if it may have any."""
    types: set[str] = set()
    for option in options:
        declared = option.get("type")
        names = declared if isinstance(declared, list) else [declared]
        if declared is None:
            names = [_JSON_TYPES.get(type(value)) for value in _allowed_values(option)]
        if not names or any(name not in _JSON_TYPES.values() for name in names):
            return set()
        types |= {*map(str, names), *(["null"] if option.get("nullable") else [])}
    return types
