"""The errors that Etude explains in one message, with no traceback."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

PACKAGE = str(Path(__file__).parents[1])


class EtudeError(Exception):
    """Something that the user can act on. The message names the cause."""


class InputError(EtudeError):
    """A mistake in a recipe, a file or an argument. The command exits with status 2."""


class RunError(EtudeError):
    """A run could not go on, and its folder is still valid. The command exits with status 1."""


class DiskFull(RunError):
    """There is no room for what a run must keep. Even within an episode, this stops the run."""


class NothingScored(RunError):
    """No episode got a score. The fault is the environment's, so the weights are still saved."""


class WorkerDied(RunError):
    """Another process has died, or stopped answering."""


class LearnerDied(WorkerDied):
    """A rank of the learner has died. The run can begin again from its last checkpoint."""


class Outage(EtudeError):
    """The machinery failed an episode, through no fault of its own. Evaluation retries it."""


class SandboxError(Outage):
    """A sandbox itself failed, through no fault of the code in it. Its episode is unscored."""


class CallTimeout(Exception):
    """A call ran past its deadline."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown NAME": the nearest known name, or all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def locate(error: BaseException) -> str:
    """The error in one line, with the place in the user's code that it came from."""
    if isinstance(error, CallTimeout | EtudeError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (PACKAGE, str(Path(traceback.__file__).parent))
    user_frames = [
        f for f in frames if not f.filename.startswith(libraries) and "-packages" not in f.filename
    ]
    if not frames:
        return describe(error)
    frame = (user_frames or frames)[-1]
    return f"{describe(error)} ({Path(frame.filename).name}, line {frame.lineno})"
