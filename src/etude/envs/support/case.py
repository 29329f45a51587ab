"""The columns of a support task."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from etude import Task


class GoldCall(BaseModel):
    name: str
    arguments: dict[str, Any]


class SupportCase(BaseModel):
    """What the customer wants and says, and what a right ending looks like."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    request: str
    """The customer's first message. The agent is shown no other column."""
    details: dict[str, str] = {}
    """What the customer reveals when asked for it by name."""
    confirm: str = "Yes, if that is what I asked for."
    """The customer's answer when asked to confirm."""
    insist: str = "Please, can you make an exception?"
    """The customer's answer to the first refusal."""
    actions: list[GoldCall] = []
    """The gold tool calls."""
    tell: list[str] = []
    """Facts that the customer must be told."""
    withhold: list[str] = []
    """Facts that the customer must not be told."""
    kind: str | None = None
    """A label to report the reward by."""

    @classmethod
    def of(cls, task: Task) -> "SupportCase":
        filled = {name.lower(): cell for name, cell in task.items() if cell not in (None, "")}
        try:
            return cls.model_validate(filled)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"task {task.id}, column {fault['loc'][0]}: {fault['msg']}") from None

    @field_validator("details", "actions", "tell", "withhold", mode="before")
    @classmethod
    def _from_json(cls, cell: Any) -> Any:
        return json.loads(cell) if isinstance(cell, str) else cell

    @property
    def known(self) -> str:
        """All that the customer may say of their own accord."""
        return " ".join([self.request, self.confirm, self.insist, *self.details.values()])
