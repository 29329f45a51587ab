"""A library's edits, one a line. An edit is noted as pending first, so a kill loses neither."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from etude.core.errors import InputError
from etude.system import files


@dataclass(frozen=True)
class Edit:
    number: int
    time: str
    by: str
    name: str
    place: str
    """The skill's folder, from the library's."""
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

    def news(self) -> list[str]:
        """The names that were edited since the last call."""
        size = self.file.stat().st_size if self.file.exists() else 0
        if size == self._offset:
            return []
        if size < self._offset:  # it was replaced, by a checkout say
            self.count = self._offset = 0
        names = []
        with self.file.open("rb") if size else open(os.devnull, "rb") as file:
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
        """What a writer that was killed had begun."""
        return (
            self._edit(json.loads(self._pending.read_bytes())) if self._pending.exists() else None
        )

    def end(self, edit: Edit, made: bool) -> None:
        """Only the holder of the library's lock may call it."""
        self.news()
        if made and edit.number > self.count:
            if self.file.exists():
                os.truncate(self.file, self._offset)  # a line that was cut off
            files.append_line(self.file, asdict(edit))
            self.news()
        self._pending.unlink()

    def _edit(self, row: object) -> Edit:
        try:
            edit = Edit(**row)  # type: ignore[arg-type]
            place = Path(edit.place)
            if (
                place.is_absolute()
                or ".." in place.parts
                or place.name != edit.name
                or not edit.name
            ):
                raise TypeError
            return edit
        except TypeError:
            raise InputError(f"{self.file} has a damaged line: {row!r:.80}. Delete it.") from None
