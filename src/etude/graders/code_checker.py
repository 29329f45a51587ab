"""Runs inside a sandbox, twice: as the checker, which holds the tests, and as the solution.

The checker's stand-ins send each call to the solution's process. Only plain data comes back, so no
method of the solution's takes part in a comparison. Any other object is a handle that equals only
itself. The solution's process is a new program, so the tests were never in its memory.
"""

from __future__ import annotations

import builtins
import collections
import json
import os
import re
import signal
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
MAPPINGS = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
TYPES = {**CONTAINERS, **{kind.__name__: kind for kind in (bool, int, float, str, bytes, dict)}}
MAX_SHOWN = 300
PACKAGES = {"np": "numpy", "pd": "pandas", "sp": "sympy", "nx": "networkx"}
PACKAGES.update({name: name for name in (*PACKAGES.values(), "scipy", "torch", "pytest")})
"""Modules outside the standard library that tests use without importing, by the name they use."""
HELPER_MODULES = ("math", "collections", "copy", "itertools", "functools", "fractions", "decimal")


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """A value as JSON data. `other` gives a handle for an object that is not plain data."""
    if type(value).__module__ == "numpy":
        plain = encode(value.tolist(), other)
        return ["array", plain] if value.shape else plain
    if type(value) is range:
        return ["range", [value.start, value.stop, value.step]]
    if type(value).__module__ == "datetime" and hasattr(value, "isoformat"):
        return ["moment", [type(value).__name__, value.isoformat()]]
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, type) and value in TYPES.values():
        return ["type", value.__name__]
    if type(value).__name__ in ("Decimal", "Fraction"):
        return [type(value).__name__, str(value)]
    for name, kind in {**CONTAINERS, **MAPPINGS}.items():
        if isinstance(value, kind):
            items = value.items() if isinstance(value, dict) else value
            return [name, [encode(item, other) for item in items]]
    return ["handle", other(value)]


def decode(data: Any, other: Callable[[Any], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name in CONTAINERS:
        return CONTAINERS[name](decode(item, other) for item in content)
    if name in MAPPINGS:
        return MAPPINGS[name](dict(decode(item, other) for item in content))
    readers: dict[str, Callable[[Any], Any]] = {
        "int": lambda text: int(text, 16),
        "bytes": bytes.fromhex,
        "complex": lambda parts: complex(*parts),
        "Decimal": lambda text: __import__("decimal").Decimal(text),
        "Fraction": lambda text: __import__("fractions").Fraction(text),
        "type": TYPES.__getitem__,
        "array": lambda items: __import__("numpy").array(decode(items, other)),
        "range": lambda parts: range(*parts),
        "moment": lambda parts: getattr(__import__("datetime"), parts[0]).fromisoformat(parts[1]),
        "handle": other,
    }
    return readers[name](content)


def solve() -> None:
    """Be the solution's process: answer the checker until it goes."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    module = sys.modules["solution"] = types.ModuleType("solution")
    objects: list[Any] = [module]
    numbers = {id(module): 0}

    def hold(value: Any) -> int:
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return numbers[id(value)]

    def load(*sources: str) -> list[str]:
        for source in sources:
            exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        return list(vars(module))

    actions: dict[str, Callable[..., Any]] = {
        "load": load,
        "call": lambda function, arguments, named: function(*arguments, **named),
        **{action.__name__: action for action in (getattr, setattr, bool, len, list, str, next)},
        "item": lambda container, key: container[key],
    }
    for line in requests:
        action, *arguments = decode(json.loads(line), objects.__getitem__)
        try:
            result = actions[action](*arguments)
            reply = encode((None, result, arguments[1] if action == "call" else ()), hold)
        except BaseException as error:
            reply = encode(([kind.__name__ for kind in type(error).__mro__], str(error), ()), hold)
        print(json.dumps(reply), file=replies, flush=True)


class Solution:
    """The checker's side of the solution's process."""

    def __init__(self, program: str) -> None:
        import subprocess

        command = [sys.executable, "-s", "-c", program, "solve"]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.handles: dict[int, Handle] = {}
        self.calls = 0
        self.last = ""

    def handle(self, number: int) -> Handle:
        return self.handles.setdefault(number, Handle(self, number))

    def ask(self, *request: Any) -> Any:
        line = json.dumps(encode(request, _number_of)) + "\n"
        try:
            self.process.stdin.write(line.encode())
            self.process.stdin.flush()
            kinds, result, after = decode(json.loads(self.process.stdout.readline()), self.handle)
        except Exception:
            raise SystemExit("the solution's process ended") from None
        if kinds is not None:
            known = (getattr(builtins, str(name), None) for name in kinds)
            kind = next(
                (k for k in known if isinstance(k, type) and issubclass(k, Exception)), None
            )
            error = (kind or SystemExit)(result if kind else f"the solution raised {kinds[0]}")
            vars(error)["by_solution"] = True
            raise error
        if request[0] == "call":
            self.calls += 1
            self.last = repr(result)
            for argument, changed in zip(request[2], after):  # noqa: B905
                if type(argument) is type(changed) is list:  # it may have been changed in place
                    argument[:] = changed
                elif type(argument) is type(changed) and type(argument) in (dict, set):
                    argument.clear()
                    argument.update(changed)
        return result


class Handle:
    """A stand-in for an object in the solution's process."""

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __getattr__(self, name: str) -> Any:
        return self._solution.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, name, value)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._solution.ask("call", self, arguments, named)

    def __bool__(self) -> bool:
        return self._solution.ask("bool", self) is True

    def __len__(self) -> int:
        return int(self._solution.ask("len", self))

    def __str__(self) -> str:
        return str(self._solution.ask("str", self))

    def __next__(self) -> Any:
        return self._solution.ask("next", self)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.ask("item", self, key)

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self))

    def __repr__(self) -> str:
        return "<an object of the solution's>"


