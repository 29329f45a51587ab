"""One skill, as the text of a SKILL.md in the Agent Skills format."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import yaml

from etude.core.errors import InputError
from etude.data.retrieval import words

FILE = "SKILL.md"
NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
MAX_NAME, MAX_DESCRIPTION, MAX_BYTES = 64, 1024, 1 << 20
PARTS = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*(?:\n|\Z)(.*)", re.S | re.M)
DESCRIPTION = re.compile(r"^description[ \t]*:(.*\n(?:[ \t].*\n|\n)*)", re.M)
LINK = re.compile(r"\[\[([^][\n]{1,64})\]\]|\.\./([^/\s]{1,64})/SKILL\.md")
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
MAX_LIBYAML_CHARACTERS = 2000
"""libyaml is ten times quicker, but its recursion has no limit, so it gets only short texts."""


class BadEdit(InputError):
    """An edit was refused, and nothing was changed."""


@dataclass(frozen=True)
class Skill:
    """A skill's name, description and instructions."""

    name: str
    description: str
    content: str
    text: str = field(repr=False)
    """The whole file."""

    @classmethod
    def read(cls, name: str, text: str) -> "Skill":
        """Parse the SKILL.md of the folder `name`. Raises ValueError."""
        if not (parts := PARTS.match(text)):
            raise ValueError("it does not begin with front matter between two lines of ---")
        if not (description := _description(parts[1]).strip()):
            raise ValueError("its front matter has no description")
        return cls(name, description, parts[2].strip(), text)

    @classmethod
    def new(cls, name: str, content: str, description: str | None = None) -> "Skill":
        """Make a skill. The description is by default the content's first line."""
        if len(name) > MAX_NAME or not NAME.fullmatch(name):
            raise BadEdit(
                f"{name!a:.80} is not a skill's name: use 1 to {MAX_NAME} lowercase letters, "
                "digits and single hyphens."
            )
        content, description = _unwrapped(content, description)
        description = _first_line(content) if description is None else description
        return cls._written(name, _line("name", name), description, content)

    def changed(self, content: str | None, description: str | None) -> "Skill":
        """A copy with new content or a new description. Other front matter stays as written."""
        parts = PARTS.match(self.text)
        assert parts
        content, description = _unwrapped(self.content if content is None else content, description)
        if description is None:
            follows = _first_line(self.content) == self.description
            description = _first_line(content) if follows else self.description
        head = parts[1] if DESCRIPTION.search(parts[1]) else _line("name", self.name)
        is_unchanged = description == self.description and head == parts[1]
        return self._written(self.name, head, None if is_unchanged else description, content)

    @classmethod
    def _written(cls, name: str, head: str, description: str | None, content: str) -> "Skill":
        content = content.replace("\r\n", "\n").strip()
        if not content:
            raise BadEdit("A skill's content may not be empty.")
        if UNWRITABLE.search(content + (description or "").replace("\r\n", "\n")):
            raise BadEdit("A skill may not hold control characters.")
        if description is not None:
            description = " ".join(description.split())
            if not 0 < len(description) <= MAX_DESCRIPTION:
                raise BadEdit(f"A skill's description has 1 to {MAX_DESCRIPTION:,} characters.")
            line = _line("description", description)
            head, found = DESCRIPTION.subn(lambda _: line, head)
            if not found:
                head += line
        text = f"---\n{head}---\n\n{content}\n"
        if len(text.encode()) > MAX_BYTES:
            raise BadEdit(f"A skill may have at most {MAX_BYTES >> 20} MiB.")
        return cls.read(name, text)

    @cached_property
    def shown(self) -> str:
        """The text that a model reads: the description, unless repeated, and the content."""
        if self.content.lstrip("# ").startswith(self.description):
            return self.content
        return "\n".join(filter(None, [self.description, self.content]))

    @cached_property
    def words(self) -> list[str]:
        return words(f"{self.name} {self.shown}")

    @cached_property
    def links(self) -> list[str]:
        """The names of its sub-skills, written `[[name]]` or linked as `../name/SKILL.md`."""
        return list(dict.fromkeys(a or b for a, b in LINK.findall(self.content)))


def _line(key: str, value: str) -> str:
    """A line of front matter, quoted if a reader might take it for a number, a date or markup."""
    plain = yaml.safe_dump({key: value}, allow_unicode=True, width=1 << 20)
    is_plain = plain == f"{key}: {value}\n" and not value[0].isdigit() and "---" not in value
    quoted = json.dumps(value, ensure_ascii=False).replace("---", "--\\u002d")
    return plain if is_plain else f"{key}: {quoted}\n"


def _unwrapped(content: str, description: str | None) -> tuple[str, str | None]:
    """Split content that is a whole SKILL.md, as a model may well give it."""
    parts = PARTS.match(content.replace("\r\n", "\n"))
    if parts and (embedded := _description(parts[1])):
        return parts[2], description or embedded
    return content, description


def _first_line(content: str) -> str:
    lines = (line.lstrip("# ").strip() for line in content.split("\n") if "```" not in line)
    worded = next((line for line in lines if words(line)), content)
    return " ".join(worded.split())[:MAX_DESCRIPTION]


def _description(head: str) -> str:
    """Read the description, even from front matter that is not quite YAML, as is common."""
    found = DESCRIPTION.search(head)
    for text in (head, found[0] if found else ""):
        quick = len(text) < MAX_LIBYAML_CHARACTERS and hasattr(yaml, "CBaseLoader")
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            fields = yaml.load(text, yaml.CBaseLoader if quick else yaml.BaseLoader)
            if isinstance(fields, dict) and isinstance(fields.get("description"), str):
                return str(fields["description"])
    return " ".join(found[1].split()) if found else ""
