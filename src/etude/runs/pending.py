"""Episodes that have finished and are in no checkpoint yet, kept so that a restart can use them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from etude.core.episode import Episode
from etude.runs.folder import RunFolder
from etude.system import files

Key = tuple[int, ...]
"""Which group of its step an episode is in, and of which task."""


def survives(value: object) -> bool:
    """Whether JSON gives it back unchanged."""
    return repr(json.loads(files.to_json(value))) == repr(value)


class PendingEpisodes:
    def __init__(self, folder: RunFolder, version: int) -> None:
        """Drops what was sampled with weights after `version`, which no checkpoint holds."""
        self._folder = folder
        self._found: dict[tuple[int, Key], dict[int, Episode]] = defaultdict(dict)
        for step, path in folder.pending().items():
            lines = path.read_bytes().split(b"\n")[:-1] if step > version else []
            kept = [line.decode() + "\n" for line in lines if self._restore(step, line, version)]
            files.write_text(path, "".join(kept))

    def __len__(self) -> int:
        return sum(map(len, self._found.values()))

    def take(self, step: int, key: Key) -> dict[int, Episode]:
        return self._found.pop((step, key), {})

    def add(self, step: int, key: Key, index: int, episode: Episode) -> None:
        """One that failed is played again, since its cause may have been mended."""
        if episode.error is None:
            self._folder.keep_images([episode])
            line = {"key": key, "index": index, "role": episode.role, **episode.record()}
            path = self._folder.pending_file(step)
            with files.writing(path):
                path.parent.mkdir(exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.write(files.to_json(line) + "\n")

    def forget(self, steps: Sequence[int]) -> None:
        for step, path in self._folder.pending().items():
            if step in steps:
                path.unlink()

    def _restore(self, step: int, line: bytes, version: int) -> bool:
        with suppress(ValueError, KeyError, TypeError):  # lines are not synced, so may be damaged
            record = json.loads(line)
            episode = Episode.from_record(record, record["role"], self._folder.path)
            if all(made <= version for turn in episode.turns for made in turn.versions):
                self._found[step, tuple(record["key"])][record["index"]] = episode
                return True
        return False
