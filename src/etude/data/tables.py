"""Rows from CSV and TSV files, and finding the header of any table. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from etude.core.errors import InputError
from etude.data import limits
from etude.data.cells import plain
from etude.data.encoding import read_text

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
"""A header is looked for in this many rows that are not blank."""

Lines = Iterable[tuple[int, list[str]]]


def read_delimited(
    path: Path, words: set[str], encoding: str | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    text = read_text(path, encoding)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's own hint
        text, candidates = text[declared.end() - 1 :], declared[1]
    else:
        candidates = "\t" + DELIMITERS if ".tsv" in path.name.lower() else DELIMITERS
    delimiter = max(candidates, key=lambda d: _fit(text[: 1 << 16], d, words))
    try:
        lines = list(_split(text, delimiter, path, csv.QUOTE_MINIMAL))
    except InputError:
        if delimiter != "\t":
            raise
        # Most programs write tab-separated text with no quoting, so a quote mark is just a mark.
        lines = list(_split(text, delimiter, path, csv.QUOTE_NONE))
    return table_rows(lines, words, f"{path}, line")


def table_rows(lines: Lines, words: set[str], where: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows under the header. Titles above it, blank rows and repeats of it are passed over."""
    filled = (line for line in lines if any(cell.strip() for cell in line[1]))
    top = list(itertools.islice(filled, HEADER_WITHIN))
    if not top:
        return
    start = find_header([cells for _, cells in top], words)
    header_number, header = top[start]
    names = [cell.strip() for cell in header]
    seen = [plain(name) for name in names if name]
    if repeated := next((name for name in seen if seen.count(name) > 1), None):
        raise InputError(f"{where} {header_number}: two columns are called {repeated!r}.")
    width = max(i for i, name in enumerate(names) if name) + 1
    for number, cells in itertools.chain(top[start + 1 :], filled):
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{where} {number} has more cells than the header's {width}. Put quotes around "
                "text that holds the separator, or give the extra column a name."
            )
        if [cell.strip("\ufeff ") for cell in cells] != names:
            padded = itertools.chain(cells, itertools.repeat(""))
            row = zip(names, padded, strict=False)
            yield f"{where} {number}", {name: cell for name, cell in row if name}


def find_header(rows: list[list[str]], words: set[str]) -> int:
    """The first row with the most usual column names; failing any, the first of the usual width."""
    known = [known_names(cells, words) for cells in rows]
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    usual = max(widths, key=lambda width: (widths.count(width), width))
    first_full = next(i for i, width in enumerate(widths) if width >= usual)
    best = known.index(max(known))
    # One usual word further down is a cell's text, not a header.
    return best if known[best] > 1 or (known[best] and best <= first_full) else first_full


def known_names(cells: list[str], words: set[str]) -> int:
    return len({plain(cell) for cell in cells if len(cell) < 100} & words)


def _fit(sample: str, delimiter: str, words: set[str]) -> tuple[int, int]:
    """How well a delimiter suits: the usual names that it uncovers, then the header's width."""
    rows = (row for row in csv.reader(io.StringIO(sample), delimiter=delimiter) if any(row))
    top = list(itertools.islice(rows, HEADER_WITHIN))
    if not top:
        return 0, 0
    header = top[find_header(top, words)]
    return known_names(header, words), len(header)


def _split(text: str, delimiter: str, path: Path, quoting: int) -> Lines:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    # `a, "b, c"`: where the header has a space after each separator, the rows have one too.
    head = next((line for line in io.StringIO(text) if delimiter in line), "")
    spaced = head.count(delimiter + " ") == head.count(delimiter) > 0
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=spaced,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_long(f"{path}, line {number}") from error
        raise InputError(
            f"{path}, line {number}: a quoted cell is not closed properly ({error}). "
            'Inside quotes, write a quote mark twice: "".'
        ) from error
