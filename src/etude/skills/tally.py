"""What a stream adds up to: the four parts of the curator's reward, and its other figures."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from etude.skills.config import SkillsConfig

COUNTED = {"inserts": "insert_skill", "updates": "update_skill", "deletes": "delete_skill"}


@dataclass
class Tally:
    solved: list[bool] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """The executor's turns at each task."""
    edits: list[dict[str, Any]] = field(default_factory=list)
    judged: list[float] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """After each turn of the curator's: the library's tokens, and those of its input."""

    def parts(self) -> dict[str, float]:
        """A curator that makes no call has no valid one, and writes nothing worth a score."""
        return {
            "success": _mean(self.solved[1:]),
            "valid": _mean(["error" not in edit for edit in self.edits]),
            "judge": _mean(self.judged),
            "compression": _mean([1 - held / read for held, read in self.sizes]),
        }

    def reward(self, config: SkillsConfig) -> float:
        """Only solved tasks pay. Invalid calls and a large library cost, and silence is free."""
        parts = self.parts()
        invalid = _mean(["error" in edit for edit in self.edits])
        size = _mean([held / read for held, read in self.sizes])
        earned = parts["success"] * (config.success_weight + config.judge_weight * parts["judge"])
        return earned - config.valid_weight * invalid - config.compression_weight * size

    def figures(self) -> dict[str, float]:
        made = Counter(edit["tool"] for edit in self.edits if "error" not in edit)
        return {name: made[tool] for name, tool in COUNTED.items()} | {
            "invalid_calls": len(self.edits) - made.total(),
            "first_success": _mean(self.solved[:1]),
            "executor_steps": _mean(self.steps),
            "library_tokens": self.sizes[-1][0] if self.sizes else 0,
        }


def _mean(values: list[Any]) -> float:
    return fmean(values) if values else 0.0
