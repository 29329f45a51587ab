"""Which part of a reply is the program."""

import ast
import re
from collections.abc import Sequence

from etude.core.syntax import parse_python
from etude.graders.code import Tests
from etude.graders.fences import Block, fenced, unfenced

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
DECLARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom)


def statements(source: str) -> Sequence[ast.stmt]:
    """Text that is not Python has none."""
    try:
        module: ast.Module = parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return module.body


def defined(source: str) -> list[str]:
    return [node.name for node in statements(source) if isinstance(node, DEFINITIONS)]


def program_in(reply: str, tests: Tests, stub: str) -> str:
    """The last block that does what is tested, after earlier blocks that only define things."""
    blocks = [block for block in fenced(reply) if block.language in ("", "python", "python3", "py")]
    blocks.insert(0, Block("", unfenced(reply)))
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
    body = blocks[1 if len(blocks) > 1 else 0].text
    if stub and body.lstrip("\n")[:1].isspace():
        return f"{stub.rstrip()}\n{body}"
    return next((block for block in reversed(blocks) if statements(block.code)), blocks[-1]).code


def _only_defines(code: str) -> bool:
    nodes = statements(code)
    return bool(nodes) and all(isinstance(node, DECLARATIONS) for node in nodes)
