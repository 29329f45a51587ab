"""Which episodes a list shows and in what order, and that as SQL over the index."""

from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, Field

SHOWN_DIGITS = 3
"""The page rounds a number to no fewer significant digits, and never so that it ends in 0."""


class Filter(BaseModel):
    """The query parameters of a list of episodes."""

    step: int | None = Field(None, ge=0, lt=1 << 50)
    kind: Literal["training", "evaluation"] | None = None
    task: str | None = Field(None, max_length=1000)
    least: float | None = Field(None, allow_inf_nan=False)
    most: float | None = Field(None, allow_inf_nan=False)
    unscored: bool = False
    role: str | None = Field(None, max_length=200)
    text: str | None = Field(None, max_length=200)
    sort: Literal["step", "task", "reward", "advantage"] = "step"
    ascending: bool = False
    before: int | None = Field(None, ge=0, lt=1 << 62)
    """Only ids below this. It keeps later pages still while a run adds episodes."""
    offset: int = Field(0, ge=0, lt=1 << 62)

    @property
    def newest_first(self) -> bool:
        return self.sort == "step" and not self.ascending

    def unpaged(self) -> "Filter":
        return self.model_copy(update={"before": None, "offset": 0})

    def where(self) -> str:
        """The SQL conditions for everything but the text search."""
        reward = self._column("reward")
        tests = {
            "instr(roles, char(10) || :role || char(10))": self.role,
            "place in (2 * :step, 2 * :step + 1)": self.step is not None,
            "place % 2 = (:kind = 'evaluation')": self.kind,
            "task = :task": self.task,
            f"{reward} >= :least": self.least is not None,
            f"{reward} <= :most": self.most is not None,
            f"{reward} is null": self.unscored,
            "id < :before": self.before is not None,
        }
        return " and ".join(["true", *(test for test, used in tests.items() if used)])

    def order(self) -> str:
        direction = "asc" if self.ascending else "desc"
        if self.sort == "step":
            return f"id {direction}"
        if self.sort == "task":  # numbers by their value
            return f"cast(task as integer) {direction}, task {direction}, id desc"
        return f"{self._column(self.sort)} {direction} nulls last, id desc"

    def values(self) -> dict[str, Any]:
        values = self.model_dump()
        if self.least is not None:
            values["least"] -= _rounding(self.least)
        if self.most is not None:
            values["most"] += _rounding(self.most)
        return values

    def _column(self, name: str) -> str:
        if not self.role:
            return name
        role_value = f"(select value from json_each({name}s) where key = :role)"
        return f"iif({name}s is null, {name}, {role_value})"


def _rounding(bound: float) -> float:
    """How far from `bound` a reward may be that the page shows as `bound`."""
    _, digits, exponent = Decimal(repr(bound)).normalize().as_tuple()
    noise = abs(bound) * 1e-12
    if len(digits) < SHOWN_DIGITS or int(exponent) > 0:
        return noise
    return 0.5 * 10.0 ** int(exponent) + noise
