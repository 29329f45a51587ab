"""The code in a reply."""

import re
import textwrap
from collections.abc import Collection

FENCE = re.compile(
    r"(?<!`)(`{3,})[ \t]*(?:([\w+#.-]*)[ \t]*\r?\n|(sql|python)[ \t])?(.*?)(?:(?<!`)\1(?!`)|\Z)",
    re.S | re.I,
)


def fenced(reply: str, languages: Collection[str], indented: bool = False) -> list[str]:
    """The blocks that are marked as one of `languages`; if there are none, the unmarked ones."""
    blocks: dict[bool, list[str]] = {True: [], False: []}
    for _, mark, inline_mark, code in FENCE.findall(reply):
        language = (mark or inline_mark).lower()
        if code.strip() and (not language or language in languages):
            blocks[bool(language)].append(code if indented else textwrap.dedent(code))
    return blocks[True] or blocks[False]
