"""A task while it is read from its row, with a record of which columns have been used."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.core.policy import ToolSchema
from etude.core.task import Message
from etude.data.names import Row, find, key_of, plain

EVERY = "*"


@dataclass(frozen=True)
class EnvColumns:
    """What an environment does with a row by itself."""

    reads: frozenset[str] = frozenset()
    """The columns that it reads, as `plain` spells them, or EVERY."""
    opens: bool = True
    """Whether it can show them to the model. A reward function cannot."""
    shows_tools: bool = False
    """Whether the row's tools are offered for it."""

    def has(self, name: str) -> bool:
        return EVERY in self.reads or plain(name) in self.reads


@dataclass
class Draft:
    row: Row
    folder: Path
    """What the paths of its images are relative to."""
    env: EnvColumns
    prompt_key: str = ""
    """The prompt's column, as `plain` spells it."""
    prompt: str | list[Message] | None = None
    answer: Any = None
    history: list[Message] = field(default_factory=list)
    tools: list[ToolSchema] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._names = set(map(plain, self.row))

    def take(self, names: Iterable[str]) -> Any:
        """The first of these columns that is filled in, which then counts as used."""
        names = [n for n in names if plain(n) in self._names or "." in n]
        if (key := key_of(self.row, names)) is None:
            return None
        self.used.add(key)
        return find(self.row, names)

    def is_unused(self, name: str) -> bool:
        """Whether the column is filled in, and nothing has taken it."""
        if plain(name) not in self._names:
            return False
        key = key_of(self.row, [name])
        return key is not None and key not in self.used

    def is_free(self, name: str) -> bool:
        """Whether the column is unused, and is not the environment's own business.

        A column called `prompt` is whole if a reward function reads the others, as in TRL.
        """
        if not self.is_unused(name):
            return False
        return not (self.env.has(name) and (self.env.opens or self.prompt_key == "prompt"))

    def conversation(self) -> list[Message]:
        """The history and the prompt together, with the system message first."""
        if not isinstance(self.prompt, list):
            return [*self.history, {"role": "user", "content": self.prompt}]
        if self.prompt[0]["role"] == "system":
            return [self.prompt[0], *self.history, *self.prompt[1:]]
        return [*self.history, *self.prompt]
