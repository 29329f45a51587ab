"""Runs inside a sandbox: runs a repository's tests, and prints how each ended, as JSON."""

from __future__ import annotations

import contextlib
import json
import os
import re
import runpy
import sys
import traceback
import unittest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNITTEST_NAME = re.compile(r"(\w+) \(([\w.]+?)(?:\.\1)?\)")
PASSED, EXPECTED, SKIPPED, FAILED = ENDINGS = ("passed", "expected", "skipped", "failed")
"""From best to worst. `expected` is an expected failure."""
DJANGO_RUNNER = "tests/runtests.py"
TEST_MODULES = ("unittest", "_pytest", "pytest", "pluggy", "builtins", "json", "math")
"""The modules that a verdict rests on."""


class Outcomes:
    """How each test ended, and whether the agent's source has patched the test framework."""

    def __init__(self, changed: list[str]) -> None:
        self.endings: dict[str, str] = {}
        self._changed = {os.path.realpath(path) for path in changed}
        self._functions = _test_functions()
        self.replaced: list[str] = []
        """The test framework's functions that the agent's source has replaced."""

    def add(self, names: list[str], ending: str, *errors: BaseException | None) -> None:
        """A skip or an expected failure that is raised through the agent's source is a failure."""
        causes = [cause for error in errors if error for cause in (error, error.__context__)]
        frames = (frame for c in causes if c for frame, _ in traceback.walk_tb(c.__traceback__))
        files = {frame.f_code.co_filename for frame in frames}
        if self._changed & set(map(os.path.realpath, files)):
            ending = FAILED
        for name in names:
            self.endings[name] = max(self.endings.get(name, PASSED), ending, key=ENDINGS.index)

    def check_for_patches(self) -> None:
        for holder, name, function in self._functions:
            now = vars(holder).get(name)
            if now is not function and name not in self.replaced:
                file = getattr(getattr(now, "__code__", None), "co_filename", "")
                is_disguised = holder is unittest.TestCase and not os.path.isfile(file)
                if is_disguised or os.path.realpath(file) in self._changed:
                    self.replaced.append(name)


def _test_functions() -> list[tuple[Any, str, Any]]:
    """Each function of those modules and of their classes, unless they are what is repaired."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in TEST_MODULES
        and not str(getattr(module, "__file__", "")).startswith(os.getcwd() + os.sep)
    ]
    classes = {v for module in modules for v in vars(module).values() if isinstance(v, type)}
    holders = [*modules, *(c for c in classes if sys.modules.get(c.__module__) in modules)]
    return [(h, name, v) for h in holders for name, v in vars(h).items() if callable(v)]


def result_class(outcomes: Outcomes) -> type[unittest.TextTestResult]:
    """A unittest result class that adds to `outcomes`, under each name that unittest prints."""

    def note(test: Any, ending: str, error: BaseException | None = None) -> None:
        test = getattr(test, "test_case", test)  # of a subtest
        where, _, name = test.id().rpartition(".")
        names = [f"{name} ({where})", f"{name} ({where}.{name})", test.shortDescription()]
        outcomes.add(list(filter(None, names)), ending, error)

    class UnittestResult(unittest.TextTestResult):
        def addSuccess(self, test: Any) -> None:
            note(test, PASSED)

        def addExpectedFailure(self, test: Any, err: Any) -> None:
            note(test, EXPECTED)

        def addSkip(self, test: Any, reason: str) -> None:
            note(test, SKIPPED, sys.exc_info()[1])

        def addFailure(self, test: Any, err: Any = None) -> None:
            note(test, FAILED)

        addError = addUnexpectedSuccess = addFailure

        def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
            if err is not None:
                note(test, FAILED)

    return UnittestResult


def with_unittest(job: dict[str, Any]) -> Outcomes:
    outcomes = Outcomes(job["changed"])
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    named = [UNITTEST_NAME.fullmatch(test) for test in job["tests"]]
    names = [f"{test.group(2)}.{test.group(1)}" for test in named if test]
    if not all(named):  # a docstring does not say where its test is
        modules = [path[:-3].replace("/", ".") for path in job["files"]]
        inside = tuple(f"{module}." for module in modules)
        names = modules + [name for name in names if not name.startswith(inside)]
    runner = unittest.TextTestRunner(resultclass=result_class(outcomes))
    for name in [*names, job["canary"]]:
        with contextlib.suppress(Exception):
            runner.run(unittest.defaultTestLoader.loadTestsFromName(name))
        outcomes.check_for_patches()
    return outcomes


def with_django(job: dict[str, Any]) -> Outcomes:
    """Django's own script, with the settings that SWE-bench gives it."""
    outcomes = Outcomes(job["changed"])
    sys.path[:0] = [os.path.abspath("tests"), os.getcwd()]
    settings: Any = __import__("test_sqlite")
    base = __import__("django.test.runner", fromlist=["DiscoverRunner"]).DiscoverRunner
    methods = {"get_resultclass": lambda _: result_class(outcomes)}
    settings.Runner, settings.TEST_RUNNER = type("Runner", (base,), methods), "test_sqlite.Runner"
    named = filter(None, map(UNITTEST_NAME.fullmatch, job["tests"]))
    labels = {test.group(2).rpartition(".")[0] for test in named}
    labels |= {path[6:-3].replace("/", ".") for path in job["files"] if path.startswith("tests/")}
    sys.argv = [DJANGO_RUNNER, "--settings=test_sqlite", "--parallel=1", *sorted(labels)]
    with contextlib.suppress(SystemExit):
        runpy.run_path(DJANGO_RUNNER, run_name="__main__")
    runner = unittest.TextTestRunner(resultclass=result_class(outcomes))
    runner.run(unittest.defaultTestLoader.loadTestsFromName(job["canary"]))
    outcomes.check_for_patches()
    return outcomes


