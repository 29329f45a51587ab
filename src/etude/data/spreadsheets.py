"""Rows from an xlsx workbook. A cell becomes the text that was typed into it."""

import datetime
import io
import logging
import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from etude.core.errors import InputError
from etude.data import limits
from etude.data.splits import splits_named
from etude.data.tables import HEADER_WITHIN, find_header, known_names, table_rows

log = logging.getLogger(__name__)

STYLES = "xl/styles.xml"
"""The only place where openpyxl looks for them."""

Sheet = list[list[tuple[Any, str, Any]]]
"""Each cell's stored value, number format and formula."""


def read_workbook(path: Path, words: set[str]) -> dict[str, Iterator[tuple[str, dict[str, str]]]]:
    """The rows of each visible sheet that holds tasks, by title. A notice names the others."""
    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_size(
                sum(entry.file_size for entry in archive.infolist()), f"{path}, unpacked,"
            )
        sheets = _read_sheets(path)
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own
        raise InputError(f"{path} is not a readable xlsx workbook ({error}).") from error
    titles = _task_sheets(sheets, words)
    if others := [repr(title) for title in sheets if title not in titles]:
        log.warning("In %s, sheets with no task columns are not read: %s.", path, ", ".join(others))
    return {title: _rows(sheets[title], words, f"{path}, sheet {title!r}, row") for title in titles}


def _task_sheets(sheets: dict[str, Sheet], words: set[str]) -> list[str]:
    """The sheets with a usual column name; else those like the first, or named as a split."""
    headers = {title: _header(sheet, words) for title, sheet in sheets.items()}
    # A table to look things up in has ids too.
    if likely := [title for title in sheets if known_names(headers[title], words - {"id"})]:
        return likely
    model = next(filter(splits_named, sheets), next(iter(sheets), ""))
    return [title for title in sheets if splits_named(title) or headers[title] == headers[model]]


def _header(sheet: Sheet, words: set[str]) -> list[str]:
    filled = ([str(value) for value, _, _ in row if value is not None] for row in sheet)
    top = list(islice(filter(None, filled), HEADER_WITHIN))
    return top[find_header(top, words)]


def _rows(sheet: Sheet, words: set[str], where: str) -> Iterator[tuple[str, dict[str, str]]]:
    lines = (
        (number, [_text(*cell, where=f"{where} {number}") for cell in row])
        for number, row in enumerate(sheet, 1)
    )
    return table_rows(lines, words, where)


def _read_sheets(path: Path) -> dict[str, Sheet]:
    from openpyxl import load_workbook

    sheets = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        data = _with_plain_styles(path.read_bytes())
        values = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        formulas = load_workbook(io.BytesIO(data), read_only=True)
        for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
            for copy in (sheet, formula_sheet):
                copy.reset_dimensions()  # some programs store wrong ones
            rows = [
                [
                    (
                        cell.value,
                        _number_format(cell),
                        formula.value if _lost(cell, formula) else None,
                    )
                    for cell, formula in zip(*pair, strict=True)
                ]
                for pair in zip(sheet.iter_rows(), formula_sheet.iter_rows(), strict=True)
            ]
            if sheet.sheet_state == "visible" and any(v is not None for r in rows for v, _, _ in r):
                sheets[sheet.title] = rows
    return sheets


def _with_plain_styles(data: bytes) -> bytes:
    """The workbook with only its number formats as styles, under the name STYLES.

    Other programs keep styles under other names, and write fonts and fills that openpyxl refuses.
    """
    file = io.BytesIO(data)
    with zipfile.ZipFile(file, "a") as archive:
        names = [name.lstrip("/") for name in (*_linked_styles(archive), STYLES)]
        name = next((name for name in names if name in archive.namelist()), None)
        if name is None:
            return data
        original = ElementTree.fromstring(archive.read(name))
        styles = ElementTree.Element("styleSheet")
        styles.extend(original.findall("{*}numFmts"))
        formats = ElementTree.SubElement(styles, "cellXfs")
        for style in original.findall("{*}cellXfs/{*}xf"):
            ElementTree.SubElement(formats, "xf", numFmtId=style.get("numFmtId", "0"))
        archive.writestr(STYLES, ElementTree.tostring(styles))  # the last of one name is read
    return file.getvalue()


def _linked_styles(archive: zipfile.ZipFile) -> Iterator[str]:
    for name in archive.namelist():
        if name.endswith("_rels/workbook.xml.rels"):
            for link in ElementTree.fromstring(archive.read(name)):
                if link.get("Type", "").endswith("/styles"):
                    folder = name.partition("_rels/")[0]
                    yield posixpath.normpath(posixpath.join(folder, link.get("Target", "")))


def _number_format(cell: Any) -> str:
    try:
        return cell.number_format or ""
    except IndexError:  # it names a style that the workbook lacks
        return ""


def _lost(cell: Any, formula: Any) -> bool:
    """Whether a cell has an error, or a formula whose value was not saved."""
    unsaved = formula.data_type == "f" and cell.value is None and cell.data_type != "str"
    return bool(unsaved or cell.data_type == "e")


def _text(value: Any, style: str, lost: Any, where: str) -> str:
    if lost is not None:
        raise InputError(
            f"{where}: the cell {lost!r} has no value. Open the workbook in a spreadsheet program, "
            "mend it and save it, or store the cell as text."
        )
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, style)
    if isinstance(value, datetime.datetime):
        if "y" not in style.lower():
            raise InputError(
                f"{where}: a cell holds the date {value:%d %B}, which is what a spreadsheet makes "
                f"of {value.month}/{value.day} or {value.day}/{value.month}. Format the column "
                "as text, and type it again."
            )
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return value.isoformat() if "s" in style else f"{value.hour}:{value.minute:02}"
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _number(value: float, style: str) -> str:
    """A number with its zeros, percent sign or fraction as shown, but never rounded."""
    if re.search(r'"\s*%"|\\%', style):  # a sign that is only written, and multiplies nothing
        return f"{value:.15g}%"
    if "%" in style:
        return f"{value * 100:.13g}%"
    if "?/" in style:
        fraction = Fraction(value).limit_denominator(1000)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?", style):
        places = len(digits[2] or "")
        width = len(style) + 1 if value < 0 else len(style)
        shown = f"{value:0{width}.{places}f}"
        if float(shown) == value:
            return shown
    return str(value) if isinstance(value, int) else f"{value:.15g}"
