"""What the service asks of a model's process. This side of it needs no torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from etude.chat.openai import ChatRequest
from etude.core.engines import SamplingParams
from etude.model.source import Source
from etude.service.config import ServiceConfig


@dataclass(frozen=True)
class HostWork:
    base: Source
    config: ServiceConfig
    socket: Path

    def __call__(self) -> None:
        import_module("etude.service.models.host").serve(self)


def id_of(base: Source) -> str:
    return "model-" + hashlib.sha256(f"{base.name}@{base.revision}".encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Trained:
    """An adapter in training."""

    folder: Path
    """Where it lies while it is not in memory."""
    changes: int


@dataclass(frozen=True)
class Draws:
    adapter: Path | None
    count: int
    sampling: SamplingParams
    """A `max_tokens` of -1 is all that there is room for."""
    seed: int


@dataclass(frozen=True)
class Completion:
    draws: Draws
    prompts: Sequence[str | list[int]] | ChatRequest
    logprobs: bool
    echo: bool
    stream: int | None
    """The number by which pieces are sent back, as they are written."""


def clamp_temperature(temperature: float) -> float:
    """One so low that logits would overflow is greedy."""
    return temperature if temperature > 1e-5 else 0.0


Scored = tuple[float | None, list[tuple[int, float]]]
"""A prompt token's log-prob, and the likeliest tokens in its place. The first has neither."""
