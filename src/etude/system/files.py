"""Atomic writes and JSONL logs. A kill or a full disk leaves the old content or the new."""

import errno
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import IO, Any, NamedTuple

from etude.core.errors import DiskFull, InputError, RunError

PARTIAL_SUFFIX = ".partial"


def is_full(error: Exception) -> bool:
    """Whether an error, perhaps in another program's words, is of a full disk or quota."""
    said = str(getattr(error, "strerror", None) or error).lower()
    return any(os.strerror(code).lower() in said for code in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a RunError that names the file and the cause."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers wrap the system's error in their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        full = is_full(error)
        cause = "the disk is full" if full else getattr(error, "strerror", None) or error
        raise (DiskFull if full else RunError)(
            f"Could not write {path}: {cause}. What was saved before is whole; "
            "mend that, and the same command carries on."
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, which becomes `path` if all goes well."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            delete(partial)
            yield partial
            for inner in partial.rglob("*.safetensors"):  # the library makes them private
                inner.chmod(partial.stat().st_mode & 0o666)
            for written in (*partial.rglob("*"), partial):
                sync(written)
            partial.replace(path)
            sync(path.parent)
    finally:
        delete(partial)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose content goes into `folder` if all goes well.

    An empty `folder` is filled and not replaced: it may be a mount point, or a working directory.
    """
    if not folder.exists():
        with atomic_write(folder.resolve()) as partial:
            partial.mkdir()
            yield partial
        return
    staged = folder / f".staged{PARTIAL_SUFFIX}"
    if folder.is_file() or any(_is_content(entry) for entry in folder.iterdir()):
        raise InputError(f"{folder} is already there, and in use. Name a new or empty folder.")
    sweep(folder)
    with filling(staged) as partial:
        yield partial
    with writing(folder):
        # What marks a model or a run comes last, so that half of one is never opened.
        for entry in sorted(staged.iterdir(), key=lambda entry: entry.suffix == ".json"):
            entry.rename(folder / entry.name)
        staged.rmdir()
        sync(folder)


def _is_content(entry: Path) -> bool:
    return entry.suffix != PARTIAL_SUFFIX and entry.name != "lost+found"


def remove(path: Path) -> None:
    """Delete atomically: half of a folder is never left under its own name."""
    delete(path.replace(path.with_name(f".{path.name}{PARTIAL_SUFFIX}")))


def link_or_copy(source: str, dest: str) -> None:
    try:
        os.link(source, dest)
    except OSError:  # another file system, or one with no links
        shutil.copy2(source, dest)


def sweep(folder: Path) -> None:
    """Delete the partial files that a killed writer left in `folder`."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        delete(partial)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON for any value: what is not finite becomes null, and what is unknown, text."""
    try:
        return json.dumps(value, allow_nan=False, default=_plain, indent=indent)
    except (ValueError, TypeError):
        return json.dumps(_plain(value), indent=indent)


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(to_json(record) + "\n" for record in records)


def append_line(path: Path, record: Mapping[str, Any], sync: bool = True) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(record) + "\n")
        if sync:
            file.flush()
            os.fsync(file.fileno())


class JsonLine(NamedTuple):
    """One whole line of a JSONL file."""

    raw: bytes
    end: int
    """The offset of the next line."""

    def parse(self) -> dict[str, Any] | None:
        """The line's object, or None if the line is damaged."""
        try:
            record = json.loads(self.raw)
        except (ValueError, RecursionError):
            return None
        return record if isinstance(record, dict) else None


def scan_lines(source: Path | IO[bytes], offset: int = 0) -> Iterator[JsonLine]:
    """The lines of a JSONL file from the byte `offset` on. A missing file has none.

    A last line with no newline is still being written, or was cut off by a kill, and is left out.
    """
    if isinstance(source, Path):
        if source.exists():
            with source.open("rb") as file:
                yield from scan_lines(file, offset)
        return
    source.seek(offset)
    for raw in source:
        if not raw.endswith(b"\n"):
            return
        offset += len(raw)
        yield JsonLine(raw, offset)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The object on each whole line of a JSONL file. A damaged line is refused."""
    records = []
    for number, line in enumerate(scan_lines(path), 1):
        if (record := line.parse()) is None:
            raise InputError(f"{path}, line {number} is damaged. Delete that line.")
        records.append(record)
    return records


def _plain(value: Any) -> Any:
    """`value` in the types of strict JSON."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    return str(value)


def _plain_key(key: Any) -> Any:
    plain = _plain(key) if hasattr(key, "tolist") else key
    return plain if plain is None or isinstance(plain, str | int) else str(plain)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
