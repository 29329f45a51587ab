"""Text for people: making a model's or a file's text safe to show, and progress messages."""

import logging
import re

progress_log = logging.getLogger("etude.progress")
"""Says what a long wait is for. A run's display shows it, and elsewhere it is a notice."""
progress_log.setLevel(logging.INFO)

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

BYTES_PER_TOKEN = 4
"""A guess, for when no tokenizer is at hand."""


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def cell(text: str) -> str:
    """The text for a CSV file, in which a spreadsheet would run what begins like a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text
