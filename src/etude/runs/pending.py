"""Episodes that have finished and are in no checkpoint yet, kept in the run folder's pending/."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from etude.core.episode import Episode
from etude.runs.folder import RunFolder
from etude.system import files

Key = tuple[int, ...]
"""Which group of its step an episode is in, and of which task."""


def survives(value: object) -> bool:
    """Whether JSON gives a value back unchanged."""
    return repr(json.loads(files.to_json(value))) == repr(value)


class PendingEpisodes:
    """A run folder's finished episodes that are in no checkpoint yet, for a restart to reuse."""

    def __init__(self, folder: RunFolder, version: int) -> None:
        """Drops what was sampled with weights after `version`, which no checkpoint holds."""
        self._folder = folder
        self._restored: dict[tuple[int, Key], dict[int, Episode]] = defaultdict(dict)
        for step, path in folder.pending().items():
            lines = files.scan_lines(path) if step > version else ()
            usable = [line.raw for line in lines if self._restore(step, line.parse(), version)]
            files.write_text(path, b"".join(usable).decode())

    def __len__(self) -> int:
        return sum(map(len, self._restored.values()))

    def take(self, step: int, key: Key) -> dict[int, Episode]:
        """The restored episodes of one group, by their index in it."""
        return self._restored.pop((step, key), {})

    def add(self, step: int, key: Key, index: int, episode: Episode) -> None:
        """Store an episode, unless it failed: its cause may be mended before the restart."""
        if episode.error is not None:
            return
        self._folder.keep_images([episode])
        record = {"key": key, "index": index, "role": episode.role, **episode.record()}
        for turn, stored in zip(episode.turns, record["turns"], strict=True):
            if turn.candidates:  # routes are too large to keep, and the learner can choose its own
                stored["candidates"] = list(map(list, turn.candidates))
        path = self._folder.pending_file(step)
        if not path.parent.is_dir():
            with files.writing(path):
                path.parent.mkdir()
        files.append_line(path, record, sync=False)

    def forget(self, steps: Sequence[int]) -> None:
        for step, path in self._folder.pending().items():
            if step in steps:
                path.unlink()

    def _restore(self, step: int, record: dict[str, Any] | None, version: int) -> bool:
        if record is None:  # lines are not synced, so may be damaged
            return False
        with suppress(ValueError, KeyError, TypeError):
            episode = Episode.from_record(record, record["role"], self._folder.path)
            if all(sampled <= version for turn in episode.turns for sampled in turn.versions):
                self._restored[step, tuple(record["key"])][record["index"]] = episode
                return True
        return False
