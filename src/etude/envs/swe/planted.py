"""Small repositories with one planted bug each, as rows in SWE-bench's shape.

`python -m etude.envs.swe.planted FOLDER` also writes them out as git repositories.
"""

import difflib
import itertools
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Function:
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
        Function("mean", "values", "The average of a list.", "return sum(values) / len(values)", [("/ len", "// len"), ("len(values)", "(len(values) + 1)")], [("[1, 2]", 1.5), ("[2, 3, 3, 3]", 2.75), ("[4]", 4)]),
        Function("clamp", "value, low, high", "The nearest number in a range.", "return max(low, min(value, high))", [("min(value", "max(value"), ("max(low", "min(low")], [("12, 0, 10", 10), ("-3, 0, 10", 0), ("4, 1, 9", 4)]),
        Function("total_up_to", "n", "The sum of 1 to n.", "return sum(range(1, n + 1))", [("n + 1", "n"), ("range(1", "range(2")], [("4", 10), ("1", 1), ("10", 55)]),
        Function("initials", "name", "Each word's first letter, in capitals.", 'return "".join(word[0].upper() for word in name.split())', [("[0]", "[-1]"), ("upper", "lower")], [("'red fox'", "RF"), ("'one two three'", "OTT")]),
        Function("evens", "values", "Only the even numbers.", "return [v for v in values if v % 2 == 0]", [("== 0", "== 1"), ("% 2", "% 3")], [("[1, 2, 3, 4]", [2, 4]), ("[8, 9, 10]", [8, 10])]),
        Function("largest", "values, count", "The highest few, highest first.", "return sorted(values, reverse=True)[:count]", [("True", "False"), ("[:count]", "[count:]")], [("[3, 9, 5], 2", [9, 5]), ("[1, 2], 1", [2])]),
        Function("count_words", "text", "How often each word comes.", "counts = {}\nfor word in text.split():\n    counts[word] = counts.get(word, 0) + 1\nreturn counts", [("word, 0", "word, 1"), ("+ 1", "- 1")], [("'a b a'", {"a": 2, "b": 1}), ("'x'", {"x": 1})]),
        Function("discounted", "price, percent", "The price after a discount.", "return price - price * percent / 100", [("price - ", "price + "), ("100", "10")], [("200, 10", 180), ("50, 50", 25)]),
    ],
    "eval": [
        Function("chunks", "items, size", "The list cut into pieces.", "return [items[i : i + size] for i in range(0, len(items), size)]", [("range(0", "range(1"), ("i + size", "i + 1")], [("[1, 2, 3], 2", [[1, 2], [3]]), ("[1, 2, 3, 4], 3", [[1, 2, 3], [4]])]),
        Function("is_palindrome", "text", "Whether it reads the same backwards, in any case.", "text = text.lower()\nreturn text == text[::-1]", [("lower", "strip"), ("==", "!=")], [("'Noon'", True), ("'moon'", False), ("'Level'", True)]),
        Function("spread", "values", "The highest less the lowest.", "return max(values) - min(values)", [(" - ", " + "), ("max(", "sum(")], [("[4, 9, 6]", 5), ("[2, 2]", 0)]),
        Function("to_seconds", "minutes, seconds", "A duration in seconds.", "return minutes * 60 + seconds", [("60", "100"), ("+ sec", "- sec")], [("2, 5", 125), ("1, 1", 61)]),
    ],
}  # fmt: skip
"""No function is in both splits."""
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
            "problem_statement": f"{package}.{buggy.name}({arguments}) should give {result!r}, and does not.",
            "files": files,
            "patch": _diff(path, files[path], right),
            "test_patch": _diff(
                "tests/test_package.py", _tests(package, others), _tests(package, [*others, buggy])
            ),
            "FAIL_TO_PASS": [f"test_{buggy.name} (tests.test_package.Test)"],
            "PASS_TO_PASS": [f"test_{f.name} (tests.test_package.Test)" for f in others],
        }


def write(folder: Path, split: str, count: int) -> Path:
    """Repositories under `folder/repos`, and the file of rows that name them."""
    rows = []
    for row in itertools.islice(generate(split), count):
        repo = folder / "repos" / row["instance_id"]
        repo.mkdir(parents=True)
        for name, text in row.pop("files").items():
            (repo / name).parent.mkdir(exist_ok=True)
            (repo / name).write_text(text, encoding="utf-8")
        git = ["git", "-C", str(repo), "-c", "user.name=Etude", "-c", "user.email=etude@localhost"]
        for arguments in (
            ["init", "-q"],
            ["add", "-A"],
            ["commit", "-qm", "Import", "--no-gpg-sign"],
        ):
            subprocess.run([*git, *arguments], check=True)
        commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
        rows.append(row | {"repo": repo.name, "base_commit": commit})
    (file := folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _tests(package: str, functions: list[Function]) -> str:
    lines = ["import unittest", "", f"import {package}", "", "", "class Test(unittest.TestCase):"]
    for f in functions:
        lines.append(f"    def test_{f.name}(self):")
        lines += [
            f"        self.assertEqual({package}.{f.name}({a}), {r!r})" for a, r in f.examples
        ]
    return "\n".join(lines) + "\n"


def _diff(path: str, old: str, new: str) -> str:
    sides = old.splitlines(keepends=True), new.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*sides, f"a/{path}", f"b/{path}"))


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1], "repos").exists():
        sys.exit("Name one new folder.")
    for name, size in COUNTS.items():
        print(write(Path(sys.argv[1]), name, size))
