"""Finds the program in a reply."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence

from etude.graders.code import CodeBlock, Tests, fenced, unfenced
from etude.system.user_code import parse_python

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
DECLARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom)
TAGS = re.compile(r"</?(?:answer|code|solution|python)>|\[/?PYTHON\]|\[(?:BEGIN|DONE)\]")
OPENING = re.compile(r"^(?:(?:async )?def \w|class \w|import \w|from [\w.]+ import |@\w)", re.M)
MAX_PARSES = 50


def statements(source: str) -> Sequence[ast.stmt]:
    """The top-level statements of some source. Text that is not Python has none."""
    try:
        module: ast.Module = parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return module.body


def defined(source: str) -> list[str]:
    """The names of the top-level functions and classes."""
    return [node.name for node in statements(source) if isinstance(node, DEFINITIONS)]


def program_in(reply: str, tests: Tests, stub: str) -> str:
    """The last block that does what is tested, after earlier blocks that only define things."""
    blocks = [block for block in fenced(reply) if block.language in ("", "python", "python3", "py")]
    bare = unfenced(reply)
    if statements(textwrap.dedent(bare)):
        blocks.insert(0, CodeBlock("", bare))
    elif not blocks:
        blocks = [CodeBlock("", text) for text in _bare_code(bare, stub)] or [CodeBlock("", bare)]
    tested = "\n".join([tests.setup, *tests.asserts])

    def fits(code: str) -> bool:
        if tests.cases:
            return bool(statements(code) and re.search(r"\binput\b|stdin|(?:open|read)\(0", code))
        names = set(defined(code))
        wanted = set(tests.entries) or set(re.findall(r"\w+", tested))
        return bool(names & wanted)

    if fitting := [i for i, block in enumerate(blocks) if fits(block.code)]:
        earlier = [block.code for block in blocks[: fitting[-1]] if _only_defines(block.code)]
        return "\n".join([*earlier, blocks[fitting[-1]].code])
    if stub:
        for block in blocks:
            if whole := _completed(stub, block.text):
                return whole
    return next((block for block in reversed(blocks) if statements(block.code)), blocks[-1]).code


def _bare_code(text: str, stub: str) -> Iterator[str]:
    """The code in a text that has no fences: between tags, or between lines of prose."""
    for part in TAGS.split(text)[-MAX_PARSES:]:
        if statements(textwrap.dedent(part)) or (stub and _completed(stub, part)):
            yield part
        else:
            yield from _between_prose(part)


def _between_prose(text: str) -> Iterator[str]:
    """Each run of Python that begins with a definition or an import."""
    start, lines = 0, None
    for _ in range(MAX_PARSES):
        if not lines:
            if not (opening := OPENING.search(text, start)):
                return
            start, lines = opening.end(), text[opening.start() :].split("\n")
        try:
            code = "\n".join(lines)
            parse_python(code)
        except SyntaxError as error:
            lines = lines[: min(error.lineno or 1, len(lines)) - 1]
        except (ValueError, RecursionError, MemoryError):
            return
        else:
            yield code
            start, lines = text.index(code, max(start - len(lines[0]), 0)) + len(code), None


def _completed(stub: str, body: str) -> str | None:
    """The stub with this as its body, which may lack the indentation of one line or of all."""
    body, stub = body.strip("\n"), stub.rstrip()
    if body[:1].isspace():
        return f"{stub}\n{body}" if statements(f"{stub}\n{body}") else None
    if not re.search(r"\b(?:return|yield)\b", body):
        return None
    last = stub.rpartition("\n")[2]
    margin = last.removesuffix(last.lstrip()) or "    "
    wholes = (f"{stub}\n{text}" for text in (textwrap.indent(body, margin), margin + body))
    return next(filter(statements, wholes), None)


def _only_defines(code: str) -> bool:
    nodes = statements(code)
    return bool(nodes) and all(isinstance(node, DECLARATIONS) for node in nodes)
