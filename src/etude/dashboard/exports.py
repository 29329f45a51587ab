"""A run's metrics and episodes as CSV. A file has every row that was asked for, or is refused."""

import codecs
import csv
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from etude.dashboard import records
from etude.dashboard.filters import Filter
from etude.dashboard.index import EpisodeIndex
from etude.dashboard.logs import LogFollower
from etude.dashboard.registry import Missing, RunLocation
from etude.system.files import to_json
from etude.system.text import cell

EPISODE_KEYS = ("step", "evaluation", "line", "group", "task", "role", "reward", "advantage")
EPISODE_KEYS_AFTER = ("turns", "truncated", "error", "text")


def write_metrics(location: RunLocation, out: IO[bytes]) -> None:
    """Write one row a step. An evaluation is in the columns `eval/KEY` of its step's row."""
    steps: dict[int, dict[str, Any]] = {}
    for name, prefix in (("metrics.jsonl", ""), ("evals.jsonl", "eval/")):
        log = LogFollower(name, keeps_rows=True)
        log.follow(location)
        for row in log.rows:
            step = row.pop("step")
            steps.setdefault(step, {"step": step}).update(_cells(row, prefix))
    keys = list(dict.fromkeys(key for row in steps.values() for key in row)) or ["step"]
    keys.sort(key=lambda key: key.startswith("eval/"))
    _write(out, keys, (steps[step] for step in sorted(steps)))


def write_episodes(
    location: RunLocation, index: EpisodeIndex, wanted: Filter, out: IO[bytes]
) -> None:
    """Write all the episodes that match, whichever page of the list `wanted` is on."""
    index.refresh(None)
    if index.fault:
        raise Missing(f"The episodes could not be indexed: {index.fault}.")
    if index.left:
        raise Missing("The episodes are still being indexed, so the file would lack some.")
    roles = index.facts()["roles"]
    by_role = {f"reward/{role}": role for role in roles} if len(roles) > 1 else {}

    def rows() -> Iterator[dict[str, Any]]:
        for address, record in records.read(location, index.every(wanted)):
            if record is None:
                name = records.file_of(address["step"], address["evaluation"])
                raise Missing(
                    f"Line {address['line'] + 1} of {name} has changed or is damaged, so the file "
                    "would lack it. Try again, or filter it out."
                )
            rewards = {key: record.reward_of(role) for key, role in by_role.items()}
            yield address | record.row(wanted.role) | rewards | {"text": record.transcript()}

    _write(out, [*EPISODE_KEYS, *by_role, *EPISODE_KEYS_AFTER], rows())


def _cells(row: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """An interval takes two columns, and any other list is written as JSON."""
    for key, value in row.items():
        if key.endswith("_interval") and isinstance(value, list | None):
            value = dict(zip(("low", "high"), value or (None, None), strict=False))
        if key == "dropped_tasks" or isinstance(value, list):  # a column for each task is too many
            yield prefix + key, to_json(value)
        elif isinstance(value, Mapping):
            yield from _cells(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _write(out: IO[bytes], keys: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    table = csv.writer(codecs.getwriter("utf-8-sig")(out, "backslashreplace"))
    table.writerow(map(_plain, keys))
    table.writerows([_plain(row.get(key)) for key in keys] for row in rows)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return cell(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
