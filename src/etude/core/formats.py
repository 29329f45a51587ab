"""What a reply can be held to: an output format, and the markup that may stand around it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from etude.core.errors import EtudeError


class FormatFailed(EtudeError):
    """A reply could not be held to its format. Other requests go on."""


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "choice"]
    text: str
    """The regex, or the schema or the list of choices as JSON."""

    @classmethod
    def of(cls, json_schema: Any = None, regex: Any = None, choice: Any = None) -> Self | None:
        """The one that is given, if any. Raises ValueError if it has the wrong shape."""
        if sum(value is not None for value in (json_schema, regex, choice)) > 1:
            raise ValueError("a reply has one format: a JSON schema, a regex or a choice")
        if json_schema is not None:
            return cls("json_schema", _schema_text(json_schema))
        if regex is not None:
            if not (isinstance(regex, str) and regex):
                raise ValueError("a regex must be text, and not empty")
            return cls("regex", regex)
        if choice is not None:
            is_list = isinstance(choice, list | tuple) and len(choice) > 0
            if not (is_list and all(isinstance(text, str) and text for text in choice)):
                raise ValueError("a choice must be a list of texts, none of them empty")
            return cls("choice", json.dumps(choice))
        return None


def _schema_text(schema: Any) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return json.dumps(dict(schema), allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON ({error})") from None
    raise ValueError(
        "a JSON schema must be an object, such as a pydantic class's model_json_schema()"
    )


@dataclass(frozen=True)
class Tag:
    text: str = ""
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class ReplyMarkup:
    """How a model sets its thought and its calls apart from its answer. A template fills it in."""

    opening: Tag = Tag()
    """Of a thought. Empty if the reply has none."""
    blanks_first: bool = False
    """Whether blank lines may come before a thought, as GLM writes one."""
    closing: Tag = Tag()
    forced: tuple[int, ...] = ()
    """What ends a thought that has spent its budget."""
    resuming: Tag = Tag()
    """What must follow a thought."""
    answer: Tag = Tag()
    """What an answer begins with, where it has a header."""
    calls: tuple[Tag, ...] = ()
    """What a tool call may begin with, if the reply may be one."""
    begun: Tag = Tag()
    """The start of the reply that the prompt holds: an opened thought, or a prefill."""
