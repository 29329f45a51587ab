"""The code in a reply."""

import re
import textwrap
from typing import NamedTuple

FENCE = re.compile(r"(?P<before>[^`]*?)(?P<fence>`{3,}|(?<![^\s])~{3,})[ \t]*(?P<rest>.*)")
INLINE = re.compile(r"```(?:(sql|python)\s)?(.+?)```", re.I)


class CodeBlock(NamedTuple):
    language: str
    """In lower case; empty if it is not marked."""
    text: str

    @property
    def code(self) -> str:
        return textwrap.dedent(self.text)


def fenced(reply: str) -> list[CodeBlock]:
    """The last may be left open. Inside a block, only a fence that ends a line closes it."""
    blocks: list[CodeBlock] = []
    lines: list[str] = []
    fence = language = ""
    for line in reply.replace("\r\n", "\n").split("\n"):
        if fence and line.rstrip().endswith(fence):
            blocks.append(CodeBlock(language, "\n".join([*lines, line.rstrip().rstrip(fence[0])])))
            fence = ""
        elif fence:
            lines.append(line)
        elif inline := INLINE.findall(line):
            blocks += [CodeBlock(mark.lower(), text) for mark, text in inline]
        elif opening := FENCE.fullmatch(line):
            fence, rest = opening["fence"], opening["rest"].strip()
            is_mark = re.fullmatch(r"(?!select$|with$)[\w+#.-]*", rest, re.I)
            language, lines = (
                (rest.lower(), []) if is_mark else ("", [re.sub(r"(?i)^sql\s", "", rest)])
            )
    blocks += [CodeBlock(language, "\n".join(lines))] if fence else []
    return [block for block in blocks if block.text.strip()]


def unfenced(reply: str) -> str:
    """All that comes before any fence: a base model may write only the closing one."""
    return re.split(r"^\s*```", reply, maxsplit=1, flags=re.M)[0]
