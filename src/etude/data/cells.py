"""A list or an object that a table's cell holds as text."""

import ast
import io
import json
import tokenize
from contextlib import suppress
from typing import Any

from etude.system.syntax import parse_python


def nested(value: Any) -> Any:
    """As JSON, Python or numpy writes it. Any other value is left as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError)
    with suppress(*faults):
        parts, after_item = [], False
        for token in tokenize.generate_tokens(io.StringIO(value.strip()).readline):
            if token.string.strip():  # numpy puts no commas, and Python would join the texts
                is_text = token.type == tokenize.STRING
                parts += [","] * (after_item and (is_text or token.string == "{")) + [token.string]
                after_item = is_text or token.string == "}"
        return ast.literal_eval(parse_python(" ".join(parts), "eval"))
    return value


def listed(value: Any) -> list[Any]:
    """A single value is a list of one, and an object, of its values."""
    value = nested(value)
    if isinstance(value, dict):
        return list(value.values())
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
