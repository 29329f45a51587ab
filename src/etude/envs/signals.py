"""Refusing a user's code that needs signals, which only the main thread gets."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from etude.core.errors import PACKAGE, InputError

LIBRARIES = (PACKAGE, sys.prefix, sys.base_prefix)


def check_math_verify(definition: Callable[..., Any]) -> None:
    """Rewards that use it usually catch every error, and would then give every reply 0."""
    module = inspect.getmodule(definition.func if isinstance(definition, partial) else definition)
    if module is None or module.__name__.startswith(("trl.", "etude.")):
        return
    # What the module imports from the user's other files may use it too.
    used = {module, *map(inspect.getmodule, filter(_has_module, list(vars(module).values())))}
    for own in used:
        file = getattr(own, "__file__", None) or ""
        if own is module or (file.endswith(".py") and not file.startswith(LIBRARIES)):
            _check_source(own)


def _has_module(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)


def _check_source(module: Any) -> None:
    with suppress(OSError, TypeError):
        source = inspect.getsource(module)
        turns_timeouts_off = re.search("timeout_seconds|parsing_timeout", source)
        if re.search(r"(from|import) math_verify", source) and not turns_timeouts_off:
            raise InputError(
                f"{Path(module.__file__).name} uses math-verify, whose timeouts raise an error off "
                "the main thread, where rewards are computed. Pass parse parsing_timeout=None and "
                "verify timeout_seconds=None, or use env.name = 'math'."
            )
