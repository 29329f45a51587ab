"""A library that is a folder, which other processes and other tools may use at the same time."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from etude.core.errors import InputError, RunError
from etude.data.encoding import read_text
from etude.skills.history import Edit, History
from etude.skills.library import Conflict, Library
from etude.skills.search import Retriever
from etude.skills.skill import FILE, MAX_BYTES, BadEdit, Skill
from etude.system import files

log = logging.getLogger(__name__)

OWN = ".etude"
DEPTH = 3
CHECKED_EACH_TIME = 100
"""How many skills' files each search checks, in rotation, for edits made by other tools."""
LOCK_SECONDS = 60


class Folder(Library):
    """A skill library on disk. Edits take a file lock, and reads pick up others' edits."""

    def __init__(self, path: Path, retriever: Retriever | None = None, by: str = "") -> None:
        super().__init__(retriever)
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, and a skill library is a folder.")
        if (path / FILE).exists():
            raise InputError(f"{path} is one skill. Name the library, which is the folder above.")
        self.path, self.by = path.absolute(), by
        self._history = History(self.path / OWN)
        self._check_queue: deque[str] = deque()
        self._file_lock = FileLock(self.path / OWN / "lock", LOCK_SECONDS, thread_local=False)
        self._paths: dict[str, Path] = {}
        self._left_out: set[str] = set()
        self._stamps: dict[str, object] = {}
        self._listed: dict[Path, object] = {self.path: ()}
        """The folders that hold skills' folders, as they were when they were read."""

    def history(self, name: str | None = None) -> list[Edit]:
        """The edits, of all skills or of one, oldest first."""
        return [edit for edit in self._history.all() if name in (None, edit.name)]

    def undo(self, number: int | None = None) -> Edit:
        """Take back an edit, by default the last that still stands. That is an edit too."""
        with self._editing(""):
            edits, undone = self._history.all(), set[int | None]()
            for edit in reversed(edits):
                if edit.number not in undone:
                    undone.add(edit.undoes)
            standing = [edit for edit in edits if edit.number not in undone]
            chosen = [e for e in standing if e.number == number or not (number or e.undoes)]
            if not chosen:
                raise BadEdit(f"{self.path} has no edit {f'{number} ' if number else ''}to undo.")
            edit = chosen[-1]
            if self._text_at(self.path / edit.place) != edit.after:
                raise Conflict(
                    f"The skill {edit.name!r} has changed since edit {edit.number}. Undo the later "
                    "edits first."
                )
            return self._commit(edit.name, self.path / edit.place, edit.before, edit.number)

    @contextmanager
    def _reading(self, name: str = "") -> Iterator[None]:
        with self._lock:
            edited = self._history.read_new()
            if edited or any(_stamp(folder) != was for folder, was in self._listed.items()):
                self._scan()
            self._check_queue.rotate(-CHECKED_EACH_TIME)
            due = (
                self._check_queue[i] for i in range(min(CHECKED_EACH_TIME, len(self._check_queue)))
            )
            for other in due:
                self._load(other, again=False)
            for other in {*edited, name} & self._paths.keys():
                self._load(other)
            yield

    @contextmanager
    def _editing(self, name: str) -> Iterator[None]:
        with self._lock, files.writing(self.path):
            (self.path / OWN).mkdir(parents=True, exist_ok=True)
            try:
                with self._file_lock:
                    if edit := self._history.pending():
                        self._history.end(edit, self._text_at(self.path / edit.place) == edit.after)
                        self._scan()
                    with self._reading(name):
                        yield
            except Timeout:
                raise RunError(f"Another process has held {self.path} for a minute.") from None

    def _store(self, name: str, skill: Skill | None) -> None:
        place = self._paths.get(name, self.path / name)
        self._commit(name, place, skill.text if skill else None)

    def _commit(self, name: str, place: Path, text: str | None, undoes: int | None = None) -> Edit:
        before = self._text_at(place) if undoes or name in self._skills else None
        if before is None and os.path.lexists(place):
            raise BadEdit(f"{place} is in the way, and is not a skill that can be read.")
        changed = place.parent if text is None or before is None else place / FILE
        if not changed.resolve().is_relative_to(self.path.resolve()):
            raise BadEdit(f"The skill {name!r} is a link to a place outside the library.")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        where = place.relative_to(self.path)
        number = self._history.count + 1
        edit = Edit(number, now, self.by, name, where.as_posix(), before, text, undoes)
        self._history.begin(edit)
        try:
            self._apply(edit, place)
        finally:
            self._history.end(edit, self._text_at(place) == text)
            self._scan()
            self._load(name)
        return edit

    def _apply(self, edit: Edit, place: Path) -> None:
        """Make an edit with one rename, keeping the replaced file and a deleted skill's others.

        The history has only text, and an undo must give back the bytes.
        """
        removed, replaced = self.path / OWN / "removed", self.path / OWN / "replaced"
        removed.mkdir(exist_ok=True)
        replaced.mkdir(exist_ok=True)
        backup, original = replaced / str(edit.number), replaced / str(edit.undoes)
        backup.unlink(missing_ok=True)
        if edit.after is None:
            trash = removed / str(edit.number)
            files.delete(trash)
            place.rename(trash)
            if not trash.is_symlink():
                (trash / FILE).rename(backup)  # or a tool that looks deep would still find it
        elif edit.before is not None:
            file = (place / FILE).resolve()
            shutil.copy2(file, backup)
            with files.atomic_write(file) as partial_path:
                partial_path.write_bytes(
                    original.read_bytes() if original.exists() else edit.after.encode()
                )
                shutil.copymode(file, partial_path)
        else:
            staging = removed / str(edit.undoes or "new")
            if os.path.lexists(original):
                staging.mkdir(exist_ok=True)
                (staging / FILE).unlink(missing_ok=True)
                shutil.copy2(original, staging / FILE, follow_symlinks=False)
            elif not staging.is_symlink():
                files.write_text(staging / FILE, edit.after)
            place.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(place)

    def _scan(self) -> None:
        """Find the skills' folders again, and load those that are new or have moved."""
        known = {str(place): name for name, place in self._paths.items()}
        paths: dict[str, Path] = {}
        folders, self._listed = [(self.path, 1)], {}
        for folder, depth in folders:  # which grows
            self._listed[folder] = _stamp(folder)
            for entry in _folders_in(folder):
                if entry.path in known and entry.name in self._skills:
                    paths.setdefault(entry.name, self._paths[entry.name])
                elif os.path.exists(os.path.join(entry.path, FILE)):
                    first = paths.setdefault(entry.name, Path(entry.path))
                    if str(first) != entry.path:
                        self._leave_out(entry.path, f"{first} has its name")
                elif os.path.exists(os.path.join(entry.path, FILE.lower())):
                    self._leave_out(entry.path, f"its file must be called {FILE}, in that case")
                elif depth < DEPTH:
                    folders.append((Path(entry.path), depth + 1))
        names = paths.keys() | self._paths.keys()
        moved = [name for name in names if paths.get(name) is not self._paths.get(name)]
        self._paths, self._check_queue = paths, deque(paths)
        for name in moved:
            self._load(name, again=False)

    def _leave_out(self, path: str, why: str) -> None:
        if path not in self._left_out:
            self._left_out.add(path)
            log.warning("%s is left out: %s.", path, why)

    def _load(self, name: str, again: bool = True) -> None:
        """Read a skill's file: always if `again`, and otherwise only if its stamp has changed."""
        file = self._paths[name] / FILE if name in self._paths else None
        stamp = file and _stamp(file)
        is_new = stamp != self._stamps.get(name)
        if is_new or again:
            skill = None
            self._stamps[name] = stamp
            try:
                skill = Skill.read(name, _text_of(file)) if file and stamp else None
            except (ValueError, InputError) as error:
                if is_new:
                    log.warning("%s is left out: %s.", file, str(error).rstrip("."))
            self._set_in_memory(name, skill)

    def _text_at(self, place: Path) -> str | None:
        with suppress(OSError, ValueError, InputError):
            return _text_of(place / FILE)
        return None


def _text_of(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_BYTES >> 20} MiB")
    return read_text(file)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size, found.st_ino


def _folders_in(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted((e for e in entries if e.name[0] != "." and e.is_dir()), key=lambda e: e.name)
    return []