class Unsendable(BaseException):
    """A test cannot be run this way, which is the task's fault and not the solution's."""

    last: str | None = None
    """Kept here too, since unittest swallows the error."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        Unsendable.last = cause


def _number_of(value: Any) -> int:
    if not isinstance(value, Handle):
        raise Unsendable(f"a {type(value).__name__} cannot be passed to the solution")
    return int(value._number)


class _Package:
    """A module that is imported on first use, since the tests may mean a variable of their own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(__import__(self._name), name)


def _helpers(job: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"__name__": "gold"}
    exec(compile(job["helper_code"], "gold.py", "exec", dont_inherit=True), found)
    for name in job["helpers"]:
        for module in map(__import__, HELPER_MODULES):
            if hasattr(module, name):
                found.setdefault(name, getattr(module, name))
        if name not in found:
            raise NameError(f"they judge with {name}, which neither they nor the gold code define")
    return {name: found[name] for name in job["helpers"]}


def _bind(job: dict[str, Any], solution: Solution, names: dict[str, Any]) -> None:
    """Give the tests the solution's names. Python's own names and modules stay the real ones."""
    defined = solution.ask("load", job["given"], job["code"])
    standard = getattr(sys, "stdlib_module_names", {"math", "sys", "re", "collections"})
    sys.modules["solution"] = stand_in = types.ModuleType("solution")
    vars(stand_in)["__getattr__"] = lambda name: getattr(solution.handle(0), name)
    vars(stand_in)["__path__"], vars(stand_in)["__all__"] = [], []  # its names are bound below
    text = "\n".join([job["setup"], *job["asserts"]])
    for name in dict.fromkeys([*job["entries"], *re.findall(r"(?<![\w.])[^\W\d]\w*", text)]):
        if name in job["entries"]:
            names[name] = getattr(solution.handle(0), name)
        elif name in standard and f"{name}." in text:
            names.setdefault(name, __import__(name))
        elif name in PACKAGES and name not in names and re.search(rf"(?<![\w.]){name}\.", text):
            names[name] = _Package(PACKAGES[name])
        elif name in defined and name not in names and not hasattr(builtins, name):
            names[name] = getattr(solution.handle(0), name)


def _run_tests(names: dict[str, Any]) -> None:
    """Run the functions and classes that pytest or unittest would collect."""
    for name, found in list(names.items()):
        if (
            isinstance(found, type)
            and hasattr(found, "assertEqual")
            and found.__module__ == "tests"
        ):
            import unittest

            result = unittest.defaultTestLoader.loadTestsFromTestCase(found).run(
                unittest.TestResult()
            )
            if Unsendable.last:
                raise Unsendable(Unsendable.last)
            assert result.wasSuccessful()
        elif isinstance(found, type) and name.startswith("Test"):
            instance = found()
            _run_tests(
                {key: getattr(instance, key) for key in dir(found) if key.startswith("test")}
            )
        elif name.startswith("test") and isinstance(found, (types.FunctionType, types.MethodType)):
            bound_arguments = 1 if isinstance(found, types.MethodType) else 0
            if found.__code__.co_argcount > bound_arguments:
                raise Unsendable(f"{name} needs pytest's fixtures or parameters")
            running = found()
            if isinstance(running, types.CoroutineType):
                __import__("asyncio").run(running)


def check(job: dict[str, Any]) -> None:
    """Be the checker: print one JSON line for each test."""
    verdicts, sys.stdout = sys.stdout, sys.stderr
    del sys.path[0]  # the solution can write there

    def report(**verdict: str | None) -> None:
        print(json.dumps(verdict), file=verdicts, flush=True)

    def time_out(*_: object) -> None:
        report(failure="stopped at the time limit")
        solution.process.kill()
        os._exit(0)

    def attempt(action: Callable[..., object], *arguments: Any) -> str | None:
        solution.last = ""
        signal.setitimer(signal.ITIMER_REAL, job["seconds"])
        try:
            action(*arguments)
        except Unsendable as error:
            report(fault=str(error))
        except BaseException as error:
            lacking = isinstance(error, ModuleNotFoundError) and not hasattr(error, "by_solution")
            if lacking:
                report(fault=str(error))
            cause = f"{type(error).__name__}: {error}"
            wrong = isinstance(error, AssertionError) and solution.last
            return (f"it returned {solution.last}" if wrong else cause)[:MAX_SHOWN]
        return None

    solution = Solution(job["program"])
    names = {"__name__": "tests", "_run_tests": _run_tests}
    try:
        exec(compile(job["given"], "given.py", "exec", dont_inherit=True), names)
        names.update(_helpers(job))
        setup, *tests = (
            compile(source, "tests.py", "exec", dont_inherit=True)
            for source in (job["setup"], *job["asserts"])
        )
    except Exception as error:
        return report(fault=f"{type(error).__name__}: {error}")
    signal.signal(signal.SIGALRM, time_out)
    broken = attempt(_bind, job, solution, names) or attempt(exec, setup, names)
    failed = False
    for test in tests:
        failure = broken or attempt(exec, test, names)
        failed = failed or failure is not None
        report(failure=failure)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if not failed and not solution.calls:
        report(fault="they pass without calling the solution")
    solution.process.kill()
    return None


if __name__ == "__main__":
    getattr(sys, "set_int_max_str_digits", int)(0)  # an answer may have thousands of digits
    if sys.argv[1:] == ["solve"]:
        solve()
    else:
        check(json.load(sys.stdin))
