"""A prepared workspace, kept on the host for sandboxes to begin from."""

import os
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import NamedTuple, Self

from etude.core.errors import InputError, SandboxError
from etude.sandbox.inside.confine import NOBODY
from etude.sandbox.inside.files import OPAQUE, pack
from etude.system.files import is_full
from etude.system.scratch import Scratch

PIECE_BYTES = 8 << 20

MANY_FILES = 200


class Entry(NamedTuple):
    name: str
    mode: int
    data: bytes
    """Its content, or the target of its link."""
    mtime_ns: int | None = None


class Snapshot:
    """A workspace's files, which never change. They are deleted when nothing refers to it.

    With `is_layer`, they are what a sandbox changed in its image, on top of the snapshot `below`.
    """

    def __init__(
        self, entries: Iterable[Entry], is_layer: bool = False, below: "Snapshot | None" = None
    ) -> None:
        self.is_layer, self.below = is_layer, below
        self._scratch = Scratch()
        self.path = self._scratch.path / "workspace"
        if len(entries := list(entries)) > MANY_FILES:  # it may be dropped on an event loop
            deleting = threading.Thread(target=self._scratch.close, name="etude-delete")
            weakref.finalize(self, deleting.start).atexit = False
        self._folders = {self.path}
        self._add(self.path, stat.S_IFDIR, b"")
        for name, mode, data, mtime_ns in starmap(Entry, entries):
            path = self.path / name
            # The entries may come from a sandbox, so none may lead through a link or out.
            if path.parent not in self._folders or path.name == ".." or os.path.lexists(path):
                raise SandboxError(f"a workspace has an entry that is out of place: {name!r}")
            self._add(path, mode, data)
            if mtime_ns is not None and stat.S_ISREG(mode):  # make, git and Python go by it
                os.utime(path, ns=(mtime_ns, mtime_ns))

    @classmethod
    def of(cls, source: str | os.PathLike[str] | Mapping[str, str | bytes], at: str = "") -> Self:
        """A snapshot of a folder of the host, which may be put `at` a path; or of files by path."""
        if not isinstance(source, Mapping):
            if not os.path.isdir(source):
                raise SandboxError(f"there is no folder at {source}")
            top = Path(at.lstrip("/"))
            above = [Entry(str(each), stat.S_IFDIR, b"") for each in [*top.parents[::-1], top][1:]]
            inside = _entries(pack(os.fspath(source), 1 << 32))
            return cls([*above, *(entry._replace(name=str(top / entry.name)) for entry in inside)])
        source = {name.lstrip("/"): data for name, data in source.items()}
        folders = {str(parent) for name in source for parent in Path(name).parents[:-1]}
        entries = [Entry(name, stat.S_IFDIR, b"") for name in sorted(folders)]
        for name, data in source.items():
            content = data.encode() if isinstance(data, str) else data
            entries.append(Entry(name, stat.S_IFREG, content))
        return cls(entries)

    @classmethod
    def from_fields(
        cls, fields: list[bytes], is_layer: bool = False, below: "Snapshot | None" = None
    ) -> Self:
        return cls(_entries(fields), is_layer, below)

    def require_fits(self, root: Path) -> None:
        """Refuse plain files whose folder would hide a link of an image, as its /bin may be."""
        for folder in () if self.is_layer else self._folders:
            name = folder.relative_to(self.path)
            if (root / name).is_symlink():
                raise InputError(
                    f"The image's /{name} is a link to {os.readlink(root / name)}, which a "
                    "snapshot's folder would hide. Put its files there."
                )

    @property
    def layers(self) -> list[Path]:
        """Its folder and those below it, topmost first."""
        return [self.path, *(self.below.layers if self.below else ())]

    def pieces(self) -> Iterator[tuple[list[bytes], bool]]:
        """Its layers, lowest first, packed some megabytes at a time; and whether each is one."""
        if self.below:
            yield from self.below.pieces()
        fields, start, size = pack(str(self.path), 1 << 32, self.is_layer), 0, 0
        for end in range(3, len(fields) + 1, 3):
            size += len(fields[end - 1])
            if size > PIECE_BYTES or end == len(fields):
                yield fields[start:end], self.is_layer
                start, size = end, 0

    def _add(self, path: Path, mode: int, data: bytes) -> None:
        if stat.S_ISDIR(mode):
            path.mkdir(0o755)
            self._folders.add(path)
            if self.is_layer and data:
                os.setxattr(path, OPAQUE, b"y")
        elif self.is_layer and stat.S_ISCHR(mode):
            os.mknod(path, stat.S_IFCHR, 0)  # an overlay's mark of a deleted file
        elif stat.S_ISLNK(mode):
            path.symlink_to(os.fsdecode(data))
        else:
            path.write_bytes(data)
            path.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
        if self.is_layer and mode & 0o7777 and (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            path.chmod(mode & 0o1777 | (0o700 if stat.S_ISDIR(mode) else 0o400))
        if os.getuid() == 0:
            os.lchown(path, NOBODY, NOBODY)


@contextmanager
def outage_if_full() -> Iterator[None]:
    """For the making of a snapshot that episodes begin from, in which the model has no part."""
    try:
        yield
    except OSError as error:
        if is_full(error):
            raise SandboxError(f"a workspace could not be kept: {error}") from error
        raise


def changed(before: Snapshot | None, after: list[bytes]) -> dict[str, bytes | None]:
    """The regular files of a packed workspace that differ from a snapshot. None is deleted."""
    old, new = _contents(pack(str(before.path), 1 << 32) if before else []), _contents(after)
    return {name: new.get(name) for name in {**old, **new} if old.get(name) != new.get(name)}


def written(layer: list[bytes]) -> dict[str, bytes | None]:
    """The regular files of a packed layer, by absolute path. None is a path that it deletes."""
    return {
        f"/{name}": data if stat.S_ISREG(mode) else None
        for name, mode, data, _ in _entries(layer)
        if stat.S_ISREG(mode) or stat.S_ISCHR(mode) or (stat.S_ISDIR(mode) and data)
    }


def _contents(fields: list[bytes]) -> dict[str, bytes]:
    return {name: data for name, mode, data, _ in _entries(fields) if stat.S_ISREG(mode)}


def _entries(fields: list[bytes]) -> Iterator[Entry]:
    for name, about, data in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        mode, mtime_ns = map(int, about.split())
        yield Entry(os.fsdecode(name), mode, data, mtime_ns)
