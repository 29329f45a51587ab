"""How large and how deep a task file may be. Input past a limit is refused before it is parsed."""

from typing import Any

from etude.core.errors import InputError

MAX_FILE_BYTES = 1 << 30
"""For a spreadsheet or a Parquet file, this is also the most that it may unpack to."""
MAX_ROW_CHARACTERS = 16 << 20
MAX_TASK_CHARACTERS = 512 << 20
"""For a task's row, which may hold a programming problem's tests."""
MAX_ROWS = 5_000_000
MAX_DEPTH = 32


def check_size(size: int, where: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{where} is {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES >> 30} GiB. "
            "Split it into a folder of smaller files."
        )


def too_many_rows(where: str) -> InputError:
    return InputError(f"{where} has over {MAX_ROWS:,} rows, which is the limit. Use a sample.")


def too_long(where: str, most: int = MAX_ROW_CHARACTERS) -> InputError:
    return InputError(f"{where} is over the limit of {most:,} characters a row.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.")


def check_row(row: Any, where: str, most: int = MAX_ROW_CHARACTERS) -> None:
    """Refuse a row that is too long or nested too deep."""
    level = [row]
    characters = 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list | tuple):
                inner += value
        if characters + len(inner) > most:
            raise too_long(where, most)
        if not inner:
            return
        level = inner
    raise too_deep(where)
