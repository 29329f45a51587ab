"""The base of every component's settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticKnownError

from etude.core.errors import suggest

OPERATIONAL = "operational"
"""Marks, in `Annotated`, a setting that may change when a run carries on."""
MOVABLE = "movable"
"""Marks too a path that may change, but may not come or go."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise PydanticKnownError("float_type")
        return value


def explain(error: ValidationError, known: dict[str, Any], prefix: str = "") -> str:
    """One line for each wrong setting. `known` holds the right names, nested as a recipe is."""
    lines = []
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key = prefix + ".".join(path)
        if problem["type"] == "extra_forbidden":
            siblings = known
            for part in path[:-1]:
                siblings = siblings.get(part) or siblings.get("*") or {}
            lines.append(f"Unknown setting {key}. {suggest(path[-1], siblings)}")
        elif problem["type"] == "missing":
            lines.append(f"{key} is not set.")
        elif problem["type"] == "value_error":
            lines.append(problem["msg"].removeprefix("Value error, "))
        else:
            lines.append(f"{key} = {problem['input']!r}: {problem['msg']}.")
    return "\n".join(lines)
