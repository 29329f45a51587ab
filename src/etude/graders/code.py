"""Finding the code in a reply, and grading it in a sandbox.

What a program should give is never in its own process.
"""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from functools import cache
from pathlib import Path
from typing import NamedTuple

from etude.sandbox.box import Sandbox

FENCE = re.compile(r"(?P<before>[^`]*?)(?P<fence>`{3,}|(?<![^\s])~{3,})[ \t]*(?P<rest>.*)")
INLINE = re.compile(r"```(?:(sql|python)\s)?(.+?)```", re.I)
SHOWN = 300
"""The most characters of an output that a failure quotes."""
TOTAL_SECONDS = 100.0
"""For all of a program's cases. It is under `rollout.timeout`, so that slowness earns 0."""


@dataclass(frozen=True)
class CodeTest:
    """A run of the program as a script."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class Tests:
    """A programming task's tests, and what they need."""

    asserts: Sequence[str] = ()
    """Python that calls the solution. Each passes if it raises nothing."""
    setup: str = ""
    """Run before them."""
    given: str = ""
    """Imports and helpers that both the solution and the tests have."""
    entries: Sequence[str] = ()
    """Names that are the solution's, even if Python or `given` has one like it."""
    helpers: Sequence[str] = ()
    """Names that the tests judge with and do not define. They are never the solution's."""
    helper_code: str = ""
    """What defines them, where the standard library does not. Only the tests have it."""
    loose_output: bool = False
    """As LiveCodeBench compares: without a line's leading space, and all numbers by value."""
    cases: Sequence[CodeTest] = field(default_factory=tuple)
    shown: int = 0
    """How many of the first are examples, whose details the model may see."""

    def __len__(self) -> int:
        return len(self.asserts) + len(self.cases)


async def failures(box: Sandbox, code: str, tests: Tests, every: bool = True) -> list[str | None]:
    """For each test, None if it passed, or else why not. Without `every`, one failure ends it."""
    found = await _asserted(box, code, tests) if tests.asserts else []
    script = code
    spent = 0.0
    if tests.given:
        script = f"{tests.given}\nexec(compile({code!r}, 'solution.py', 'exec'))"
    for case in tests.cases:
        if spent > TOTAL_SECONDS or (not every and any(found)):
            found.append("not run")
            continue
        result = await box.python(script, case.stdin)
        spent += result.seconds
        if not result.ok:
            found.append(result.text(SHOWN))
        elif not _same_output(case.stdout, result.stdout, tests.loose_output):
            found.append(f"it printed {result.stdout[:SHOWN]!r}, not {case.stdout[:SHOWN]!r}")
        else:
            found.append(None)
    return found


async def _asserted(box: Sandbox, code: str, tests: Tests) -> list[str | None]:
    each = box.seconds
    job = vars(tests) | {"cases": (), "program": _checker(), "code": code, "seconds": each}
    seconds = min(each * (len(tests.asserts) + 2), max(TOTAL_SECONDS, each))
    result = await box.python(_checker(), json.dumps(job), seconds)
    verdicts = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    if fault := next((v["fault"] for v in verdicts if "fault" in v), None):
        raise ValueError(f"the task's tests are at fault: {fault}")
    unreached = f"stopped at the {result.limit} limit" if result.limit else "the tests were ended"
    return [v["failure"] for v in verdicts] + [unreached] * (len(tests.asserts) - len(verdicts))


def _same_output(expected: str, printed: str, loose: bool) -> bool:
    strip = str.strip if loose else str.rstrip
    wanted, found = (list(map(strip, strip(text).split("\n"))) for text in (expected, printed))
    return len(wanted) == len(found) and all(
        a == b or ((loose or "." in a) and _same_numbers(a, b))
        for a, b in zip(wanted, found, strict=True)
    )


def _same_numbers(expected: str, printed: str) -> bool:
    try:
        return list(map(Decimal, expected.split())) == list(map(Decimal, printed.split()))
    except InvalidOperation:
        return False


@cache
def _checker() -> str:
    return Path(__file__).with_name("code_checker.py").read_text(encoding="utf-8")


class CodeBlock(NamedTuple):
    """A fenced block of a reply."""

    language: str
    """In lower case; empty if it is not marked."""
    text: str

    @property
    def code(self) -> str:
        return textwrap.dedent(self.text)


def fenced(reply: str) -> list[CodeBlock]:
    """A reply's code blocks. The last may be open; only a fence that ends a line closes one."""
    blocks: list[CodeBlock] = []
    lines: list[str] = []
    fence = language = ""
    for line in reply.replace("\r\n", "\n").split("\n"):
        if fence and line.rstrip().endswith(fence):
            blocks.append(CodeBlock(language, "\n".join([*lines, line.rstrip().rstrip(fence[0])])))
            fence = ""
        elif fence:
            lines.append(line)
        elif inline := INLINE.findall(line):
            blocks += [CodeBlock(mark.lower(), text) for mark, text in inline]
        elif opening := FENCE.fullmatch(line):
            fence, rest = opening["fence"], opening["rest"].strip()
            is_mark = re.fullmatch(r"(?!select$|with$)[\w+#.-]*", rest, re.I)
            language = rest.lower() if is_mark else ""
            lines = [] if is_mark else [re.sub(r"(?i)^sql\s", "", rest)]
    if fence:
        blocks.append(CodeBlock(language, "\n".join(lines)))
    return [block for block in blocks if block.text.strip()]


def unfenced(reply: str) -> str:
    """All that comes before any fence: a base model may write only the closing one."""
    return re.split(r"^\s*```", reply, maxsplit=1, flags=re.M)[0]
