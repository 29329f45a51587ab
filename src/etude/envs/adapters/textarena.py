"""TextArena's games, for one or more players."""

import random
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Any

from pydantic import Field

from etude.core.env import Action, Step
from etude.core.errors import describe, suggest
from etude.core.task import Task
from etude.envs.seeded import Count, Seeded, seed_of
from etude.system.user_code import need

LOSS = -1.0
_rng_lock = threading.Lock()
"""TextArena's games seed and draw from Python's global generator."""


class TextArena(Seeded):
    """A TextArena game, with the roles player0, player1 and so on. Needs the textarena extra."""

    def __init__(
        self,
        id: str,
        players: Annotated[int, Field(ge=1, le=64)] = 1,
        options: dict[str, Any] | None = None,
        train_tasks: Count = 1024,
        eval_tasks: Count = 128,
    ) -> None:
        super().__init__(train_tasks, eval_tasks)
        self.arena = need("textarena", "textarena")
        self.id, self.players, self.options = id, players, options or {}
        self.seen: dict[int, str] = {}
        self.moves: dict[int, str] = {}

    @property
    def roles(self) -> list[str]:  # type: ignore[override]
        return [f"player{i}" for i in range(self.players)] if self.players > 1 else ["agent"]

    @property
    def version(self) -> str:  # type: ignore[override]
        return f"textarena {version('textarena')}"

    def validate(self, tasks: Sequence[Task]) -> None:
        if self.id not in (known := self.arena.envs.registration.ENV_REGISTRY):
            raise ValueError(f"TextArena has no game {self.id!r}. {suggest(self.id, known)}")
        try:
            self.reset(tasks[0])
        except AssertionError as error:
            raise ValueError(
                f"{self.id} refused to begin ({describe(error)}). Check env.players"
            ) from error

    def reset(self, task: Task) -> Step:
        seed = seed_of(task)
        self.rng_state = random.Random(seed).getstate()
        with self._private_rng():
            self.game = self.arena.make(self.id, **self.options)
            self.game.reset(num_players=self.players, seed=seed)
            return self._next()

    def step(self, action: Action) -> Step:
        self.moves[self.roles.index(action.role)] = action.text
        with self._private_rng():
            done, info = self.game.step(action.text)
            if not done:
                return replace(self._next(), info=info or {})
            rewards, game_info = self.game.close()
        return Step(
            done=True,
            rewards={role: (rewards or {}).get(i) for i, role in enumerate(self.roles)},
            metrics={
                "invalid_move": any(
                    player_info.get("invalid_move") for player_info in game_info.values()
                )
            },
            info={"reason": game_info[0].get("reason")},
        )

    def on_limit(self, limit: str) -> Step:
        """A game that is cut short is lost by all who play it, so that stalling saves no one."""
        return Step(done=True, rewards=dict.fromkeys(self.roles, LOSS))

    def _next(self) -> Step:
        """The step that shows the next player what is new to it."""
        player, shown = self.game.get_observation()
        if isinstance(shown, str):  # most wrappers repeat all that the player has seen
            news = shown.removeprefix(self.seen.get(player, ""))
            self.seen[player] = shown
            echo = rf"\A\n\[[^]\n]*\] \[?{re.escape(self.moves.get(player, ''))}\]?(?=\n\[|\Z)"
            news = re.sub(echo, "", news) if player in self.moves else news
        else:
            names = self.game.state.role_mapping
            others = ((names.get(who, who), text) for who, text, _ in shown if who != player)
            news = "\n".join(f"[{name}] {text}" for name, text in others)
        return Step(news.strip() or "Your move.", next_role=self.roles[player])

    @contextmanager
    def _private_rng(self) -> Iterator[None]:
        """Give this game its own state of the global generator, for the length of the block."""
        with _rng_lock:
            outer = random.getstate()
            random.setstate(self.rng_state)
            try:
                yield
            finally:
                self.rng_state = random.getstate()
                random.setstate(outer)
