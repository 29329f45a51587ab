"""Small repositories with one planted bug each, as rows in SWE-bench's shape."""

import difflib
import random
from collections.abc import Iterator
from typing import Any

from etude.envs.swe.functions import FUNCTIONS, Function

PACKAGES = ["toolkit", "helpers", "handy", "basics", "sundry"]
MODULES = ["core", "calc", "misc", "extras"]
COUNTS = {"train": 256, "eval": 32}


def generate(split: str) -> Iterator[dict[str, Any]]:
    rng = random.Random(split)
    for i in range(COUNTS[split]):
        package, (buggy, *others) = rng.choice(PACKAGES), rng.sample(FUNCTIONS[split], 4)
        first, second = rng.sample(MODULES, 2)
        neighbours, bug = rng.sample([buggy, others[0]], 2), rng.choice(buggy.bugs)
        path, right = f"{package}/{first}.py", "\n\n".join(f.source() for f in neighbours)
        files = {
            "README.md": f"# {package}\n\nRun the tests with `python -m unittest`.\n",
            f"{package}/__init__.py": f"from .{first} import *\nfrom .{second} import *\n",
            path: right.replace(buggy.source(), buggy.source(bug)),
            f"{package}/{second}.py": "\n\n".join(f.source() for f in others[1:]),
            "tests/__init__.py": "",
            "tests/test_package.py": _tests(package, others),
        }
        arguments, result = buggy.examples[0]
        yield {
            "instance_id": f"{split}-{i}",
            "problem_statement": f"{package}.{buggy.name}({arguments}) should give {result!r}.",
            "files": files,
            "patch": _diff(path, files[path], right),
            "test_patch": _diff(
                "tests/test_package.py", _tests(package, others), _tests(package, [*others, buggy])
            ),
            "FAIL_TO_PASS": [f"test_{buggy.name} (tests.test_package.Test)"],
            "PASS_TO_PASS": [f"test_{f.name} (tests.test_package.Test)" for f in others],
        }


def _tests(package: str, functions: list[Function]) -> str:
    lines = ["import json", "import unittest", "", f"import {package}", "", ""]
    lines += ["class Test(unittest.TestCase):", "    def check(self, found, expected):"]
    lines += ["        self.assertEqual(json.loads(json.dumps(found)), expected)"]
    for f in functions:
        lines.append(f"    def test_{f.name}(self):")
        lines += [f"        self.check({package}.{f.name}({a}), {r!r})" for a, r in f.examples]
    return "\n".join(lines) + "\n"


def _diff(path: str, old: str, new: str) -> str:
    sides = old.splitlines(keepends=True), new.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*sides, f"a/{path}", f"b/{path}"))
