"""A job's upload: a zip of its tasks, already read, and of the files that its recipe names."""

import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from etude.core.errors import InputError, describe
from etude.core.task import Task
from etude.service import wire
from etude.service.errors import Refusal
from etude.system import files

MOST_FILES = 50_000
FOLDER = "files"
"""Where a job unpacks it."""


def tasks_file(part: int, split: str) -> str:
    return f"tasks/{part}-{split}.jsonl"


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def names_in(path: Path) -> set[str]:
    """Of its files and folders."""
    with zipfile.ZipFile(path) as archive:
        paths = map(PurePosixPath, archive.namelist())
        return {str(own) for path in paths for own in (path, *path.parents)}


def check(path: Path, most_bytes: float) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except Exception as error:  # a damaged one can raise anything
        raise InputError(f"The upload is not a zip file ({describe(error)}).") from error
    if len(members) > MOST_FILES or sum(member.file_size for member in members) > most_bytes:
        limits = f"{MOST_FILES:,} files and {most_bytes / 1e6:g} MB"
        raise Refusal(413, f"Unpacked, the upload is over the limits of {limits}.")
    for member in (member for member in members if not is_inside(member.filename)):
        raise InputError(f"The upload's file {member.filename!a:.200} is not inside it.")


def unpack(path: Path, folder: Path) -> None:
    """A link comes out as a plain file."""
    if not folder.exists():
        with files.atomic_write(folder) as partial_path, zipfile.ZipFile(path) as archive:
            partial_path.mkdir()
            archive.extractall(partial_path)


def read_tasks(folder: Path, part: int, split: str) -> Iterator[Task]:
    if (path := folder / (name := tasks_file(part, split))).exists():
        with path.open("rb") as lines:
            yield from (
                wire.read_task(line, f"{name}, line {i}") for i, line in enumerate(lines, 1)
            )
