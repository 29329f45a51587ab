"""A job's upload: a zip of its tasks, already parsed, and of the files that its recipe names."""

import zipfile
from pathlib import Path, PurePosixPath

from etude.core.errors import InputError, describe
from etude.core.task import Task
from etude.service import wire
from etude.service.errors import HttpError
from etude.system import files

MAX_FILES = 50_000
FOLDER = "files"
"""Where in its own folder a job unpacks its upload."""


def tasks_file(part: int, split: str) -> str:
    return f"tasks/{part}-{split}.jsonl"


def is_inside(name: str) -> bool:
    """Whether a name stays inside whatever folder it is joined to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def names_in(upload: Path) -> set[str]:
    """The names of an upload's files and folders."""
    with zipfile.ZipFile(upload) as archive:
        members = map(PurePosixPath, archive.namelist())
        return {str(path) for member in members for path in (member, *member.parents)}


def check(upload: Path, max_bytes: float) -> None:
    """Refuses an upload that would not be safe to unpack."""
    try:
        with zipfile.ZipFile(upload) as archive:
            members = archive.infolist()
    except Exception as error:  # A damaged zip can raise anything.
        raise InputError(f"The upload is not a zip file ({describe(error)}).") from error
    if len(members) > MAX_FILES or sum(member.file_size for member in members) > max_bytes:
        limits = f"{MAX_FILES:,} files and {max_bytes / 1e6:g} MB"
        raise HttpError(413, f"Unpacked, the upload is over the limits of {limits}.")
    for member in members:
        if not is_inside(member.filename):
            raise InputError(f"The upload's file {member.filename!a:.200} is not inside it.")


def unpack(upload: Path, folder: Path) -> None:
    """Unpacks an upload, unless an earlier start did. A link comes out as a plain file."""
    if not folder.exists():
        with files.atomic_write(folder) as partial_path, zipfile.ZipFile(upload) as archive:
            partial_path.mkdir()
            archive.extractall(partial_path)


def read_tasks(folder: Path, part: int, split: str) -> list[Task]:
    name = tasks_file(part, split)
    if not (folder / name).exists():
        return []
    with (folder / name).open("rb") as lines:
        return [wire.read_task(line, f"{name}, line {i}") for i, line in enumerate(lines, 1)]
