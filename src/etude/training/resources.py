"""Opening what a recipe's episodes share: endpoints, scripted policies and sandboxes."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.core.policy import ChatPolicy
from etude.envs.private import task_files
from etude.rollout.policies.endpoint import Endpoint
from etude.rollout.policies.scripted import Script
from etude.rollout.resources import SharedResources
from etude.sandbox.pool import Sandboxes
from etude.system import user_code
from etude.training.config import Recipe


class RunResources:
    def __init__(self, recipe: Recipe, *private: Path) -> None:
        seconds = recipe.rollout.timeout
        self._endpoints = {
            name: Endpoint(c.name, c.base_url, c.api_key_env, c.retries, c.concurrency, seconds)
            for name, c in recipe.models.items()
            if c.base_url
        }
        self.policies: dict[str, ChatPolicy] = {**self._endpoints}
        """The policies that have no local model."""
        for name, config in recipe.models.items():
            if config.script:
                self.policies[name] = Script(_function(config.script), seconds)
        self.sandboxes = Sandboxes(
            [*private, *task_files(recipe.env.each())], **dict(recipe.sandbox)
        )
        self.resources = SharedResources()

    async def close(self) -> None:
        await self.resources.close()
        await self.sandboxes.close()
        for endpoint in self._endpoints.values():
            await endpoint.close()


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = user_code.find(name)
    try:
        signature = inspect.signature(function)
        signature.bind([], **dict.fromkeys({"rng"} & signature.parameters.keys()))
    except (TypeError, ValueError):
        raise InputError(f"The script {name} must be a function of `messages`.") from None
    return function
