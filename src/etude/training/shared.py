"""What a recipe's episodes share, apart from local models: endpoints, sandboxes and so on."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etude.core import code
from etude.core.errors import InputError
from etude.core.policy import Policy
from etude.envs.private import task_files
from etude.rollout.commons import Commons
from etude.rollout.endpoint import Endpoint
from etude.rollout.scripted import Script
from etude.sandbox.pool import Sandboxes
from etude.training.config import Recipe


class Shared:
    def __init__(self, recipe: Recipe, *private: Path) -> None:
        seconds = recipe.rollout.timeout
        self._endpoints = {
            name: Endpoint(c.name, c.base_url, c.api_key_env, c.retries, c.concurrency, seconds)
            for name, c in recipe.models.items()
            if c.base_url
        }
        self.policies: dict[str, Policy] = {**self._endpoints}
        """Those with no local model."""
        for name, config in recipe.models.items():
            if config.script:
                self.policies[name] = Script(_function(config.script), seconds)
        self.sandboxes = Sandboxes(
            [*private, *task_files(recipe.env.each())], **dict(recipe.sandbox)
        )
        self.commons = Commons()

    async def close(self) -> None:
        await self.commons.close()
        await self.sandboxes.close()
        for endpoint in self._endpoints.values():
            await endpoint.close()


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = code.find(name)
    try:
        signature = inspect.signature(function)
        signature.bind([], **dict.fromkeys({"rng"} & signature.parameters.keys()))
    except (TypeError, ValueError):
        raise InputError(f"The script {name} must be a function of `messages`.") from None
    return function
