"""The `[algorithm]` table."""

from typing import Literal

from pydantic import Field

from etude.core.settings import Settings


class AlgorithmConfig(Settings):
    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    divide_by_std: bool = True
    """Divide a group's centred rewards by their population standard deviation."""
    clip: float = Field(0.2, gt=0)
    """A token has no gradient once its probability ratio has moved this far its advantage's way."""
    kl: float = Field(0.0, ge=0)
    """The weight of a KL penalty (k3) towards the model that the run began with."""
