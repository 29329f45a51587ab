"""`etude env new`: a small package that works as it is."""

import keyword
import re
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from string import Template

from etude.core.errors import InputError
from etude.system import files

TEMPLATE = Path(__file__).with_name("template")
DESTINATIONS = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "env.py.in": "src/$module/__init__.py",
    "recipe.toml.in": "src/$module/recipe.toml",
    "test.py.in": "tests/test_$module.py",
}


def write_package(folder: Path, taken: Collection[str]) -> None:
    """Write a package that is named after `folder`. `taken` are the built-in names."""
    name = folder.name
    module = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 64:
        raise InputError(
            f"{name!r} cannot name a package. Use lower-case letters, digits and hyphens, as in "
            "word-games."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there. Choose another name.")
    found = find_spec(module)
    if (
        name in taken
        or keyword.iskeyword(module)
        or module in sys.stdlib_module_names
        or (found and found.origin)
    ):
        raise InputError(f"{name} is the name of a built-in or of a Python module. Choose another.")
    fields = {"name": name, "module": module, "cls": module.title().replace("_", "") + "Env"}
    with files.atomic_write(folder) as partial:
        for source, destination in DESTINATIONS.items():
            path = partial / Template(destination).substitute(fields)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template((TEMPLATE / source).read_text()).substitute(fields))