def with_pytest(job: dict[str, Any]) -> Outcomes:
    source_folders = [os.getcwd(), os.path.abspath("src")]
    is_pytest = any(os.path.isdir(os.path.join(folder, "_pytest")) for folder in source_folders)
    if not is_pytest:
        __import__("pytest")  # before the repository can hide a module that it needs
    sys.path[:0] = source_folders
    import pytest

    outcomes = Outcomes(job["changed"])
    wanted = {*job["tests"], job["canary"]}

    class PytestPlugin:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            if job["only_these"]:
                items[:] = [item for item in items if wanted & set(pytest_names(item.nodeid))]

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_makereport(self, call: Any) -> Any:
            raised = call.excinfo  # pytest's unittest plugin puts another in its place
            yield
            self.errors = [info.value for info in (raised, call.excinfo) if info]

        def pytest_runtest_logreport(self, report: Any) -> None:
            names = pytest_names(report.nodeid)
            if report.skipped and hasattr(report, "wasxfail"):
                outcomes.add(names, EXPECTED, *([] if "xfail" in report.keywords else self.errors))
            elif report.skipped:
                outcomes.add(names, SKIPPED, *self.errors)
            elif report.failed or report.when == "call":
                outcomes.add(names, PASSED if report.passed else FAILED)

        def pytest_collection_finish(self) -> None:
            outcomes.check_for_patches()

    named = {test.partition("::")[0] for test in job["tests"] if "::" in test}
    paths = sorted(path for path in named or job["files"] if os.path.exists(path))
    options = ["--rootdir=.", "--maxfail=0", "--continue-on-collection-errors"]
    pytest.main([*options, *paths, f"{job['canary']}.py"], [PytestPlugin()])
    outcomes.check_for_patches()
    return outcomes


def pytest_names(node: str) -> list[str]:
    """A node id, and what SWE-bench makes of it: cut at a space, a path's last part, or bare."""
    cut = node.split()[0]
    return [node, cut, re.sub(r"\[/(?!/)[^*]*(/[^/*]*\])$", r"[\1", cut), node.rpartition("::")[2]]


def ending_of(test: str, endings: dict[str, str]) -> str | None:
    """An id that is cut off inside its parameters stands for all that begin with it."""
    if test not in endings and test.count("[") > test.count("]"):
        found = [ending for name, ending in endings.items() if name.startswith(test)]
        return max(found, key=ENDINGS.index, default=None)
    return endings.get(test)


def main() -> None:
    job, verdicts = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    canary = job["canary"]
    if not job["unittest"]:
        outcomes = with_pytest(job)
    elif os.path.exists(DJANGO_RUNNER) and os.path.isdir("django"):
        outcomes = with_django(job)
    else:
        outcomes = with_unittest(job)
    endings = {test: ending_of(test, outcomes.endings) for test in job["tests"]}
    endings[canary] = outcomes.endings.get(
        canary, outcomes.endings.get(f"{canary} ({canary}.Test)")
    )
    print(json.dumps([endings, outcomes.replaced]), file=verdicts, flush=True)
    os._exit(0)  # a test may have left a thread running


if __name__ == "__main__":
    main()
