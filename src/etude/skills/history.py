"""A library's log of edits. An edit is first noted as pending, so that a kill cannot lose it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from etude.core.errors import InputError
from etude.system import files


@dataclass(frozen=True)
class Edit:
    """One line of the history. The field names are part of the stored format."""

    number: int
    time: str
    by: str
    name: str
    place: str
    """The skill's folder, relative to the library's."""
    before: str | None
    after: str | None
    """The file's text, or None where there is no such skill."""
    undoes: int | None = None

    @property
    def action(self) -> str:
        return "insert" if self.before is None else "delete" if self.after is None else "update"


class History:
    def __init__(self, folder: Path) -> None:
        self.file, self._pending = folder / "history.jsonl", folder / "pending.json"
        self.count = self._offset = 0

    def all(self) -> list[Edit]:
        return [self._edit(row) for row in files.read_lines(self.file)]

    def read_new(self) -> list[str]:
        """The names of the skills that were edited since the last call."""
        size = self.file.stat().st_size if self.file.exists() else 0
        if size == self._offset:
            return []
        if size < self._offset:  # it was replaced, by a checkout say
            self.count = self._offset = 0
        if not size:
            return []
        names = []
        with self.file.open("rb") as file:
            file.seek(self._offset)
            for line in (line for line in file if line.endswith(b"\n")):
                try:
                    edit = self._edit(json.loads(line))
                    self.count = edit.number
                    names.append(edit.name)
                except (ValueError, InputError):
                    self.count += 1  # `all` names it, and the skills themselves are whole
                self._offset += len(line)
        return names

    def begin(self, edit: Edit) -> None:
        files.write_text(self._pending, json.dumps(asdict(edit)))

    def pending(self) -> Edit | None:
        """The edit that a killed writer had begun, if there is one."""
        if not self._pending.exists():
            return None
        return self._edit(json.loads(self._pending.read_bytes()))

    def end(self, edit: Edit, made: bool) -> None:
        """Log the pending edit if it was `made`. The caller must hold the library's lock."""
        self.read_new()
        if made and edit.number > self.count:
            if self.file.exists():
                os.truncate(self.file, self._offset)  # a line that was cut off
            files.append_line(self.file, asdict(edit))
            self.read_new()
        self._pending.unlink()

    def _edit(self, row: object) -> Edit:
        try:
            edit = Edit(**row)  # type: ignore[arg-type]
            place = Path(edit.place)
            is_outside = place.is_absolute() or ".." in place.parts
            if is_outside or not edit.name or place.name != edit.name:
                raise TypeError
            return edit
        except TypeError:
            raise InputError(f"{self.file} has a damaged line: {row!r:.80}. Delete it.") from None
