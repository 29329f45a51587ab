"""The `[learner]` table."""

from pydantic import Field

from etude.core.settings import Settings


class LearnerConfig(Settings):
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Distinct tokens in one backward pass. By default, what fits the device's memory."""
    activation_checkpointing: bool | None = None
    """Recompute layers on the way back. By default, only for episodes over `micro_batch_tokens`."""
