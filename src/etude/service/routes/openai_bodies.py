"""OpenAI's requests. What cannot be honoured is refused by name, never ignored."""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from etude.core.engines import SamplingParams
from etude.service.models.requests import Draws, clamp_temperature
from etude.service.tinker.bodies import Id, Stop, Tokens

Length = Annotated[int, Field(ge=1, lt=1 << 31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Off = Annotated[float, Field(ge=0, le=0)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionOptions(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    model: Id
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1, ge=0, le=1e3)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    frequency_penalty: Off = 0
    presence_penalty: Off = 0
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    def draws(self, adapter: Path | None, most: int, top_logprobs: int) -> Draws:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        shape = clamp_temperature(self.temperature), max(self.top_k, 0), self.top_p
        seed = secrets.randbits(62) if self.seed is None else self.seed
        return Draws(
            adapter, self.n, SamplingParams(most, *shape, stop, frozenset(), top_logprobs), seed
        )


class ChatBody(CompletionOptions):
    """`ChatRequest` reads the messages and tools, and refuses what else it does not know."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    min_p: Off = 0
    repetition_penalty: float = Field(1, ge=1, le=1)


class TextBody(CompletionOptions):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(max_length=1024)]
    max_tokens: int = Field(16, ge=0, lt=1 << 31)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        return (
            list(given)
            if given and not isinstance(given, str) and not isinstance(given[0], int)
            else [given]
        )
