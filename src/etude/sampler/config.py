"""The `[sampler]` table."""

from pydantic import Field

from etude.core.settings import Settings


class SamplerConfig(Settings):
    cache_gb: float | None = Field(None, gt=0)
    """Memory for keys and values. By default 0.5, or more if one context needs it; a fifth of
    the free memory on CUDA."""
    max_batch: int = Field(256, ge=1)
    """Replies being written at once. An unshared model takes at most 8."""
