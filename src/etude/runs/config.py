"""The `[checkpoint]` and `[logging]` tables."""

from pydantic import Field

from etude.core.settings import Settings


class CheckpointConfig(Settings):
    every: int = Field(10, ge=0)
    """Also after the last step, on Ctrl-C, and at a best evaluation. 0 saves only then."""
    keep: int = Field(2, ge=1)
    """How many of the newest are kept, besides the best."""


class LoggingConfig(Settings):
    tensorboard: bool = False
    """Write TensorBoard events to the run's `tensorboard` folder."""
    wandb: str | None = Field(None, pattern=r"^([^/]+/)?[^/]+$")
    """Send the recipe and the metrics to this Weights & Biases `PROJECT` or `ENTITY/PROJECT`."""
