"""Real openenv servers: `python openenv_server.py KIND PORT SESSIONS`."""

import random
import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Word(Action):
    text: str


class Move(Action):
    x: int
    y: int


class Hint(Observation):
    hint: str


class Length(Environment):
    """Write a text of a hidden length, in two tries."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.length, self.tries = random.Random(seed).randrange(1, 6), 0
        return Hint(hint="Write.")

    def step(self, action, timeout_s=None, **kwargs):
        self.tries += 1
        off = (len(action.text) if isinstance(action, Word) else action.x + action.y) - self.length
        hint = "Shorter." if off > 0 else "Longer."
        return Hint(hint=hint, reward=1 / (1 + abs(off)), done=not off or self.tries == 2)


class Listed(Length):
    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 3, "test": 2}[split]

    def reset(self, seed=None, episode_id=None, split=None, index=None):
        super().reset(seed)
        return Hint(hint=f"Task {index} of {split}.")


class Echo(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__(server := FastMCP("echo"))

        @server.tool
        def echo(text: str) -> str:
            """Say it back."""
            return text.upper()

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation()

    async def step_async(self, action, timeout_s=None, **kwargs):
        observation = await super().step_async(action)
        observation.reward = 0.5 * isinstance(action, CallToolAction)
        return observation

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise NotImplementedError


KINDS = {
    "text": (Length, Word, Hint),
    "object": (Listed, Move, Hint),
    "tools": (Echo, CallToolAction, CallToolObservation),
}
app = create_app(*KINDS[sys.argv[1]], max_concurrent_envs=int(sys.argv[3]))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
