"""What a viewer may see. Every file is opened through a `RunLocation`, which keeps to its root."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from etude.core.errors import InputError
from etude.skills.folder import OWN
from etude.skills.skill import FILE

DEPTH = 5
MAX_FOLDERS = 20_000
MAX_LINKS = 20
IGNORED = ("node_modules", "site-packages", "__pycache__")


class Missing(InputError):
    status = 404


@dataclass(frozen=True)
class RunLocation:
    """A run's or a library's folder, and the root that no link in it may lead out of."""

    path: Path
    root: Path
    title: str
    state: str | None = None
    """The run's state, if the service knows it better than the folder does."""
    error: str | None = None
    """Why it failed, likewise. A run that was killed cannot say."""

    def find(self, name: str) -> Path | None:
        """A file's real path. None if it is not there, or if links lead out of the root."""
        try:
            path = (self.path / name).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return None
        return path if path.is_relative_to(self.root) else None

    def check_links(self, *folders: str) -> None:
        """Refuse if a file in these leads out of the root. For code that opens files by path."""
        for folder in folders:
            for path in (self.path / folder, *(self.path / folder).glob("*.*")):
                name = str(path.relative_to(self.path))
                if path.is_symlink() and not self.find(name):
                    raise Missing(f"{name} of {self.title} is a link that is not followed.")

    def open(self, name: str) -> IO[bytes]:
        try:
            if (path := self.find(name)) and path.is_file():
                return path.open("rb")
        except OSError as error:
            raise Missing(f"{name} of {self.title} cannot be read: {error.strerror}.") from error
        raise Missing(f"{self.title} has no {name}.")

    def read(self, name: str, most: int = 1 << 24) -> bytes:
        with self.open(name) as file:
            data = file.read(most + 1)
        if len(data) > most:
            raise Missing(f"{name} of {self.title} is over the limit of {most >> 20} MiB.")
        return data


@dataclass(frozen=True)
class RunRegistry:
    """The runs and skill libraries that one request may see, by name."""

    title: str
    runs: Mapping[str, RunLocation]
    libraries: Mapping[str, RunLocation] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @classmethod
    def under(cls, folder: Path) -> "RunRegistry":
        root, notes = folder.resolve(), []
        found: dict[str, dict[str, RunLocation]] = {"runs": {}, "libraries": {}, "links": {}}
        searched = set()
        for count, (kind, path) in enumerate(_walk(root)):
            if count == MAX_FOLDERS:
                notes.append(f"Only the first {MAX_FOLDERS:,} folders were searched for runs.")
                break
            searched.add(path)
            if kind:
                name = str(path.relative_to(root)) if path != root else root.name
                name = name.encode(errors="backslashreplace").decode()
                found[kind][name] = RunLocation(path, root, name)
        left_out = []
        for name, link in found["links"].items():
            target = link.find(".")
            if target and os.path.lexists(target / "run.json"):
                found["runs"][name] = link
            elif target not in searched:
                left_out.append(name)
        if left_out:
            notes.append(_about_links(left_out, root))
        return cls(root.name, found["runs"], found["libraries"], tuple(notes))

    def run(self, name: str) -> RunLocation:
        if name not in self.runs:
            raise Missing(f"There is no run {name!a:.200}.")
        return self.runs[name]

    def library(self, name: str) -> RunLocation:
        if name not in self.libraries:
            raise Missing(f"There is no skill library {name!a:.200}.")
        return self.libraries[name]


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder. Links are not followed."""
    return _entries(folder, lambda entry: entry.is_dir(follow_symlinks=False))


def _links(folder: Path) -> list[Path]:
    """The symbolic links in a folder, but for those that lead to a file."""
    return _entries(folder, lambda entry: entry.is_symlink() and not os.path.isfile(entry.path))


def _entries(folder: Path, wanted: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if wanted(entry)]
    except OSError:
        return []
    return [folder / name for name in sorted(names) if name[0] != "." and name not in IGNORED]


def _about_links(names: list[str], root: Path) -> str:
    listed = ", ".join(names[:MAX_LINKS])
    if len(names) > MAX_LINKS:
        listed += f" and {len(names) - MAX_LINKS:,} more"
    return (
        f"Symbolic links that are broken, or lead out of the folders searched in {root.name}, are "
        f"not followed: {listed}. `etude view LINK` shows the runs behind one."
    )


def _walk(root: Path) -> Iterator[tuple[str | None, Path]]:
    """Each folder with its kind, if any. Breadth first, so that a limit costs the deepest."""
    level, libraries = [root], set[Path]()
    for _ in range(DEPTH):
        below = []
        for path in level:
            if os.path.lexists(path / "run.json"):
                yield "runs", path
                continue
            inner = subfolders(path)
            if os.path.lexists(path / OWN) or any(os.path.lexists(child / FILE) for child in inner):
                yield None if libraries.intersection(path.parents) else "libraries", path
                libraries.add(path)
            else:
                yield None, path
            yield from (("links", link) for link in _links(path))
            below += [child for child in inner if not os.path.lexists(child / FILE)]
        level = below
