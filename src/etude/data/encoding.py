"""The text of a file, whichever encoding it was saved in."""

import gzip
import logging
import zlib
from pathlib import Path

import chardet

from etude.core.errors import InputError
from etude.data import limits

log = logging.getLogger(__name__)

# What editors and spreadsheets save. chardet's other candidates include UTF-7, HZ, ISO-2022 and
# EBCDIC, which it can find in plain ASCII, and rare code pages that win on a few accents.
CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004", "mac-roman"),
)
REMEDY = "Save it as UTF-8 or, for a task file, set env.encoding."


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with any line ends turned into newlines. A `.gz` file is unpacked."""
    data = _read_bytes(path)
    detected = None if encoding else _detect(data)
    # chardet names no encoding where over 1% of the bytes are controls, such as ESC or Ctrl-Z.
    encoding = encoding or detected or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise InputError(
            f"{path} is damaged, or not text in {encoding} ({error}). {REMEDY}"
        ) from error
    text = text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line} holds a NUL byte: it is damaged, or not a text file."
        )
    if detected and not detected.lower().startswith("utf") and not text.isascii():
        at = next(i for i, character in enumerate(text) if not character.isascii())
        sample = text[max(at - 20, 0) : at + 20]
        log.warning(
            "%s is not UTF-8. It is read as %s, as in %r. Is that wrong? %s",
            path,
            detected,
            sample,
            REMEDY,
        )
    return text


def _detect(data: bytes) -> str | None:
    data = data.replace(b"\r", b"\n")  # or a bare CR would count for more than the letters do
    found = chardet.detect(data, max_bytes=max(len(data), 1), include_encodings=CANDIDATES)
    return found["encoding"]


def _read_bytes(path: Path) -> bytes:
    try:
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            data = file.read(limits.MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}).") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    limits.check_size(len(data), f"{path}, unpacked,")
    return data
