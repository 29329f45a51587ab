"""The errors that Etude explains in one message, with no traceback."""

import difflib
from collections.abc import Iterable


class EtudeError(Exception):
    """Something that the user can act on. The message names the cause."""


class InputError(EtudeError):
    """A mistake in a recipe, a file or an argument. The command exits with status 2."""


class RunError(EtudeError):
    """A run could not go on, and its folder is still valid. The command exits with status 1."""


class NothingScored(RunError):
    """The fault is the environment's, so the weights are still worth saving."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown NAME": the nearest known name, or all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
