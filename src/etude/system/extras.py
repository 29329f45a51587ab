"""Importing a library that only an extra installs."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from etude.core.errors import InputError, describe


def need(module: str, extra: str) -> Any:
    mend = f"pip install 'etude[{extra}]'"
    library = module.partition(".")[0]
    if find_spec(library) is None:
        raise InputError(f"This needs {library}, which is not installed. Run: {mend}")
    try:
        return import_module(module)
    except Exception as error:  # an import runs the library's own code
        raise InputError(
            f"{module} is installed, and fails to import ({describe(error)}). Try: {mend} --upgrade"
        ) from error
