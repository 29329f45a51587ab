"""What the service sends to a model's process. Nothing here imports torch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from etude.core.engines import SamplingParams
from etude.model.source import Source
from etude.service.config import ServiceConfig

PromptLogprob = tuple[float | None, list[tuple[int, float]]]
"""A prompt token's log-prob, and the likeliest tokens in its place. The first token has neither."""


@dataclass(frozen=True)
class HostWork:
    """The work of a model's process: to load the model, and serve it on a socket."""

    base: Source
    config: ServiceConfig
    socket: Path

    def __call__(self) -> None:
        import_module("etude.service.models.host").serve(self)


@dataclass(frozen=True)
class AdapterRef:
    """Names an adapter in training, and the state that its client believes it to be in."""

    folder: Path
    """Where the adapter is stored while it is not in memory."""
    changes: int
    """How many requests have changed it."""


@dataclass(frozen=True)
class SampleSpec:
    """How to sample each prompt of a request, as either API states it."""

    adapter: Path | None
    count: int
    sampling: SamplingParams
    """A `max_tokens` of -1 is all that there is room for, and a `top_k` of -1 is no limit."""
    seed: int | None
