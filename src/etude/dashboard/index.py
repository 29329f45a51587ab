"""A SQLite index of one run's episodes. It lies in the user's cache, and can be made again.

One background thread, which `refresh` starts, writes it. Any thread may query it, since each query
has a connection of its own.
"""

import hashlib
import json
import logging
import os
import re
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from etude.core.errors import describe
from etude.core.paths import expanded
from etude.dashboard import records
from etude.dashboard.filters import Filter
from etude.dashboard.registry import Missing, RunLocation
from etude.system.files import to_json

log = logging.getLogger(__name__)

SCHEMA = """
create table if not exists files (place integer primary key, stamp text, damaged integer);
create table if not exists episodes (
    id integer primary key autoincrement, place integer, line integer, offset integer,
    task text, reward real, roles text, rewards text, advantage real, advantages text
);
create index if not exists by_place on episodes (place);
create index if not exists by_task on episodes (task);
create index if not exists by_reward on episodes (reward);
create table if not exists roles (name text primary key);
create virtual table if not exists words using fts5 (
    text, content = '', columnsize = 0, tokenize = "unicode61 categories 'L* N* M* P* S* Co'"
);
"""
"""A file's place is twice its step, plus 1 for an evaluation. Ids rise with it, and are never used
twice, since words cannot be deleted."""
VERSION = 2
NAME = re.compile(r"step-(\d{1,15})\.jsonl")
ALONE = re.compile(r"([^\w\s]|[_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
"""Signs, and the letters of scripts that are written without spaces, are each a word."""
PATIENCE_SECONDS = 0.4
COMMIT_SECONDS = 2.0
FEW = 2000
KEPT_DAYS = 30


class EpisodeIndex:
    def __init__(self, location: RunLocation) -> None:
        self._location = location
        self._file = _file_of(location.path)
        self._thread = threading.Thread()
        self._starting = threading.Lock()
        self._seen: object = None
        self.left = 0
        """The number of files that are still to be read."""
        self.fault = ""
        """Why the last reading stopped, if it did."""

    def refresh(self, seconds: float | None = PATIENCE_SECONDS) -> None:
        """Bring it up to date in the background, and wait a little for that."""
        with self._starting:
            if not self._thread.is_alive():
                self._thread = threading.Thread(target=self._update, daemon=True)
                self._thread.start()
        self._thread.join(seconds)

    @property
    def busy(self) -> bool:
        return self._thread.is_alive() or bool(self.left and not self.fault)

    def find(self, wanted: Filter, limit: int) -> list[sqlite3.Row]:
        """One page of the rows that match."""
        where = wanted.where()
        source, values = _source(wanted)
        words = values["words"]
        values["limit"] = limit
        with self._connect() as db:
            if (
                wanted.role
                and not db.execute("select 1 from roles where name = :role", values).fetchone()
            ):
                return []
            if wanted.offset or not wanted.newest_first:
                query = f"select episodes.* from {source} order by {wanted.order()}"
                return db.execute(f"{query} limit :limit offset :offset", values).fetchall()
            # Few that pass are best found by an index. Many are best met by going back in order.
            few = db.execute(f"select * from episodes where {where} limit {FEW}", values).fetchall()
            if len(few) < FEW:
                rows = sorted(few, key=lambda row: -row["id"])
                if rows and words:
                    span = {"low": rows[-1]["id"], "high": rows[0]["id"]}
                    query = "select rowid from words(:phrase) where rowid between :low and :high"
                    ids = json.dumps([row["id"] for row in rows])
                    query += " and +rowid in (select value from json_each(:ids))"
                    found = {id for (id,) in db.execute(query, values | span | {"ids": ids})}
                    rows = [row for row in rows if row["id"] in found]
                return rows[:limit]
            query = f"select * from episodes not indexed where {where} order by id desc"
            if words:
                query = f"select episodes.* from {source} order by words.rowid desc"
            return db.execute(f"{query} limit :limit", values).fetchall()

    def every(self, wanted: Filter) -> Iterator[sqlite3.Row]:
        """The rows of all pages."""
        source, values = _source(wanted.unpaged())
        with self._connect() as db:
            yield from db.execute(
                f"select place, line, offset from {source} order by {wanted.order()}", values
            )

    def count(self, wanted: Filter) -> int:
        """The number of rows that match, over all pages."""
        source, values = _source(wanted.unpaged())
        with self._connect() as db:
            return int(db.execute(f"select count(*) from {source}", values).fetchone()[0])

    def history(self, task: str) -> list[sqlite3.Row]:
        """Each time that a task was played: the mean reward, and the first episode's line."""
        query = (
            "select place, min(line) line, avg(reward) reward, count(*) - count(reward) unscored "
            "from episodes where task = ?"
        )
        with self._connect() as db:
            return db.execute(f"{query} group by place order by place", (task,)).fetchall()

    def facts(self) -> dict[str, Any]:
        with self._connect() as db:
            roles = [name for (name,) in db.execute("select name from roles order by name")]
            damaged, first = db.execute(
                "select sum(damaged), min(place) from files where damaged"
            ).fetchone()
            (newest,) = db.execute("select coalesce(max(id), 0) from episodes").fetchone()
        notes = [f"Episodes could not be indexed: {self.fault}."] if self.fault else []
        if damaged:
            where = records.file_of(first // 2, first % 2)
            notes.append(f"Damaged episodes are left out: {damaged:,}, the first in {where}.")
        indexing = self.left if self.busy else 0
        return {"roles": roles, "notes": notes, "indexing": indexing, "newest": newest}

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._file, timeout=10)) as db:
                db.row_factory = sqlite3.Row
                if not db.execute("select 1 from sqlite_master where name = 'words'").fetchone():
                    db.executescript(
                        f"pragma journal_mode = wal; begin immediate; {SCHEMA} commit;"
                    )
                yield db
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._seen = None
                remove_index(self._location.path)
            raise Missing(
                f"The index {self._file} failed ({error}). Load the page again."
            ) from error

    def _update(self) -> None:
        try:
            self.fault = ""
            stamps = self._stamps()
            if stamps != self._seen or not self._file.exists():
                with FileLock(self._file.with_suffix(".lock"), timeout=0), self._connect() as db:
                    self._catch_up(db, stamps)
                self._seen = stamps
            self.left = 0
        except Timeout:  # another viewer is at it
            self.left = 1
        except Exception as error:
            self.fault = describe(error)

    def _stamps(self) -> dict[int, str]:
        stamps = {}
        for evaluation, name in enumerate(records.FOLDERS):
            if (folder := self._location.find(name)) and folder.is_dir():
                for entry in os.scandir(folder):
                    with suppress(OSError):
                        if found := NAME.fullmatch(entry.name):
                            stat = entry.stat(follow_symlinks=False)
                            stamps[2 * int(found[1]) + evaluation] = (
                                f"{stat.st_size} {stat.st_mtime_ns}"
                            )
        return stamps

    def _catch_up(self, db: sqlite3.Connection, stamps: dict[int, str]) -> None:
        """Index again from the first file that differs, since a resume rewrites what follows."""
        known = dict(map(tuple, db.execute("select place, stamp from files")))
        first = min((p for p in known | stamps if known.get(p) != stamps.get(p)), default=None)
        self._file.touch()
        if first is None:
            return
        places = sorted(place for place in stamps if place >= first)
        saved = time.monotonic()
        self.left = len(places)
        db.execute("pragma synchronous = off")
        for table in ("files", "episodes"):
            db.execute(f"delete from {table} where place >= ?", (first,))
        for place in places:
            db.execute(
                "insert into files values (?, ?, ?)", (place, stamps[place], self._add(db, place))
            )
            self.left -= 1
            if time.monotonic() > saved + COMMIT_SECONDS:
                db.commit()
                saved = time.monotonic()
        db.commit()

    def _add(self, db: sqlite3.Connection, place: int) -> int:
        """Index one file. Returns how many of its lines are damaged."""
        damaged = end = 0
        texts = []
        names = set()
        try:
            file = self._location.open(records.file_of(place // 2, bool(place % 2)))
        except Missing:
            return 1
        with file:
            for number, line in enumerate(file):
                offset, end = end, end + len(line)
                try:
                    header = _header(line)
                    roles = _encodable("\n".join(["", *header.roles, ""]))
                except records.DAMAGE:
                    if line.strip():
                        damaged += 1
                    continue
                rewards = advantages = None
                if len(header.rewards) > 1:
                    rewards = to_json(header.rewards)
                    advantages = to_json(
                        {role: header.advantage_of(role) for role in header.rewards}
                    )
                row = (place, number, offset, header.task, header.reward, roles, rewards)
                id = db.execute(
                    "insert into episodes values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (*row, header.advantage_of(header.role), advantages),
                ).lastrowid
                texts.append((id, "\n".join(map(_spaced_line, header.text().split("\n")))))
                names.update(roles.split("\n"))
        db.executemany("insert into words (rowid, text) values (?, ?)", texts)
        db.executemany(
            "insert or ignore into roles values (?)", [(name,) for name in names if name]
        )
        return damaged


def _source(wanted: Filter) -> tuple[str, dict[str, Any]]:
    """What follows `from` in a query for all that match, and the values that it names."""
    words = spaced(wanted.text or "").replace('"', '""').strip()
    tables = "words(:phrase) cross join episodes on id = words.rowid" if words else "episodes"
    values = wanted.values() | {"words": words, "phrase": f'"{words}"'}
    return f"{tables} where {wanted.where()}", values


def spaced(text: str) -> str:
    """The text with spaces around each character that counts as a word."""
    return _encodable(" ".join(ALONE.split(text.replace("\0", " "))))


_remembered = lru_cache(4096)(spaced)


def _spaced_line(line: str) -> str:
    """`spaced`, with short lines cached, since prompts repeat."""
    return _remembered(line) if len(line) < 2000 else spaced(line)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _header(line: bytes) -> records.EpisodeHeader:
    try:
        return records.EpisodeHeader.model_validate_json(line)
    except ValueError:
        return records.EpisodeHeader.model_validate(json.loads(line))


@cache
def _fallback() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="etude-dashboard-")


def _cache_folder() -> Path:
    """The indexes' folder, which is private since they hold episodes' words. Old ones go."""
    folder = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "etude/dashboard"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    path.unlink()
        if os.access(folder, os.W_OK):
            return folder
    except OSError as error:
        log.debug("No cache: %s", error)
    return Path(_fallback().name)


def _file_of(run: Path) -> Path:
    name = hashlib.sha256(bytes(run) + bytes([VERSION])).hexdigest()[:24]
    return _cache_folder() / f"{name}.sqlite"


def remove_index(run: Path) -> None:
    file = _file_of(run)
    for path in file.parent.glob(f"{file.name}*"):
        path.unlink(missing_ok=True)
