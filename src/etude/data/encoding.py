"""The text of a file, whichever encoding it was saved in."""

import codecs
import logging
import re
from pathlib import Path

from etude.core.errors import InputError

log = logging.getLogger(__name__)

MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")
NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}")
"""Four accented letters in a row: Cyrillic, Greek or an East Asian code page."""


def read_text(path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends turned into newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), None)
    head = data[:4096]
    if encoding is None and head.count(0) > len(head) / 10:  # UTF-16 with no mark
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = _windows_text(data, path) if encoding is None else ""
        if not text:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path}, line {line}: the text is not {encoding or 'utf-8'}, and its encoding "
                "cannot be told for sure. Save the file as UTF-8."
            ) from error
    text = text.lstrip("\ufeff").rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line} holds a NUL byte: it is damaged, or not a text file."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _windows_text(data: bytes, path: Path) -> str:
    """Empty if the bytes look like damaged UTF-8 or another code page, which would be misread."""
    stray = len(re.findall(rb"[\x80-\xff]", data))
    if 4 * len(UTF8_SEQUENCE.findall(data)) > stray or NOT_WESTERN.search(data):
        return ""
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return ""
    log.warning("%s is not UTF-8; reading it as Windows-1252.", path)
    return text
