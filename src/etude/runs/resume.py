"""What every kind of run does to begin, to carry on and to end."""

import logging
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, TypeAdapter

from etude._version import __version__
from etude.core.errors import EtudeError, InputError, describe
from etude.runs import checksums
from etude.runs.folder import RunFolder
from etude.runs.masking import masked
from etude.runs.recipes import to_toml
from etude.system import files
from etude.system.user_code import name_of

log = logging.getLogger(__name__)


def holds_steps(folder: RunFolder, kind: str) -> bool:
    """A run that failed with nothing saved does not: the mend may well be another setting."""
    if not folder.exists():
        return False
    folder.expect(kind)
    begun = bool(folder.metrics() or folder.pending())
    return bool(folder.checkpoints()) or (begun and folder.about()["state"] != "failed")


def check_same(folder: RunFolder, changes: Sequence[str], steps: int, advice: str = "") -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder.path} holds a run with other settings:{listed}\n"
            f"Undo that to carry it on, or choose another --out. {advice}".rstrip()
        )
    if (done := max(folder.checkpoints(), default=0)) > steps:
        raise InputError(f"{folder.path} has already made {done} steps. Set steps to that or more.")


def last_whole(folder: RunFolder) -> int:
    """The step to carry on from. Damaged checkpoints after it are set aside, and not deleted."""
    damaged = {}
    for step, path in reversed(folder.checkpoints().items()):
        if damage := checksums.find_damage(path):
            damaged[path] = f"The checkpoint {path} is damaged: {damage}."
            continue
        for bad, said in damaged.items():
            with files.writing(kept := bad.with_name(f"damaged-{bad.name}")):
                files.delete(kept)
                bad.rename(kept)
            log.warning(
                "%s It is kept as %s, and the run goes back to step %d.", said, kept.name, step
            )
        return step
    if damaged:
        raise InputError(
            f"{' '.join(damaged.values())} There is no earlier one. Restore it, or move it away to "
            "begin again."
        )
    return 0


def record(
    folder: RunFolder, recipe: BaseModel, facts: Mapping[str, Any], libraries: Sequence[str]
) -> None:
    table = recipe.model_dump(mode="json")
    with files.atomic_write(folder.recipe_file) as partial:
        partial.touch(0o666 if masked(table) == table else 0o600)
        partial.write_text(to_toml(recipe), encoding="utf-8")
    versions = {name: version(name) for name in libraries}
    versions |= {"etude": __version__, "python": platform.python_version()}
    here = os.path.abspath(folder.path)
    folder.note(state="running", error=None, versions=versions, folder=here, **facts)


@contextmanager
def ending(
    folder: RunFolder, say: Callable[[str], None], begun: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Note how the run ends."""
    try:
        yield
    except BaseException as error:
        with suppress(EtudeError):  # on a full disk, the first error is the one to show
            if begun() and isinstance(error, KeyboardInterrupt):
                folder.note(state="stopped")
                step = max(folder.checkpoints(), default=0)
                say(f"Stopped. The same command carries on from step {step}.")
            elif begun():
                folder.note(state="failed", error=masked(describe(error)))
        raise
    folder.note(state="finished")


def storable(value: Any) -> Any:
    """As TOML gives it back. An object from Python is recorded by its type."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # its order differs from one process to the next
    if isinstance(value, list) and any(map(callable, value)):
        return [name_of(item) if callable(item) else storable(item) for item in value]
    try:
        return TypeAdapter(Any, config={"ser_json_inf_nan": "constants"}).dump_python(
            _with_plain_numbers(value), mode="json"
        )
    except ValueError:
        return f"<{type(value).__name__}>"


def _with_plain_numbers(value: Any) -> Any:
    """Python's numbers in place of numpy's and torch's."""
    if isinstance(value, dict):
        return {_with_plain_numbers(k): _with_plain_numbers(v) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_plain_numbers, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value
