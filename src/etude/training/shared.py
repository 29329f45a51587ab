"""What a recipe's episodes share, apart from local models: endpoints, sandboxes and so on."""

from pathlib import Path

from etude.rollout.commons import Commons
from etude.rollout.endpoint import Endpoint
from etude.sandbox.pool import Sandboxes
from etude.training.config import Recipe


class Shared:
    def __init__(self, recipe: Recipe, *private: Path) -> None:
        seconds = recipe.rollout.timeout
        self.endpoints = {
            name: Endpoint(c.name, c.base_url, c.api_key_env, c.retries, c.requests, seconds)
            for name, c in recipe.models.items()
            if c.base_url
        }
        self.sandboxes = Sandboxes(private, **dict(recipe.sandbox))
        self.commons = Commons()

    async def close(self) -> None:
        await self.commons.close()
        await self.sandboxes.close()
        for endpoint in self.endpoints.values():
            await endpoint.close()
