"""The `[rollout]` table."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.core.formats import OutputFormat
from etude.core.settings import OPERATIONAL, Settings
from etude.sampler.format_check import check_format

DEFAULT_CONTEXT = 4096
NUCLEUS_LIMIT = 512
FORMAT_KEYS = ("json_schema", "regex", "choice")


class RolloutConfig(Settings):
    tasks_per_step: int = Field(4, ge=1)
    """Tasks in one step. For `sft` they are examples, and the default is 16."""
    group_size: int = Field(8, ge=1)
    """Episodes of each task."""
    max_tokens: int = Field(128, ge=1)
    """The longest reply."""
    max_turns: int = Field(8, ge=1)
    """Replies that one role may give, tool calls included. The episode is then truncated."""
    max_context: int | None = Field(None, ge=2)
    """The longest conversation, in tokens. By default the model's limit, up to 4,096 unless SFT."""
    on_truncation: Literal["keep", "zero", "unscored"] = "keep"
    """What a truncated training episode earns: what the environment gave it, 0, or no score."""
    solved: float = 1.0
    """The reward that solves a task: for pass@k, a curriculum's pools and a curator's streams."""
    temperature: float = Field(1.0, gt=0)
    """Used by the sampler and the learner alike."""
    top_k: int = Field(0, ge=0, le=4096)
    """Sample among the k likeliest tokens, and train on that policy. 0 is all, or 512 with
    `top_p`."""
    top_p: float = Field(1.0, gt=0, le=1)
    """The same, among the likeliest tokens that hold this much probability."""
    router_replay: bool | None = None
    """Train a mixture of experts on the experts that its sampler chose. By default, wherever the
    sampler can report them."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """A reply also ends with the token that completes one of these strings."""
    json_schema: str | None = None
    """Hold each answer to this JSON schema, which is a table or JSON text."""
    regex: str | None = None
    """Hold each answer to this regular expression."""
    choice: list[str] | None = None
    """Hold each answer to one of these texts."""
    thinking_budget: int | None = Field(None, ge=0)
    """Tokens after which a thought is closed by force. The forced tokens are not trained."""
    max_staleness: int = Field(0, ge=0)
    """How many steps old a trained token may be. Above 0, sampling goes on during learning."""
    concurrency: Annotated[int, OPERATIONAL] = Field(512, ge=1)
    """Episodes in flight at once. A group that is larger is still played whole."""
    workers: Annotated[int, OPERATIONAL] = Field(0, ge=0, le=256)
    """Processes on this machine that play episodes. With 0 they are played in the trainer's."""
    timeout: Annotated[float, OPERATIONAL] = Field(300.0, gt=0)
    """Seconds that one call of an environment, a tool or a hosted model may take. The episode is
    then unscored."""

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_text(cls, schema: Any) -> Any:
        """As text, it keeps the order of its properties wherever a recipe is stored."""
        return json.dumps(schema, default=str) if isinstance(schema, dict) else schema

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        keys = [f"rollout.{key}" for key in FORMAT_KEYS if getattr(self, key) is not None]
        try:
            if self.format:
                check_format(self.format)
        except ValueError as error:
            raise ValueError(f"{' and '.join(keys)} cannot be used: {error}.") from None
        if self.thinking_budget is not None and self.thinking_budget >= self.max_tokens:
            raise ValueError(
                f"rollout.thinking_budget = {self.thinking_budget} leaves no room for an answer "
                f"in rollout.max_tokens = {self.max_tokens}."
            )
        return self

    @model_validator(mode="after")
    def _leaves_a_choice(self) -> Self:
        if self.top_k == 1:
            raise ValueError("rollout.top_k = 1 leaves no choice, so nothing would be learnt.")
        return self

    @property
    def format(self) -> OutputFormat | None:
        return OutputFormat.of(self.json_schema, self.regex, self.choice)

    @property
    def max_candidates(self) -> int:
        """The top-k that is applied. Each token's candidates are kept, so top-p has a limit too."""
        if self.top_k or self.top_p == 1:
            return self.top_k
        return NUCLEUS_LIMIT
