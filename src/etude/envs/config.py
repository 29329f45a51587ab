"""The `[env]` table. Keys that are not listed here go to the environment itself."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from etude.core.settings import OPERATIONAL, Settings


class EnvConfig(Settings):
    model_config = ConfigDict(extra="allow")

    name: str
    """A built-in environment, or `file.py:Name`: an Env class or a reward function."""
    data: Annotated[str | None, OPERATIONAL] = None
    """A task file, a folder, or a hub data set as `OWNER/NAME[:CONFIG[:SPLIT]]`."""
    eval_data: Annotated[str | None, OPERATIONAL] = None
    """Tasks for evaluation. By default, the validation or test split of `data`, if it has one."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold this share of `data` out for evaluation, by a hash of each prompt."""
    columns: dict[Literal["prompt", "answer", "id"], str] = {}
    """The columns to read, where their names are not usual ones."""
    system_prompt: str | None = None
    """Replaces the system message. With several roles, it goes before each one's own."""

    @model_validator(mode="after")
    def _one_evaluation_set(self) -> Self:
        if self.eval_data and self.eval_fraction:
            raise ValueError("Set env.eval_data or env.eval_fraction, not both.")
        return self
