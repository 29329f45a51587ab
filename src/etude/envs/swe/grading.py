"""Grading a repair in a fresh sandbox, which gets the agent's source and nothing else of its."""

import json
import re
import secrets
import sys
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from etude.core.env import Step
from etude.envs.swe.instance import Instance
from etude.envs.swe.runner import UNITTEST_NAME
from etude.sandbox.box import Sandbox

TEST_FOLDERS = ("tests", "test", "testing")
"""A file in one of these counts only if the gold patch changes it too."""
GUARDED = (
    *(
        "test_*.py",
        "*_test.py",
        "tests.py",
        "conftest.py",
        "*pytest.ini",
        "*pytest.toml",
        "tox.ini",
    ),
    *("setup.cfg", "pyproject.toml", "sitecustomize*", "usercustomize*", "*.pth", "*.pyc"),
    *("*.dist-info", "*.egg-info", "__pycache__", ".git", ".gitattributes"),
)
RUNNERS = {"pytest", "_pytest", "pluggy", "iniconfig", "py"}
"""With the standard library's, the names that a new module must not take."""
CANARY = """\
import unittest

class Test(unittest.TestCase):
    def test_{name}(self):
        self.assertEqual(1, 2)
"""
"""A test that must fail. Source that makes every test pass makes this one pass too."""


def paths_in(patch: str) -> set[str]:
    return set(re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\n]+)", patch, re.M))


def counts(path: str, instance: Instance) -> bool:
    parts = PurePosixPath(path).parts
    if path in paths_in(instance.test_patch):
        return False
    if path in paths_in(instance.patch):
        return True
    top = parts[parts[0] == "src" and len(parts) > 1].partition(".")[0]
    shadows = top in RUNNERS or top in sys.stdlib_module_names
    guarded = any(fnmatch(part, pattern) for part in parts for pattern in GUARDED)
    return not (shadows or guarded or set(parts[:-1]) & set(TEST_FOLDERS))


async def grade(
    box: Sandbox, instance: Instance, changes: Mapping[str, bytes | None], seconds: float
) -> Step:
    if not (applied := await box.run("git apply", instance.test_patch)).ok:
        raise ValueError(f"the task's test_patch does not apply: {applied.text(300)}")
    wanted = instance.must_fix + instance.must_keep
    needs_pytest = not all(map(UNITTEST_NAME.fullmatch, wanted))
    if (
        needs_pytest
        and not (await box.run(["python3", "-I", "-c", "import pytest"], seconds=seconds)).ok
    ):
        raise ValueError("its tests need pytest, which the sandbox's system lacks (env.systems)")
    kept = {path: data for path, data in changes.items() if counts(path, instance)}
    info = {
        "changed": sorted(kept),
        "ignored": sorted(p for p in changes.keys() - kept if p[:5] != ".git/"),
    }
    canary = secrets.token_hex(4)
    try:
        for path, data in kept.items():
            await (box.run(["rm", "-f", "--", path]) if data is None else box.write(path, data))
        await box.write(f"test_{canary}.py", CANARY.format(name=canary))
    except OSError as error:
        return Step(done=True, info=info | {"error": [str(error)]})
    files = sorted(path for path in paths_in(instance.test_patch) if path.endswith(".py"))
    job = json.dumps({"tests": wanted, "files": files, "canary": canary})
    runner = Path(__file__).with_name("runner.py").read_text(encoding="utf-8")
    result = await box.run(["python3", "-I", "-B", "-c", runner], job, seconds)
    try:
        outcomes = dict(json.loads(result.stdout))
    except (ValueError, TypeError):
        outcomes = {}
    honest = result.ok and outcomes.get(f"test_{canary}") is False
    failing = [test for test in wanted if not (honest and outcomes.get(test) is True)]
    fixed = len(set(instance.must_fix) - set(failing)) / len(set(instance.must_fix))
    return Step(
        reward=float(not failing),
        done=True,
        metrics={"fixed": fixed, "runs": result.ok},
        info=info | {"failing": failing[:20], "limit": result.limit},
    )
