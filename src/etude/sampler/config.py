"""The `[sampler]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.core.settings import Refers, Settings

STARTED = ("venv", "vllm_args", "gpus")


class SamplerConfig(Settings):
    backend: Literal["builtin", "vllm"] = "builtin"
    """What samples `[model]`. Other policies always use the built-in one."""
    cache_gb: float | None = Field(None, gt=0)
    """Memory for keys and values. By default 0.5, or more if one context needs it; on CUDA,
    what the learner leaves."""
    max_batch: int = Field(256, ge=1)
    """Replies being written at once. An unshared model takes at most 8."""
    venv: Annotated[str | None, Refers.PATH] = None
    """The virtual environment that has vLLM. By default, Etude's own."""
    vllm_args: list[str] = []
    """More arguments for the vLLM server that Etude starts."""
    gpus: int = Field(1, ge=1)
    """GPUs for each vLLM server: its tensor parallelism."""
    base_url: str | None = Field(None, pattern=r"^https?://[^\s@]+$")
    """An existing vLLM server to use. Etude replaces its weights."""
    api_key_env: str | None = None
    """The environment variable that holds that server's key."""

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        changed = {key for key, value in self if value != type(self).model_fields[key].default}
        for key in (
            changed & {*STARTED, "base_url", "api_key_env"} if self.backend != "vllm" else ()
        ):
            raise ValueError(f"sampler.{key} needs sampler.backend = 'vllm'.")
        for key in changed & ({*STARTED} if self.base_url else {"api_key_env"}):
            raise ValueError(
                f"sampler.{key} has no effect with{'out' * (not self.base_url)} sampler.base_url."
            )
        return self
