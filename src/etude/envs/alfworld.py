"""ALFWorld's household games, on the TextWorld engine."""

import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.task import Task
from etude.data.cells import find

MANGLED = re.compile(r"\b([a-z]+)_bar_\w+", re.I)
"""An object's id in a game file: its kind, and then its place in the room, spelled out."""
INSTRUCTION = "Reply with one command each turn, as its last line."

_lock = threading.Lock()
"""TextWorld's parser and planner keep global state."""
_idle: list[Any] = []
"""Engines to use again. Each loads its own copy of the planner's library, and the copies share a
registry, so unloading one would crash the process as it exits."""


class ALFWorld(Env):
    """Household games in text, from ALFWorld's game files. Needs the alfworld extra."""

    requires = ("prompt", "path")
    column_names = {"prompt": ("goal",)}

    def __init__(self, games: Path, list_commands: bool = True) -> None:
        self.games, self.list_commands = games, list_commands
        self.game: Any = None
        self.moves: Counter[bool] = Counter()

    def validate(self, tasks: Sequence[Task]) -> None:
        if not find_spec("textworld") or not find_spec("fast_downward"):
            raise ValueError("it needs TextWorld. Run: pip install 'etude[alfworld]'")
        for task in tasks:
            if not self._file(task).is_file():
                raise ValueError(f"task {task.id} needs {self._file(task)}, which is not there")

    def reset(self, task: Task) -> str:
        data = json.loads(self._file(task).read_bytes())
        self.names = readable_names(data["pddl_problem"])
        with self._engine():
            from textworld import EnvInfos
            from textworld.envs.pddl import PddlEnv

            self.game = _idle.pop() if _idle else PddlEnv(EnvInfos(admissible_commands=True))
            self.game.load(data)
            state = self.game.reset()
        return self._show(state, INSTRUCTION)

    def step(self, action: Action) -> Step:
        tagged = re.findall(r"<action>(.*?)</action>", action.text, re.S)
        written = tagged[-1] if tagged else action.text.strip().rpartition("\n")[2]
        written = re.sub(r"^\W*(action|command)\W*:", "", written, flags=re.I)
        command = self.commands.get(_plain(written))
        self.moves[command is not None] += 1
        metrics = {"valid_actions": self.moves[True] / self.moves.total()}
        if command is None:
            return Step("Nothing happens.", metrics=metrics)
        with self._engine():
            state, _, won = self.game.step(command)
        return Step(self._show(state), float(won), bool(won), metrics=metrics)

    def close(self) -> None:
        if (game := self.game) is not None:
            self.game = None
            with self._engine():  # a step that timed out may still be using it
                _idle.append(game)

    @contextmanager
    def _engine(self) -> Iterator[None]:
        with self.waiting():
            _lock.acquire()
        try:
            yield
        finally:
            _lock.release()

    def _file(self, task: Task) -> Path:
        return self.games / str(find(task.row, ["path"]))

    def _show(self, state: Any, *more: str) -> str:
        listed = {self._readable(command): command for command in state["admissible_commands"]}
        self.commands = {_plain(shown): command for shown, command in listed.items()}
        parts = [self._readable(state.feedback).strip(), *more]
        if self.list_commands:
            parts.append(f"Commands: {', '.join(sorted(listed))}")
        return "\n\n".join(parts)

    def _readable(self, text: str) -> str:
        return MANGLED.sub(lambda found: self.names.get(found[0].lower(), found[0]), text)


def readable_names(problem: str) -> dict[str, str]:
    """From each object's id to a name such as "bed 1"."""
    names, counts = {}, Counter[str]()
    for name in sorted({found[0].lower() for found in MANGLED.finditer(problem)}):
        kind = name.partition("_bar_")[0]
        if name.endswith("basin"):
            kind += "basin"
        counts[kind] += 1
        names[name] = f"{kind} {counts[kind]}"
    return names


def _plain(command: str) -> str:
    """Older games say "put X in/on Y", and newer ones "move X to Y". Either is taken."""
    text = " ".join(command.lower().strip(" .>`*\"'").split())
    return re.sub(r"^(?:put|move) (.+) (?:in/on|in|on|to) (.+)", r"put \1 in/on \2", text)
