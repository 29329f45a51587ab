"""A file of rows with a search index, read once for all the episodes that use it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from etude.core.errors import InputError
from etude.data.cells import Row
from etude.data.retrieval import Bm25Index
from etude.data.sources import open_splits

T = TypeVar("T")
HEADERS = {"title", "text", "contents", "passage", "name", "asin", "description"}

_loading = threading.Lock()


@dataclass(frozen=True)
class Corpus(Generic[T]):
    items: list[T]
    index: Bm25Index

    @cached_property
    def by_key(self) -> dict[Any, T]:
        """The items by their `key` attribute. Of two with one key, the first is kept."""
        items: list[Any] = self.items
        return {item.key: item for item in reversed(items)}

    def search(self, query: str, count: int) -> list[T]:
        return [self.items[i] for i in self.index.search(query, count)]


def load_corpus(
    path: Path, read: Callable[[Row], T], keep: Callable[[list[T]], list[T]] = list
) -> Corpus[T]:
    """Read a file and index the items that `keep` returns, each by its `str`. It is cached."""
    with _loading:
        return _load(path, read, keep, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=4)
def _load(
    path: Path, read: Callable[[Row], T], keep: Callable[[list[T]], list[T]], changed: int
) -> Corpus[T]:
    items = []
    for where, row in open_splits(path, HEADERS, use="train")[0]:
        try:
            items.append(read(row))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{where}: {error}.") from error
    if not items:
        raise InputError(f"{path} has no rows.")
    if not (items := keep(items)):
        raise InputError(f"{path} has no row that this environment can use.")
    return Corpus(items, Bm25Index([str(item) for item in items]))
