"""Gymnasium environments that can be played in text."""

import re
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from etude.core.env import Action, Step
from etude.core.task import Task
from etude.envs.seeded import Count, Seeded, seed_of
from etude.system import user_code
from etude.system.files import to_json

MARKED = re.compile(r"\x1b\[(?:\d+;)*[1-9]\d*m([^\x1b]*)\x1b\[0m")
"""Text renderings mark the player and the goal only by colour."""


class Gymnasium(Seeded):
    """A Gymnasium environment with text or discrete actions."""

    def __init__(
        self,
        id: str,
        options: dict[str, Any] | None = None,
        instruction: str = "",
        actions: list[str] | None = None,
        train_tasks: Count = 1024,
        eval_tasks: Count = 128,
    ) -> None:
        super().__init__(train_tasks, eval_tasks)
        self.gym: Any = import_module("gymnasium")
        self.id, self.options, self.instruction = id, options or {}, instruction
        self.names = actions or []
        self.game: Any = None
        self.readable: list[bool] = []

    @property
    def version(self) -> str:  # type: ignore[override]
        return f"gymnasium {version('gymnasium')}{user_code.version_suffix(self.id)}"

    def validate(self, tasks: Sequence[Task]) -> None:
        try:
            self.reset(tasks[0])
        except self.gym.error.Error as error:
            raise ValueError(str(error)) from error
        self.close()

    def reset(self, task: Task) -> str:
        if user_code.split_name(self.id):
            self.game = user_code.cached(self.id)(**self.options)
        else:
            self.game = self.gym.make(self.id, **self.options)
        self.choices = self._choices(self.game.action_space)
        self.game.action_space.seed(seed_of(task))
        observation, _ = self.game.reset(seed=seed_of(task))
        offer = self.choices and f"Reply with one action: {', '.join(self.choices)}."
        parts = [self.instruction, task.prompt, offer, self._show(observation)]
        return "\n\n".join(part for part in parts if part and isinstance(part, str))

    def step(self, action: Action) -> Step:
        """Play the reply's action, or a random one if it names none.

        Under any fixed penalty, doing nothing could beat a game whose rewards are negative.
        """
        chosen, note = self._read(action.text), ""
        self.readable.append(chosen is not None)
        if chosen is None:
            chosen = self.game.action_space.sample()
            note = "That is no action, so one was drawn.\n\n"
        observation, reward, terminated, truncated, _ = self.game.step(chosen)
        metrics = {"valid_actions": sum(self.readable) / len(self.readable)}
        # The game's own time limit is an end like any other, which `on_truncation` leaves alone.
        done = bool(terminated or truncated)
        info = {"drawn": True} if note else {}
        return Step(note + self._show(observation), reward, done, metrics=metrics, info=info)

    def close(self) -> None:
        if self.game is not None:
            self.game.close()

    def _choices(self, space: Any) -> dict[str, int]:
        if isinstance(space, self.gym.spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            has_repeats = len({*map(str.lower, self.names)}) < len(self.names)
            if len(self.names) not in (0, space.n) or has_repeats:
                raise ValueError(f"env.actions must be {space.n} different names")
            return dict(zip(self.names or map(str, numbers), numbers, strict=True))
        if self.names:
            raise ValueError("env.actions names discrete actions, and this game has none")
        if (
            isinstance(space, self.gym.spaces.Text)
            or type(space).__module__.split(".")[0] != "gymnasium"
        ):
            return {}
        raise ValueError(f"its actions are {space}, and only Text and Discrete ones can be written")

    def _read(self, reply: str) -> Any:
        """The one action that the last line names."""
        if not self.choices:
            return reply.strip()
        line = reply.strip().rpartition("\n")[2]
        names = "|".join(map(re.escape, sorted(self.choices, key=len, reverse=True)))
        found = {name.lower() for name in re.findall(rf"(?<![\w-])(?:{names})(?!\w)", line, re.I)}
        meant = [number for name, number in self.choices.items() if name.lower() in found]
        return meant[0] if len(meant) == 1 else None

    def _show(self, observation: Any) -> str:
        if self.game.render_mode == "ansi":
            return re.sub(r"\x1b\[[\d;]*m", "", MARKED.sub(r"[\1]", self.game.render())).strip("\n")
        return observation if isinstance(observation, str) else to_json(observation)
