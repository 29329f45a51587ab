"""A programming task's tests, in the shapes that data sets give them."""

import ast
import base64
import binascii
import io
import json
import pickle
import re
import warnings
import zlib
from contextlib import suppress
from typing import Any, NoReturn

from etude.core.task import Task
from etude.data import limits
from etude.data.names import find
from etude.graders.code import Case, Tests


def tests_of(task: Task) -> Tests:
    row = task.row
    if (listed := find(row, ["test_list"])) is not None:  # MBPP
        asserts = _lines(listed)
        setup = "\n".join(
            [*_lines(find(row, ["test_imports"])), find(row, ["test_setup_code"]) or ""]
        )
        entries = _entries(task, "\n".join(asserts))
        return Tests(asserts, setup, entries=entries, shown=min(len(asserts) - 1, 1))
    if isinstance(test := find(row, ["test"]), str):  # HumanEval
        entries = _entries(task, test)
        given = task.prompt if isinstance(task.prompt, str) and _defined(task.prompt) else ""
        calls = [f"{name}()" for name in _defined(test) if name.startswith("test")]
        if "check" in _defined(test) and not re.search(r"^check\(", test, re.M):
            if not entries:
                raise ValueError("its `test` defines check, so it needs an `entry_point`")
            calls.append(f"check({entries[0]})")
        return Tests(["\n".join([test, *calls])], given=given, entries=entries)
    public = _pairs(find(row, ["public_test_cases", "public_tests"]))
    hidden = ["private_test_cases", "private_tests", "input_output", "test_cases", "tests"]
    pairs = public + _pairs(cases := _parsed(find(row, hidden)))
    if not pairs:
        raise ValueError(
            "it has no tests: `test_list`, `test`, or `tests` as a list of `input` and `output`"
        )
    if name := (_parsed(find(row, ["metadata"])) or {}).get("func_name"):  # LiveCodeBench
        examples = [
            ([json.loads(line) for line in i.splitlines()], json.loads(o)) for i, o in pairs
        ]
        asserts = [
            f"assert Solution().{name}(*{given!r}) == {wanted!r}" for given, wanted in examples
        ]
        return Tests(asserts, given=LEETCODE_IMPORTS, entries=["Solution"], shown=len(public))
    if isinstance(cases, dict) and cases.get("fn_name"):
        raise ValueError("its `input_output` has `fn_name`; only stdin and stdout cases are read")
    return Tests(cases=[Case(_text(i), _text(o)) for i, o in pairs], shown=len(public))


LEETCODE_IMPORTS = "import bisect, collections, functools, heapq, itertools, math\n" + "".join(
    f"from {module} import *\n"
    for module in ("typing", "bisect", "collections", "functools", "heapq", "itertools")
)
"""What such problems take for granted."""


def _entries(task: Task, tests: str) -> list[str]:
    if named := find(task.row, ["entry_point"]):
        return [str(named)]
    gold = _defined(task.answer) if isinstance(task.answer, str) else []
    return [name for name in gold if re.search(rf"\b{name}\s*\(", tests)]


def _defined(source: str) -> list[str]:
    """The functions and classes at its top level. Text that is not Python has none."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        return [node.name for node in ast.parse(source).body if isinstance(node, kinds)]
    return []


def _lines(value: Any) -> list[str]:
    """A list, a list written in a table's cell, or one statement a line."""
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = (
                json.loads(value) if value.lstrip().startswith('["') else ast.literal_eval(value)
            )
    return [
        line for line in (value.splitlines() if isinstance(value, str) else value or ()) if line
    ]


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    value = _parsed(value) or []
    if isinstance(value, dict):
        sides = find(value, ["inputs", "input"]), find(value, ["outputs", "output"])
        return list(zip(*(side or () for side in sides), strict=True))
    try:
        return [
            (
                find(case, ["input", "stdin"]) or "",
                _required(case, "output", "stdout", "expected_output"),
            )
            for case in value
        ]
    except (TypeError, KeyError):
        raise ValueError("each of its tests needs an `input` and an `output`") from None


def _required(case: dict[str, Any], *names: str) -> Any:
    return case[next((name for name in names if name in case), names[0])]


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("its tests are a pickle of more than plain data")


def _parsed(value: Any) -> Any:
    """JSON in a cell. LiveCodeBench also pickles, compresses and base64-encodes it."""
    if not isinstance(value, str):
        return value
    if not value.lstrip().startswith(("[", "{")):
        try:
            packed = zlib.decompressobj().decompress(base64.b64decode(value), limits.MAX_FILE_BYTES)
            value = _PlainUnpickler(io.BytesIO(packed)).load()
        except (zlib.error, pickle.UnpicklingError, EOFError, binascii.Error):
            raise ValueError("its tests are neither a list nor JSON") from None
    return json.loads(value)
