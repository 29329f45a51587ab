"""Showing text that a model or a file supplied."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

BYTES_A_TOKEN = 4
"""A guess, for when no tokenizer is at hand."""


def printable(text: str) -> str:
    """With control characters spelled out, so that the text cannot drive a terminal."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run what begins like a formula."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
        else text
    )
