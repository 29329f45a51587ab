"""Environments that the tests serve, and also play locally."""

import os
from pathlib import Path

import PIL.Image

import etude


class Shop(etude.Env):
    roles = ("buyer", "seller")

    def reset(self, task):
        self.task = task
        return etude.Step(["Buy this: ", PIL.Image.new("RGB", (4, 4), task["colour"])])

    def tools(self):
        return [self.price]

    def price(self, count: int) -> int:
        """What some cost."""
        return 3 * count

    def step(self, action):
        if action.text == "fail":
            raise KeyError("no stock")
        if action.role == "buyer":
            return etude.Step(
                f"Offer: {action.text}", 0.25, next_role="seller", info={"raw": action.raw}
            )
        return etude.Step(
            "Sold.",
            None if action.text == "?" else 1.0,
            True,
            rewards={"buyer": -1},
            metrics={"sold": 1},
        )


class Ranked(etude.Env):
    asks = ("judge",)

    async def step(self, action):
        verdict = await self.ask("judge", action.text, max_tokens=2)
        return etude.Step(done=True, info={"verdict": verdict})

    async def score_group(self, episodes, task):
        await self.ask("judge", "Rank them.")
        return [sorted(e.reply for e in episodes).index(episode.reply) for episode in episodes]


class Marks(etude.Env):
    """It never ends, and leaves a mark when it is closed."""

    def reset(self, task):
        self.mark = Path(task["mark"])
        return "Go."

    def step(self, action):
        if action.text == "crash":
            os._exit(1)
        return etude.Step("More.", 1.0)

    def close(self):
        self.mark.touch()


async def summariser(task, episode):
    first = await episode.reply(task.prompt)
    await episode.reply("Be a user.", role="user")
    await episode.reply(f"In short: {first['content']}")
    return len(first["content"])
