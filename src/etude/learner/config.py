"""The `[learner]` table."""

from typing import Self

from pydantic import Field, model_validator

from etude.core.settings import Settings


class LearnerConfig(Settings):
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Distinct tokens in one backward pass. By default, what fits the device's memory."""
    activation_checkpointing: bool | None = None
    """Recompute layers on the way back. By default, only where a pass would not fit otherwise."""
    activation_offload: bool = False
    """Recompute layers, and keep their inputs in the host's memory or, on a CPU, in a file."""

    @model_validator(mode="after")
    def _offload_recomputes(self) -> Self:
        if self.activation_offload and self.activation_checkpointing is False:
            raise ValueError("learner.activation_offload needs learner.activation_checkpointing.")
        return self
