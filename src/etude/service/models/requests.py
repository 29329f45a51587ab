"""What the service sends to a model's process. Nothing here imports torch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.engines import SamplingParams
from etude.core.errors import InputError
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

    def __call__(self) -> dict[str, str]:
        return {"refusal": import_module("etude.service.models.host").serve(self)}


@dataclass(frozen=True)
class RequestLimits:
    """What a request to one model must stay within. Each check raises InputError."""

    context: int
    vocabulary: int
    request_tokens: int

    def check_sequence(self, tokens: Any, to_sample: int = 0) -> None:
        if not 0 < len(tokens) <= self.context - to_sample:
            more = f", with {to_sample:,} more to sample," if to_sample else ""
            raise InputError(
                f"A sequence of {len(tokens):,} tokens{more} is empty or over the limit of "
                f"{self.context:,}."
            )
        self.check_ids(np.asarray(tokens))

    def check_ids(self, ids: Any) -> None:
        if not 0 <= ids.min() <= ids.max() < self.vocabulary:
            raise InputError(f"Token ids must be from 0 to {self.vocabulary - 1:,}.")

    def check_total(self, tokens: int) -> None:
        if tokens > self.request_tokens:
            raise InputError(f"The request is over the limit of {self.request_tokens:,} tokens.")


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
