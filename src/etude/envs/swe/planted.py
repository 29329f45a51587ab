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
from pathlib import Path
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


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1], "repos").exists():
        sys.exit("Name one new folder.")
    for name, size in COUNTS.items():
        print(write(Path(sys.argv[1]), name, size))
