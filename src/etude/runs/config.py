"""The `[logging]` table."""

from pydantic import Field

from etude.core.settings import Settings


class LoggingConfig(Settings):
    tensorboard: bool = False
    """Write TensorBoard events to the run's `tensorboard` folder."""
    wandb: str | None = Field(None, pattern=r"^([^/]+/)?[^/]+$")
    """Send the recipe and the metrics to this Weights & Biases `PROJECT` or `ENTITY/PROJECT`."""
