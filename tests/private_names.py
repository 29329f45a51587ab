"""Finds where the source names another library's private interface."""

import ast
from pathlib import Path

import etude

SOURCE = Path(etude.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def modules_reaching_into(library):
    """The modules that import a private name of the library, or read one off what they import."""
    found = set()
    for path in SOURCE.rglob("*.py"):
        text = path.read_text()
        if f"import {library}" not in text and f"from {library}" not in text:
            continue
        nodes = list(ast.walk(ast.parse(text)))
        imported, dotted_names = set(), []
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    if (prefix + alias.name).split(".")[0] == library:
                        imported.add(alias.asname or alias.name.split(".")[0])
                        dotted_names.append(prefix + alias.name)
        for node in nodes:
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                name = ast.unparse(node)
                if name.split(".")[0] in imported:
                    dotted_names.append(name)
        if any(is_private(part) for name in dotted_names for part in name.split(".")):
            found.add(str(path.relative_to(SOURCE)))
    return found
