"""The part of a training script that can bear on its rewards."""

import ast

TRAIN = ("train", "etude.train", "control.train", "etude.control.train")
SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)


def before_training(source: bytes) -> bytes | None:
    """A script without its comments, its `steps=`, or what it does once it has trained.

    Returns None for a file that starts no run.
    """
    if b"train(" not in source:
        return None
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    calls = [n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in TRAIN]
    if not calls:
        return None
    for call in calls:
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != "steps"]
    _cut_after(tree, max(calls, key=lambda call: call.lineno))
    return ast.unparse(tree).encode()


def _cut_after(parent: ast.AST, call: ast.Call) -> None:
    """Drop the statements that follow the call. In a loop, they come before the next one."""
    body = getattr(parent, "body", None)
    if not isinstance(body, list) or isinstance(parent, ast.For | ast.While):
        return
    for index, statement in enumerate(body):
        if call in ast.walk(statement):
            _cut_after(statement, call)
            # What follows a function's definition may run before the function does.
            if isinstance(statement, SIMPLE):
                del body[index + 1 :]
            return
