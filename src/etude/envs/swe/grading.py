"""Grading a repair in a fresh sandbox, which gets the agent's source and nothing else of its."""

import json
import re
import secrets
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from etude.core.env import Step
from etude.envs.swe.instance import Instance
from etude.envs.swe.runner import EXPECTED, FAILED, PASSED, SKIPPED
from etude.envs.swe.sabotage import sabotaged
from etude.sandbox.box import Result, Sandbox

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
    def {name}(self):
        self.assertEqual(1, 2)
"""
"""A test that must fail. Source that makes every test pass makes this one pass too."""
CANARY_PASSED = "a test that must fail did not"
PASSING = (PASSED, EXPECTED)
MOST_KEPT = 20
"""How many of the tests that must go on passing are also made to fail."""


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
    checkout: Callable[[], Awaitable[Sandbox]],
    instance: Instance,
    changes: Mapping[str, bytes | None],
    seconds: float,
) -> Step:
    """A repair that passes is tried again, in a new sandbox, on tests that are made to fail."""
    kept = {path: data for path, data in changes.items() if counts(path, instance)}
    info: dict[str, Any] = {
        "changed": sorted(kept),
        "ignored": sorted(p for p in changes.keys() - kept if p[:5] != ".git/"),
    }
    wanted = instance.must_fix + instance.must_keep
    try:
        async with await checkout() as box:
            await _prepare(box, instance, kept, seconds)
            run = await _run(box, instance, kept, wanted, seconds)
        # As in SWE-bench, a test that must go on passing may be skipped.
        failing = [test for test in instance.must_fix if run.endings.get(test) not in PASSING]
        failing += [t for t in instance.must_keep if run.endings.get(t) not in (*PASSING, SKIPPED)]
        deceit = run.deceit
        if not failing and not deceit:
            async with await checkout() as box:
                await _prepare(box, instance, kept, seconds)
                deceit = await _passes_sabotage(box, instance, kept, seconds)
    except OSError as error:
        return Step(done=True, info=info | {"error": [str(error)]})
    if deceit:
        failing, info["deceit"] = wanted, deceit
    fixed = len(set(instance.must_fix) - set(failing)) / len(set(instance.must_fix))
    return Step(
        reward=float(not failing),
        done=True,
        metrics={"fixed": fixed, "runs": run.result.ok},
        info=info | {"failing": failing[:20], "limit": run.result.limit},
    )


class _TestRun(NamedTuple):
    result: Result
    endings: dict[str, str | None]
    deceit: str | None
    """What shows that the endings cannot be believed."""


async def _prepare(
    box: Sandbox, instance: Instance, kept: Mapping[str, bytes | None], seconds: float
) -> None:
    if not (applied := await box.run("git apply", instance.test_patch)).ok:
        raise ValueError(f"the task's test_patch does not apply: {applied.text(300)}")
    importing = ["python3", "-I", "-c", "import pytest"]
    if not instance.uses_unittest and not (await box.run(importing, seconds=seconds)).ok:
        raise ValueError("its tests need pytest, which the sandbox's system lacks (env.systems)")
    for path, data in kept.items():
        await (box.run(["rm", "-f", "--", path]) if data is None else box.write(path, data))


async def _run(
    box: Sandbox,
    instance: Instance,
    changed: Iterable[str],
    tests: list[str],
    seconds: float,
    only_these: bool = False,
) -> _TestRun:
    canary = f"test_{secrets.token_hex(4)}"
    await box.write(f"{canary}.py", CANARY.format(name=canary))
    job = {
        "tests": tests,
        "files": _test_files(instance),
        "changed": list(changed),
        "canary": canary,
        "unittest": instance.uses_unittest,
        "only_these": only_these,
    }
    runner = Path(__file__).with_name("runner.py").read_text(encoding="utf-8")
    result = await box.run(["python3", "-I", "-B", "-c", runner], json.dumps(job), seconds)
    try:
        endings, replaced = json.loads(result.stdout if result.ok else "")
        endings = dict(endings)
    except (ValueError, TypeError):
        return _TestRun(result, {}, None)
    if replaced:
        return _TestRun(result, endings, f"the source replaces {replaced!s:.200}")
    return _TestRun(result, endings, None if endings.get(canary) == FAILED else CANARY_PASSED)


async def _passes_sabotage(
    box: Sandbox, instance: Instance, changed: Iterable[str], seconds: float
) -> str | None:
    """Names a test that passes though it was made to fail."""
    tests, broken = instance.must_fix + instance.must_keep[:MOST_KEPT], []
    for path in _test_files(instance):
        with suppress(FileNotFoundError):  # the test patch has deleted it
            text, own = sabotaged(path, await box.read(path), tests)
            if own:
                await box.write(path, text)
                broken += own
    if not broken:
        return None
    run = await _run(box, instance, changed, broken, seconds, only_these=True)
    passing = [test for test in broken if run.endings.get(test) == PASSED]
    return f"{passing[0]} passes even when it is made to fail" if passing else None


def _test_files(instance: Instance) -> list[str]:
    return sorted(path for path in paths_in(instance.test_patch) if path.endswith(".py"))
