"""A programming task's tests, in the shapes that data sets give them."""

import ast
import base64
import binascii
import io
import json
import pickle
import re
import threading
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

from etude.core.task import Task
from etude.data import limits
from etude.data.cells import find, listed, nested
from etude.envs.code_helpers import with_helpers
from etude.envs.code_replies import defined, statements
from etude.graders.code import CodeTest, Tests

MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json"),
)
PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in (*MODULES, "builtins", "typing")),
        f"import {', '.join(MODULES)}",
        "sys.setrecursionlimit(50_000)",
    ]
)
"""What LiveCodeBench's problems take for granted. A later module's names hide an earlier one's."""
NO_CLASS = "class Solution:\n    def __getattr__(self, name): return globals()[name]"
"""Stands in for a reply that writes the method as a plain function."""
AS_LIST = "def _as_list(value): return list(value) if isinstance(value, tuple) else value"
HIDDEN = ("private_test_cases", "private_tests", "generated_tests", "input_output")


def tests_of(task: Task) -> Tests:
    if find(task.row, ["test_list"]) is not None or isinstance(find(task.row, ["test"]), str):
        return with_helpers(_assert_tests(task), task)
    return _input_output_tests(task)


def _assert_tests(task: Task) -> Tests:
    """Tests that are written as code. MBPP has `test_list`, HumanEval `test`, and MBPP+ both."""
    row = task.row
    asserts, test = _lines(find(row, ["test_list"])), find(row, ["test"])
    test = test if isinstance(test, str) else ""
    setup = "\n".join([*_lines(find(row, ["test_imports"])), find(row, ["test_setup_code"]) or ""])
    entries = _entries(task, "\n".join(asserts) or test)
    is_stub = not asserts and isinstance(task.prompt, str) and defined(task.prompt)
    if test:
        asserts.append(_script(test, entries))
    shown = 1 if len(asserts) > 1 else 0
    return Tests(asserts, setup, str(task.prompt) if is_stub else "", entries, shown=shown)


def _script(test: str, entries: list[str]) -> str:
    """The source, followed by calls of the tests that it only defines."""
    lines = [re.sub(r"^unittest\.main\(.*", "", test, flags=re.M), "_run_tests(globals())"]
    if "check" in defined(test) and not re.search(r"^check\(", test, re.M):
        if not entries:
            raise ValueError("its `test` defines check, so it needs an `entry_point`")
        lines.append(f"check({entries[0]})")
    return "\n".join(lines)


def _input_output_tests(task: Task) -> Tests:
    row = task.row
    public = _pairs(find(row, ["public_test_cases", "public_tests"]))
    hidden = [_parsed(cell) for name in HIDDEN if (cell := find(row, [name])) is not None]
    hidden = hidden or [_parsed(find(row, ["test_cases", "tests"]))]
    pairs = public + [pair for cases in hidden for pair in _pairs(cases)]
    if not pairs:
        raise ValueError(
            "it has no tests: `test_list`, `test`, or `tests` as a list of `input` and `output`"
        )
    if name := (_parsed(find(row, ["metadata"])) or {}).get("func_name"):  # LiveCodeBench
        examples = [
            ([json.loads(line) for line in i.splitlines()], json.loads(o)) for i, o in pairs
        ]
        calls = [
            (f"Solution().{name}(*{arguments!r})", expected) for arguments, expected in examples
        ]
        asserts = [
            f"assert {f'_as_list({call})' if isinstance(expected, list) else call} == {expected!r}"
            for call, expected in calls
        ]
        return Tests(asserts, AS_LIST, f"{PRELUDE}\n{NO_CLASS}", ["Solution"], shown=len(public))
    if any(isinstance(cases, dict) and cases.get("fn_name") for cases in hidden):
        raise ValueError("its `input_output` has `fn_name`; only stdin and stdout cases are read")
    tests = Tests(cases=[CodeTest(_text(i), _text(o)) for i, o in pairs], shown=len(public))
    if find(row, ["public_test_cases", "private_test_cases"]) is not None:  # LiveCodeBench
        return replace(tests, given=PRELUDE, loose_output=True)
    return tests


def _entries(task: Task, tests: str) -> list[str]:
    """The names that the solution must define."""
    if named := find(task.row, ["entry_point"]):
        return [str(named)]
    if isinstance(task.answer, str):
        return [name for name in defined(task.answer) if re.search(rf"\b{name}\s*\(", tests)]
    # If the tests call only one thing, it is the solution, even if Python has one of that name.
    nodes = (node for statement in statements(tests) for node in ast.walk(statement))
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    return list(called) if len(called) == 1 and min(called).isidentifier() else []


def _lines(value: Any) -> list[str]:
    """A list, or one statement a line."""
    value = nested(value)
    return [
        line for line in (value.splitlines() if isinstance(value, str) else value or ()) if line
    ]


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    """Each test case as its input and its output."""
    value = _parsed(value) or []
    if isinstance(value, dict):
        sides = find(value, ["inputs", "input"]), find(value, ["outputs", "output"])
        return list(zip(*(side or () for side in sides), strict=True))
    try:
        return [
            (
                find(case, ["input", "stdin"]) or case.get("input", case.get("stdin")),
                _required(case, "output", "stdout", "expected_output"),
            )
            for case in value
        ]
    except (TypeError, KeyError, AttributeError):
        raise ValueError("each of its tests needs an `input` and an `output`") from None


def _required(case: dict[str, Any], *names: str) -> Any:
    return case[next((name for name in names if name in case), names[0])]


def _text(value: Any) -> str:
    return "\n".join(map(str, listed(value) if not isinstance(value, str) else [value]))


_parsing = threading.Lock()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("its tests are a pickle of more than plain data")


def _parsed(value: Any) -> Any:
    """JSON in a cell. LiveCodeBench also pickles, compresses and base64-encodes it."""
    if not isinstance(value, str):
        return value
    with _parsing:  # a group's episodes share one copy
        return _parsed_text(value)


@lru_cache(16)
def _parsed_text(value: Any) -> Any:
    if not value.lstrip().startswith(("[", "{")):
        try:
            packed = zlib.decompressobj().decompress(base64.b64decode(value), limits.MAX_FILE_BYTES)
            value = _PlainUnpickler(io.BytesIO(packed)).load()
        except (zlib.error, pickle.UnpicklingError, EOFError, binascii.Error):
            raise ValueError("its tests are neither a list nor JSON") from None
    return nested(value)
