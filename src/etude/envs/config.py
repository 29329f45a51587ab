"""The `[env]` table. Keys that are not listed here go to the environment itself."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from etude.core.settings import OPERATIONAL, Refers, Settings
from etude.skills.config import SkillsConfig

MIX = "mix"
Column = Literal["prompt", "answer", "id", "image", "context", "chosen", "rejected", "label"]


class McpServer(Settings):
    command: list[str] = []
    """A program and its arguments, for a server on standard input and output."""
    url: Annotated[str | None, OPERATIONAL] = Field(None, pattern=r"^https?://[^\s@]+$")
    token_env: Annotated[str | None, OPERATIONAL] = None
    pass_env: Annotated[list[str], OPERATIONAL] = []
    cwd: Annotated[str | None, OPERATIONAL, Refers.CODE_FOLDER] = None
    tools: list[str] | None = Field(None, min_length=1)
    shared: bool = False

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("An MCP server has a command or a url, and not both.")
        if (self.url and self.pass_env) or (self.command and self.token_env):
            raise ValueError("pass_env is for an MCP server's command, and token_env for its url.")
        return self


class RewardModelConfig(Settings):
    name: Annotated[str, Refers.MODEL] = Field(min_length=1)
    """A sequence classifier: a hub id, a model or peft adapter folder, or a run, as `RUN@best`."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    weight: float = 1.0
    """What its score is multiplied by. At 0 it is only logged."""
    label: str | int | None = None
    """The name or number of the label to reward, if the model has several."""
    input: Literal["auto", "chat", "text", "pair", "reply"] = "auto"
    """[What it reads](rewards.md#what-it-reads) of an episode."""
    output: Literal["auto", "logit", "probability"] = "auto"
    """`auto` is the logit of a model with one label, and else the label's probability."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest input, if that is to be less than the model's own limit."""
    truncate: bool = False
    """Cut the start of a longer episode's prompt, in place of leaving the episode unscored."""
    device: Annotated[str, OPERATIONAL] = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` takes CUDA, then MPS, then the CPU."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], OPERATIONAL] = "auto"
    """`auto` is bfloat16 on a CUDA device that has it, and float32 elsewhere."""


class JudgeConfig(Settings):
    criterion: str = Field(min_length=1)
    """What makes an episode good."""
    ranks: bool = False
    """Rank each group, in place of scoring each episode from 0 to 1."""
    both_orders: bool = False
    """Rank again in the reverse order, and take the mean."""
    weight: float = 1.0
    """What its score is multiplied by. At 0 it is only logged."""
    role: str = Field("judge", min_length=1)
    """The role whose policy is asked."""
    max_tokens: int = Field(512, ge=1)
    """The longest answer that it may give."""


class OneEnv(Settings):
    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Refers.CODE]
    """A built-in or installed environment, `mix`, `file.py:Name`, `module:Name` or `ws://...`."""
    data: Annotated[str | None, OPERATIONAL, Refers.DATA] = None
    """A task file, a folder, or a hub data set as `OWNER/NAME[:CONFIG[:SPLIT]]`."""
    eval_data: Annotated[str | None, OPERATIONAL, Refers.DATA] = None
    """Tasks for evaluation. By default, the validation or test split of `data`, if it has one."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold this share of `data` out for evaluation, by a hash of each prompt."""
    columns: dict[Column, str | list[str]] = {}
    """The columns to read, where their names are not usual ones. `""` reads none.

    `context` is one column or a list, which go before the prompt in place of the usual ones.
    """
    encoding: Annotated[str | None, OPERATIONAL] = None
    """The encoding of the task files, such as `cp1252`. By default it is detected."""
    system_prompt: str | None = None
    """Replaces the system message. With several roles, it goes before each one's own."""
    mcp: dict[str, McpServer] = {}
    """[MCP servers](adapters.md#mcp-servers) by name, whose tools are offered too."""
    reward_models: dict[str, RewardModelConfig] = {}
    """[Reward models](rewards.md#reward-models) by name, whose scores are added to the reward."""
    judges: dict[str, JudgeConfig] = {}
    """[Judges](rewards.md#judges) by name, whose scores or ranks are added to the reward."""
    skills: SkillsConfig = SkillsConfig()

    def uncurated(self) -> Self:
        """These settings with no curator: the environment that a curator's streams wrap."""
        update: dict[str, Any] = {"skills": SkillsConfig()} if self.skills.curate else {}
        if parts := getattr(self, "parts", None):
            update["parts"] = {name: part.uncurated() for name, part in parts.items()}
        return self.model_copy(update=update)

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        for field, name in self.columns.items():
            if field != "context" and not isinstance(name, str):
                raise ValueError(f"env.columns.{field} is one column. Put the others in `context`.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f"env.encoding = {self.encoding!r} is not an encoding, such as 'utf-8' or 'cp1252'."
            ) from None
        return self

    @model_validator(mode="after")
    def _each_score_has_its_own_name(self) -> Self:
        if both := self.reward_models.keys() & self.judges.keys():
            raise ValueError(f"A reward model and a judge are both called {both.pop()!r}.")
        return self

    @model_validator(mode="after")
    def _one_evaluation_set(self) -> Self:
        if self.eval_data and self.eval_fraction:
            raise ValueError("Set env.eval_data or env.eval_fraction, not both.")
        return self


class PartConfig(OneEnv):
    weight: float = Field(1.0, gt=0)
    """Its share of the tasks, against the other parts' weights."""


class EnvConfig(OneEnv):
    parts: dict[str, PartConfig] = {}
    """For `mix`: environments by name, each with these keys and a `weight` (by default 1)."""

    def each(self) -> list[OneEnv]:
        """The settings of each part of a mix, or these alone."""
        return [*self.parts.values()] or [self]

    @model_validator(mode="before")
    @classmethod
    def _a_part_may_be_named_by_its_key(cls, table: Any) -> Any:
        if isinstance(table, dict) and isinstance(parts := table.get("parts"), dict):
            named = {k: {"name": k} | v if isinstance(v, dict) else v for k, v in parts.items()}
            return table | {"parts": named}
        return table

    @model_validator(mode="after")
    def _only_a_mix_has_parts(self) -> Self:
        if (self.name == MIX) != bool(self.parts):
            raise ValueError(f"env.name = {MIX!r} and [env.parts.NAME] tables need each other.")
        if not self.parts:
            return self
        for key, value in self:
            if key not in ("name", "parts") and value not in (None, {}, SkillsConfig()):
                raise ValueError(f"A mix has no env.{key}. Set env.parts.NAME.{key}.")
        for name, part in self.parts.items():
            if part.name == MIX or not name or "/" in name:
                raise ValueError(f"env.parts.{name}: a part is not a mix, and its name has no '/'.")
        return self
