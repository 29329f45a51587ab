"""Runs inside a sandbox: runs a repository's tests, and prints whether each passed, as JSON."""

from __future__ import annotations

import json
import os
import re
import sys
import unittest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNITTEST_NAME = re.compile(r"(\w+) \(([\w.]+?)(?:\.\1)?\)")


def with_unittest(tests: list[str], canary: str) -> dict[str, bool]:
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    outcomes = {}
    for test in [*tests, canary]:
        named = UNITTEST_NAME.fullmatch(test)
        name = f"{named.group(2)}.{named.group(1)}" if named else f"{canary}.Test.{canary}"
        result = unittest.TestResult()
        try:
            unittest.defaultTestLoader.loadTestsFromName(name).run(result)
        except Exception:
            result.testsRun = 0
        outcomes[test] = result.testsRun > 0 and result.wasSuccessful() and not result.skipped
    return outcomes


def with_pytest(tests: list[str], files: list[str], canary: str) -> dict[str, bool]:
    """A test is named by its node id, or by its function alone."""
    import pytest

    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    outcomes: dict[str, bool] = {}

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                expected = report.skipped and "xfail" in report.keywords  # marked, not just raised
                passed, node = report.passed or expected, report.nodeid
                for name in (
                    node,
                    node.split()[0],
                    node.rpartition("::")[2],
                ):  # as SWE-bench cuts it
                    outcomes[name] = outcomes.get(name, True) and passed

    named = {test.partition("::")[0] for test in tests if "::" in test}
    paths = sorted(path for path in named or files if os.path.exists(path))
    options = ["--rootdir=.", "--maxfail=0", "--continue-on-collection-errors"]
    pytest.main([*options, *paths, f"{canary}.py"], [Recorder()])
    return outcomes


def main() -> None:
    job, verdicts = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    tests, canary = job["tests"], f"test_{job['canary']}"
    if all(map(UNITTEST_NAME.fullmatch, tests)):
        outcomes = with_unittest(tests, canary)
    else:
        outcomes = with_pytest(tests, job["files"], canary)
    print(
        json.dumps({name: outcomes.get(name) for name in [*tests, canary]}),
        file=verdicts,
        flush=True,
    )
    os._exit(0)  # a test may have left a thread running


if __name__ == "__main__":
    main()
