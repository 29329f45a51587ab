"""Tells the names that a task's tests compare with from those that the solution must define.

Tests often use a name that they do not define: a comparison from the gold code, or `isclose`. A
reply that could supply it could make any answer pass.
"""

import ast
import builtins
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from etude.core.task import Task
from etude.data.cells import find
from etude.envs.code_replies import DECLARATIONS, DEFINITIONS, statements
from etude.graders.code import Tests


def with_helpers(tests: Tests, task: Task) -> Tests:
    """Mark the tests' helper names, and add the gold code that defines them."""
    sources = (tests.given, tests.setup, *tests.asserts)
    nodes = [node for source in sources for top in statements(source) for node in ast.walk(top)]
    bound = {name for node in nodes for name in _bound(node)}
    free = {n.id for n in nodes if isinstance(n, ast.Name)} - bound - set(vars(builtins))
    gold = statements(task.answer) if isinstance(task.answer, str) else []
    classes = {node.name for node in gold if isinstance(node, ast.ClassDef)}
    if entry := find(task.row, ["entry_point"]):
        asked = {str(entry)}
    else:  # "same(" or `same` in the prompt asks for that function, and the word alone does not
        asked = set(re.findall(r"\w+(?=[(`])" if gold else r"\w+", str(task.prompt)))
    comparators = _comparators(nodes, free - classes, bound, asked)
    provided = {name for node in gold if _is_import_or_constant(node) for name in _names_of(node)}
    helpers = comparators | (free & provided) - asked
    if not helpers:
        return tests
    needed = [node for node in gold if isinstance(node, (*DECLARATIONS, ast.Assign))]
    if not comparators:  # the rest of the gold code is not needed, and may not load
        needed = [
            node
            for node in needed
            if _is_import_or_constant(node) and helpers & set(_names_of(node))
        ]
    return replace(
        tests,
        entries=[name for name in tests.entries if name not in helpers],
        helpers=sorted(helpers),
        helper_code="\n".join(map(ast.unparse, needed)),
    )


def _comparators(
    nodes: Sequence[ast.AST], free: set[str], bound: set[str], asked: set[str]
) -> set[str]:
    """Functions that are applied to a result, and that could pass the tests with one fixed value.

    That is so of `assert same(f(x), y)`, of `norm(f(x)) == norm(y)` and of `f(x) == reference(x)`.
    """
    verdicts: set[ast.AST] = set()
    names = set()
    for test in (node.test for node in nodes if isinstance(node, ast.Assert)):
        for sides in map(_sides, test.values if isinstance(test, ast.BoolOp) else [test]):
            called = [name for side in sides if (name := _called(side))]
            if len(called) < len(sides):
                continue
            verdicts.update(sides)
            if len(set(called)) == 2 and set(called) <= free | bound:
                names.add(called[0] if called[1] in asked else called[1])
                continue
            inside = {n.id for side in sides for n in ast.walk(side) if isinstance(n, ast.Name)}
            others = set(map(_called, nodes)) & (free | asked) - {called[0]}
            if inside & (free | bound) - {called[0]} and (others or "check" in bound):
                names.add(called[0])
    tested = {_called(node) for node in nodes if node not in verdicts}
    return (names & free) - tested - asked


def _sides(test: ast.expr) -> list[ast.expr]:
    """The two sides of an equality. Any other test, and a comparison with True, has one."""
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.Is):
        sides = [test.left, test.comparators[0]]
        return [s for s in sides if not (isinstance(s, ast.Constant) and s.value is True)] or sides
    return [test]


def _called(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id
    return None


def _is_import_or_constant(node: ast.stmt) -> bool:
    """Whether a statement is an import, or defines a constant such as a tolerance."""
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
        return isinstance(node.value.value, float) or ast.unparse(node.targets[0]).isupper()
    return isinstance(node, ast.Import | ast.ImportFrom)


def _names_of(statement: ast.stmt) -> list[str]:
    return [name for node in ast.walk(statement) for name in _bound(node)]


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a node binds."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
