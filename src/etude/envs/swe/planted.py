"""Generates small repositories with one synthetic bug each, as rows in SWE-bench's shape."""

import difflib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

PACKAGES = ["toolkit", "helpers", "handy", "basics", "sundry"]
MODULES = ["core", "calc", "misc", "extras"]
COUNTS = {"train": 256, "eval": 32}


@dataclass(frozen=True)
class BugTemplate:
    """A function for a generated repository, and the bugs that it may have."""

    name: str
    parameters: str
    purpose: str
    body: str
    bugs: list[tuple[str, str]]
    """Right text, and the wrong text that may replace it."""
    examples: list[tuple[str, Any]]
    """Arguments and results. The first is in the issue, and every bug gets it wrong."""

    def source(self, bug: tuple[str, str] = ("", "")) -> str:
        lines = [f'"""{self.purpose}"""', *self.body.replace(*bug).split("\n")]
        return f"def {self.name}({self.parameters}):\n" + "".join(f"    {line}\n" for line in lines)


FUNCTIONS = {
    "train": [
        BugTemplate(
            "mean",
            "values",
            "The average of a list.",
            "return sum(values) / len(values)",
            [("/ len", "// len"), ("len(values)", "(len(values) + 1)")],
            [("[1, 2]", 1.5), ("[2, 3, 3, 3]", 2.75), ("[4]", 4)],
        ),
        BugTemplate(
            "clamp",
            "value, low, high",
            "The nearest number in a range.",
            "return max(low, min(value, high))",
            [("min(value", "max(value"), ("max(low", "min(low")],
            [("12, 0, 10", 10), ("-3, 0, 10", 0), ("4, 1, 9", 4)],
        ),
        BugTemplate(
            "total_up_to",
            "n",
            "The sum of 1 to n.",
            "return sum(range(1, n + 1))",
            [("n + 1", "n"), ("range(1", "range(2")],
            [("4", 10), ("1", 1), ("10", 55)],
        ),
        BugTemplate(
            "initials",
            "name",
            "Each word's first letter, in capitals.",
            'return "".join(word[0].upper() for word in name.split())',
            [("[0]", "[-1]"), ("upper", "lower")],
            [("'red fox'", "RF"), ("'one two three'", "OTT")],
        ),
        BugTemplate(
            "evens",
            "values",
            "Only the even numbers.",
            "return [v for v in values if v % 2 == 0]",
            [("== 0", "== 1"), ("% 2", "% 3")],
            [("[1, 2, 3, 4]", [2, 4]), ("[8, 9, 10]", [8, 10])],
        ),
        BugTemplate(
            "largest",
            "values, count",
            "The highest few, highest first.",
            "return sorted(values, reverse=True)[:count]",
            [("True", "False"), ("[:count]", "[count:]")],
            [("[3, 9, 5], 2", [9, 5]), ("[1, 2], 1", [2])],
        ),
        BugTemplate(
            "count_words",
            "text",
            "How often each word comes.",
            "counts = {}\nfor word in text.split():\n"
            "    counts[word] = counts.get(word, 0) + 1\nreturn counts",
            [("word, 0", "word, 1"), ("+ 1", "- 1")],
            [("'a b a'", {"a": 2, "b": 1}), ("'x'", {"x": 1})],
        ),
        BugTemplate(
            "discounted",
            "price, percent",
            "The price after a discount.",
            "return price - price * percent / 100",
            [("price - ", "price + "), ("100", "10")],
            [("200, 10", 180), ("50, 50", 25)],
        ),
    ],
    "eval": [
        BugTemplate(
            "chunks",
            "items, size",
            "The list cut into pieces.",
            "return [items[i : i + size] for i in range(0, len(items), size)]",
            [("range(0", "range(1"), ("i + size", "i + 1")],
            [("[1, 2, 3], 2", [[1, 2], [3]]), ("[1, 2, 3, 4], 3", [[1, 2, 3], [4]])],
        ),
        BugTemplate(
            "is_palindrome",
            "text",
            "Whether it reads the same backwards, in any case.",
            "text = text.lower()\nreturn text == text[::-1]",
            [("lower", "strip"), ("==", "!=")],
            [("'Noon'", True), ("'moon'", False), ("'Level'", True)],
        ),
        BugTemplate(
            "spread",
            "values",
            "The highest less the lowest.",
            "return max(values) - min(values)",
            [(" - ", " + "), ("max(", "sum(")],
            [("[4, 9, 6]", 5), ("[2, 2]", 0)],
        ),
        BugTemplate(
            "to_seconds",
            "minutes, seconds",
            "A duration in seconds.",
            "return minutes * 60 + seconds",
            [("60", "100"), ("+ sec", "- sec")],
            [("2, 5", 125), ("1, 1", 61)],
        ),
    ],
}
"""No function is in both splits."""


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


def _tests(package: str, functions: list[BugTemplate]) -> str:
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
