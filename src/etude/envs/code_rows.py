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
from functools import lru_cache
from typing import Any, NoReturn

from etude.core.task import Task
from etude.data import limits
from etude.data.cells import listed, nested
from etude.data.names import find
from etude.envs.code_replies import defined, statements
from etude.graders.code import Case, Tests


def tests_of(task: Task) -> Tests:
    row = task.row
    if (cell := find(row, ["test_list"])) is not None:  # MBPP
        asserts = _lines(cell)
        setup = "\n".join(
            [*_lines(find(row, ["test_imports"])), find(row, ["test_setup_code"]) or ""]
        )
        entries = _entries(task, "\n".join(asserts))
        return Tests(asserts, setup, entries=entries, shown=min(len(asserts) - 1, 1))
    if isinstance(test := find(row, ["test"]), str):  # HumanEval
        entries = _entries(task, test)
        given = task.prompt if isinstance(task.prompt, str) and defined(task.prompt) else ""
        test, calls = (
            re.sub(r"^unittest\.main\(.*", "", test, flags=re.M),
            ["_run_tests(globals())"],
        )
        if "check" in defined(test) and not re.search(r"^check\(", test, re.M):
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


LEETCODE_IMPORTS = "from math import inf, gcd, lcm, comb, sqrt, isqrt, ceil, floor, log, log2\n"
for _module in ("typing", "string", "bisect", "collections", "functools", "heapq", "itertools"):
    LEETCODE_IMPORTS += f"import {_module}\nfrom {_module} import *\n"
LEETCODE_IMPORTS += "import math, operator, random, re, sys\nsys.setrecursionlimit(50_000)\n"
"""What such problems take for granted."""


def _entries(task: Task, tests: str) -> list[str]:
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
