"""Where rows come from: a file, a folder, a hub data set, or objects in memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, describe
from etude.core.paths import expanded
from etude.data import arrow, limits
from etude.data.json_rows import read_json
from etude.data.spreadsheets import read_workbook
from etude.data.tables import read_delimited

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Rows = Iterable[tuple[str, Any]]
"""Rows, each after the words that say where it is."""

TEXTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
ENDINGS = (*TEXTS, ".parquet", ".xlsx", *(f"{ending}.gz" for ending in TEXTS))
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.\[\]%+:-]+))?")
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


class Place(str):
    """Where a row is, and what its source knows about it."""

    folder = Path()
    """The file's folder, which the row's own paths are relative to."""
    unpad: Callable[[Any], Any] | None = None
    """For a row that Arrow has stored: gives it back without the nulls that Arrow added."""


def _padded(where: str, unpad: Callable[[Any], Any] | None) -> Place:
    place = Place(where)
    place.unpad = unpad
    return place


def _unpadder(schema: Any) -> Callable[[Any], Any] | None:
    kind = arrow.row_type(schema)
    return None if kind is None else partial(arrow.unpadded, kind=kind)


def is_hub_name(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not name.lower().endswith(ENDINGS)


def open_splits(
    data: Data, words: set[str], encoding: str | None = None
) -> tuple[Rows, Rows | None]:
    """The source's rows, and its evaluation rows if it keeps some apart. Both are read lazily."""
    if isinstance(data, Mapping):  # a datasets.DatasetDict, or the like
        return _pick({name: _in_memory(rows, f"split {name!r}") for name, rows in data.items()})
    if not isinstance(data, str | os.PathLike):
        return _in_memory(data, "the data"), None
    path = expanded(data)
    if path.is_dir():
        return _folder(path, words, encoding)
    if path.exists():
        return _file(path, words, encoding), None
    if isinstance(data, str) and is_hub_name(data):
        return open_splits(_hub(data), words, encoding)
    raise InputError(f"There is no file or folder at {path}.")


def _pick(splits: Mapping[str, Rows]) -> tuple[Rows, Rows | None]:
    if len(splits) == 1:
        return next(iter(splits.values())), None
    if "train" not in splits:
        raise InputError(f"The data has the splits {', '.join(splits)}, and no 'train'. Name one.")
    return splits["train"], next((splits[name] for name in EVAL_SPLITS if name in splits), None)


def _in_memory(rows: Any, name: str) -> Rows:
    unpad: Callable[[Any], Any] | None = None
    if hasattr(rows, "to_dict") and hasattr(rows, "iloc"):  # pandas iterates over column names
        records = rows.to_dict("records")
        if any(hasattr(cell, "flat") for record in records for cell in record.values()):
            unpad = arrow.without_nulls  # lists become arrays on their way out of Arrow
        rows = map(_without_arrays, records)
    elif (schema := getattr(getattr(rows, "features", None), "arrow_schema", None)) is not None:
        unpad = _unpadder(schema)
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise InputError(f"Expected rows in {name}, not a {type(rows).__name__}.")
    for number, row in enumerate(rows, 1):
        yield _padded(f"Row {number} of {name}", unpad), row


def _without_arrays(value: Any) -> Any:
    """pandas holds a cell's list as an array."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    value = value.tolist() if type(value).__module__ == "numpy" else value
    return list(map(_without_arrays, value)) if isinstance(value, list) else value


def _folder(folder: Path, words: set[str], encoding: str | None) -> tuple[Rows, Rows | None]:
    if (folder / "dataset_dict.json").exists() or (folder / "dataset_info.json").exists():
        import datasets

        if any(folder.rglob("*.arrow")):
            return open_splits(datasets.load_from_disk(str(folder)), words, encoding)
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and path.name.lower().endswith(ENDINGS)
        and not (path.suffix.lower() == ".gz" and path.with_suffix("").exists())
        and not any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"{folder} holds no task files ({', '.join(ENDINGS)}).")
    splits: dict[str, list[Path]] = {}
    for path in files:
        parts = re.split(r"[^a-z]+", str(path.relative_to(folder)).lower())
        split = next((name for name in ("train", *EVAL_SPLITS) if name in parts), "")
        splits.setdefault(split, []).append(path)
    if "train" not in splits:  # then whatever is not held out is for training
        splits = {name or "train": paths for name, paths in splits.items()}
    return _pick({name: _files(paths, words, encoding) for name, paths in splits.items()})


def _files(paths: list[Path], words: set[str], encoding: str | None) -> Rows:
    for path in paths:
        yield from _file(path, words, encoding)


def _file(path: Path, words: set[str], encoding: str | None) -> Rows:
    folder = path.parent
    for where, row in _rows(path, words, encoding):
        place = where if isinstance(where, Place) else Place(where)
        place.folder = folder
        yield place, row


def _rows(path: Path, words: set[str], encoding: str | None) -> Rows:
    limits.check_size(path.stat().st_size, str(path))
    name = path.name.lower()
    ending = Path(name.removesuffix(".gz") if name.endswith(ENDINGS) else name).suffix
    if ending in (".jsonl", ".ndjson", ".json"):
        return read_json(path, encoding)
    if ending in (".csv", ".tsv"):
        return read_delimited(path, words, encoding)
    if ending == ".xlsx":
        return read_workbook(path, words)
    if ending == ".parquet":
        return _parquet(path)
    raise InputError(f"{path} is not a kind of file that Etude reads: {', '.join(ENDINGS)}.")


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            if about.num_rows > limits.MAX_ROWS:
                raise limits.too_many_rows(str(path))
            unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            limits.check_size(unpacked, f"{path}, unpacked,")
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            unpad = _unpadder(file.schema_arrow)
            for number, row in enumerate(rows, 1):
                yield _padded(f"{path}, row {number}", unpad), row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}).") from error


def _hub(name: str) -> Any:
    """`OWNER/NAME[:CONFIG[:SPLIT]]`."""
    import datasets

    repository, config, split = [*name.split(":", 2), "", ""][:3]
    try:
        return datasets.load_dataset(repository, config or None, split=split or None)
    except Exception as error:  # the hub's client, its file system and datasets each have their own
        raise InputError(
            f"There is no file or folder at {name}, and it could not be loaded as a hub data set "
            f"({describe(error).splitlines()[0]})."
        ) from error
