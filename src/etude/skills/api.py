"""`etude.Skills`: a library for an agent in production."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.errors import InputError, RunError
from etude.core.paths import expanded
from etude.core.policy import ChatPolicy, ContextFull, Reply, ToolSchema
from etude.core.task import Message
from etude.model.config import ModelConfig
from etude.rollout.policies.endpoint import Endpoint
from etude.rollout.policies.scripted import Script
from etude.runs.recipes import validate
from etude.skills.briefing import as_prompt, fitting
from etude.skills.config import EMBEDDING, Retrieval, SkillsConfig
from etude.skills.curator import review
from etude.skills.folder import Folder
from etude.skills.logs import attempt_of
from etude.skills.search import Retriever
from etude.system.threads import run_apart

SECONDS = 300.0


class Skills(Folder):
    """A folder of skills, which is made at the first edit. `by` signs edits in its history."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        retrieval: Retrieval = "bm25",
        embedding: str = EMBEDDING,
        top: int = 5,
        characters: int = 8000,
        by: str = "",
    ) -> None:
        settings = {"curate": True, "retrieval": retrieval, "embedding": embedding, "top": top}
        self._config = validate(settings | {"characters": characters}, SkillsConfig)
        super().__init__(expanded(path), Retriever(self._config), by)

    def prompt(self, task: str, top: int | None = None) -> str:
        """The skills for a task, as text to put before it. Empty if none is found."""
        return as_prompt(fitting(self.search(task, top), self._config.characters))

    def learn(
        self,
        messages: Sequence[Any],
        reward: float | None = None,
        *,
        curator: Mapping[str, Any] | Callable[..., Any],
        max_tokens: int = 1024,
    ) -> list[dict[str, Any]]:
        """Let a curator read a conversation and edit the library. Returns its calls.

        Args:
            messages: In OpenAI's shape.
            reward: 1 or more if the task was solved; None if that is not known.
            curator: An endpoint's `name`, `base_url` and `api_key_env`, or a script.
            max_tokens: The curator's longest reply.
        """
        try:
            attempt = attempt_of({"messages": messages, "reward": reward})
        except ValueError as error:
            raise InputError(f"The conversation cannot be read: {error}.") from error

        async def learn() -> list[dict[str, Any]]:
            policy = _policy(curator)

            async def ask(messages: list[Message], tools: Sequence[ToolSchema]) -> Reply:
                return await policy.chat(tools).reply(messages, SamplingParams(max_tokens, 0.0), 0)

            try:
                reviews = await review(self, attempt, ask, self._config)
            except ContextFull as error:
                raise RunError(f"For the curator, {error}.") from error
            finally:
                if isinstance(policy, Endpoint):
                    await policy.close()
            return [edit for turn in reviews for edit in turn.edits]

        return run_apart(learn())


def _policy(curator: Mapping[str, Any] | Callable[..., Any]) -> ChatPolicy:
    if callable(curator):
        return Script(curator, SECONDS)
    model = validate(curator, ModelConfig) if isinstance(curator, Mapping) else None
    if model is None or not model.base_url:
        raise InputError(
            "curator must be a function, or an endpoint as in {'name': ..., 'base_url': ...}. "
            "`etude skills learn` runs a local model."
        )
    return Endpoint(model.name, model.base_url, model.api_key_env, model.retries, 1, SECONDS)
