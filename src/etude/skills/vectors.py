"""Texts as unit vectors. Those of skills and tasks are kept in the user's cache folder."""

import hashlib
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from etude.core.errors import InputError, describe
from etude.core.paths import cache_folder
from etude.system.extras import need

Vectors = NDArray[np.float32]
KEPT_FROM, SPARE = 100, 4096
"""Smaller libraries, such as a curator's in training, are not cached on disk, and share memory."""


class Embedder:
    def __init__(self, name: str) -> None:
        library = need("sentence_transformers", "dense")
        try:
            self._model = library.SentenceTransformer(name, device="cpu")
        except Exception as error:  # the hub's client and the loaders raise many kinds
            cause = describe(error).splitlines()[0]
            raise InputError(f"Could not load the embedding model {name!r}: {cause}") from error
        self._lock = threading.Lock()  # a tokenizer is not safe across threads
        self._known: dict[bytes, Vectors] = {}
        # By what it computes, since a name may come to mean other weights.
        stamp = hashlib.sha256(self.query("Etude").round(3).tobytes() + name.encode()).hexdigest()
        self._file = cache_folder() / "vectors" / f"{stamp[:16]}.sqlite"

    def query(self, text: str) -> Vectors:
        vector: Vectors = self._encode([text])[0]
        return vector

    def stored(self, texts: Sequence[str]) -> Vectors:
        keyed = [(hashlib.sha256(text.encode(errors="replace")).digest(), text) for text in texts]
        known = {key: self._known[key] for key, _ in keyed if key in self._known}
        if missing := {key: text for key, text in keyed if key not in known}:
            known |= self._recalled(list(missing))
        if new := {key: text for key, text in missing.items() if key not in known}:
            made = dict(zip(new, self._encode(list(new.values())), strict=True))
            if len(texts) >= KEPT_FROM:
                self._keep(made)
            known |= made
        self._known = known if len(self._known) > len(known) + SPARE else self._known | known
        return np.stack([known[key] for key, _ in keyed])

    def _encode(self, texts: list[str]) -> Vectors:
        plain = [text.encode(errors="replace").decode() for text in texts]
        with self._lock:
            found = self._model.encode(plain, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(found, np.float32)

    def _recalled(self, keys: Sequence[bytes]) -> dict[bytes, Vectors]:
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._file)) as store:
            rows = (store.execute("select * from vectors where key = ?", [key]) for key in keys)
            return {key: np.frombuffer(data, np.float32) for own in rows for key, data in own}
        return {}

    def _keep(self, made: dict[bytes, Vectors]) -> None:
        with suppress(OSError, sqlite3.Error):  # it is only a cache
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._file)) as store, store:
                store.execute(
                    "create table if not exists vectors (key blob primary key, data blob)"
                )
                rows = [(key, vector.tobytes()) for key, vector in made.items()]
                store.executemany("insert or replace into vectors values (?, ?)", rows)


@cache
def embedder(name: str) -> Embedder:
    return Embedder(name)
