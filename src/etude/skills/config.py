"""The `[env.skills]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.core.settings import MOVABLE, OPERATIONAL, Refers, Settings

CURATOR, EXECUTOR, JUDGE = "curator", "executor", "judge"
WITHOUT_SKILLS = "without_skills"
"""The metric that holds an evaluation episode's reward when it is replayed with no skills."""
EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
Retrieval = Literal["bm25", "dense", "hybrid"]
SEARCH_KEYS = ("library", "retrieval", "embedding", "top", "characters")


class SkillsConfig(Settings):
    library: Annotated[str | None, OPERATIONAL, MOVABLE, Refers.FILE] = Field(None, min_length=1)
    """A folder of [skills](skills.md) to show the first role. It is only read."""
    retrieval: Retrieval = "bm25"
    """How skills, and similar tasks, are found."""
    embedding: Annotated[str, Refers.MODEL] = Field(EMBEDDING, min_length=1)
    """The sentence-transformers model for `dense` and `hybrid`."""
    top: int = Field(5, ge=1)
    """Skills found for a task, besides their sub-skills."""
    characters: int = Field(8000, ge=1)
    """The most text of skills that is shown at once. One that no longer fits is passed over."""
    curate: bool = False
    """[Train a curator](curation.md): an episode is a stream of tasks for a frozen executor."""
    group_by: str | None = None
    """The column that relates tasks: by its value, or by what its lists share. By default, tasks
    go by the similarity of their prompts."""
    stream: int = Field(10, ge=2)
    """About how many tasks a stream has."""
    stale: float = Field(0.0, ge=0, le=1)
    """The share of streams that open with a task of another group, whose skills then go stale."""
    executor_max_tokens: int | None = Field(None, ge=1)
    """The executor's longest reply. By default, `rollout.max_tokens`, which is the curator's."""
    executor_temperature: float = Field(0.0, ge=0)
    """The executor's temperature. 0 is greedy."""
    judge_max_tokens: int = Field(512, ge=1)
    """The judge's longest reply. One that thinks first needs more."""
    curator_prompt: str | None = None
    """Replaces the curator's system message."""
    trajectory_characters: int = Field(6000, ge=100)
    """The most of an attempt that the curator reads. Of a longer one it reads the two ends."""
    success_weight: float = Field(1.0, ge=0)
    """The reward for the share of tasks that are solved, after the first."""
    valid_weight: float = Field(1.0, ge=0)
    """The cost of the share of the curator's calls that are invalid."""
    judge_weight: float = Field(0.1, ge=0)
    """The reward for the role `judge`'s score of what is written, times the share solved. At 0 no
    judge is needed."""
    compression_weight: float = Field(0.05, ge=0)
    """The cost of the library's tokens / the curator's input tokens."""

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.library and self.curate:
            raise ValueError(
                "env.skills.curate begins each stream with an empty library, so env.skills.library "
                "cannot be set too. `etude skills learn` adds to a library."
            )
        if self.embedding != EMBEDDING and self.retrieval == "bm25":
            raise ValueError("env.skills.embedding needs retrieval = 'dense' or 'hybrid'.")
        if self.curate:
            return self
        for key, value in self:
            applies = self.library and key in SEARCH_KEYS
            if not applies and value != type(self).model_fields[key].default:
                needs = "library or curate" if key in SEARCH_KEYS else "curate = true"
                raise ValueError(f"env.skills.{key} needs env.skills.{needs}.")
        return self
