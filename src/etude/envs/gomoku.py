"""Stones in a row, against a built-in player or another policy."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Annotated, Any, Literal

from pydantic import Field

from etude.core.env import Action, Step
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.envs.seeded import FIRST_SEED, Count, Seeded, seed_of

AGENT, OPPONENT = "agent", "opponent"
RULES = (
    "Play gomoku on a {size}x{size} board: {row} in a row wins. Cells are numbered row by row from "
    "1 to {cells}. You are X. Reply with the number of a free cell."
)
TITLE = "{size}x{size}, {row} in a row"
"""All the rules that `view = "moves"` gives."""


@dataclass
class Board:
    size: int
    row: int
    stones: dict[int, str] = field(default_factory=dict)
    """The owner of each stone, by its cell, counted from 0."""

    @property
    def free(self) -> list[int]:
        return [cell for cell in range(self.size**2) if cell not in self.stones]

    def lines(self, cell: int) -> Iterator[list[int]]:
        """The rows that would win and that pass through a cell."""
        y, x = divmod(cell, self.size)
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            for first in range(1 - self.row, 1):
                places = [(y + i * down, x + i * right) for i in range(first, first + self.row)]
                if all(0 <= n < self.size for place in places for n in place):
                    yield [a * self.size + b for a, b in places]

    def wins(self, cell: int, who: str) -> bool:
        """Whether a stone of `who` in this cell would win."""
        lines = self.lines(cell)
        return any(all(c == cell or self.stones.get(c) == who for c in line) for line in lines)

    def seen_by(self, who: str) -> str:
        marks = {cell: "X" if whose == who else "O" for cell, whose in self.stones.items()}
        cells = [marks.get(cell, str(cell + 1)) for cell in range(self.size**2)]
        return "\n".join(
            " ".join(cells[i : i + self.size]) for i in range(0, len(cells), self.size)
        )

    def placed_after(self, count: int, who: str) -> str:
        """All but the first `count` stones, as `who` sees them."""
        new = islice(self.stones.items(), count, None)
        return " ".join(f"{'X' if whose == who else 'O'}{cell + 1}" for cell, whose in new) or "-"


def at_random(board: Board, who: str, rng: random.Random) -> int:
    return rng.choice(board.free)


def by_heuristic(board: Board, who: str, rng: random.Random) -> int:
    """Win, else block, else lengthen or spoil the most promising rows."""

    def worth(cell: int) -> tuple[bool, bool, float, float]:
        rows = [[board.stones[c] for c in line if c in board.stones] for line in board.lines(cell)]
        promise = sum(4 ** len(row) for row in rows if len(set(row)) < 2)
        return board.wins(cell, who), board.wins(cell, _other(who)), promise, rng.random()

    return max(board.free, key=worth)


Player = Callable[[Board, str, random.Random], int]
PLAYERS: dict[str, Player] = {"random": at_random, "heuristic": by_heuristic}


class Gomoku(Seeded):
    """Get `row` stones in a line. A win earns 1 and a loss -1, and the rewards sum to 0."""

    def __init__(
        self,
        size: Annotated[int, Field(ge=2, le=19)] = 9,
        row: Annotated[int, Field(ge=2)] = 5,
        opponent: Literal["random", "heuristic", "policy"] = "random",
        invalid_reward: Annotated[float, Field(le=0)] = -0.1,
        opening: Annotated[int, Field(ge=0)] = 1,
        train_tasks: Count = 4096,
        eval_tasks: Count = 200,
        view: Literal["board", "moves"] = "board",
        legal_only: bool = False,
    ) -> None:
        super().__init__(train_tasks, eval_tasks)
        if row > size or opening >= row:
            raise ValueError("env.row must be at most env.size, and env.opening below env.row")
        self.board = Board(size, row)
        self.player = PLAYERS.get(opponent)
        self.invalid_reward, self.opening, self.view = invalid_reward, opening, view
        self.legal_only = legal_only
        self.moves = dict.fromkeys((AGENT, OPPONENT), 0)
        self.illegal = dict.fromkeys((AGENT, OPPONENT), 0)

    @property
    def roles(self) -> list[str]:  # type: ignore[override]
        return [AGENT] if self.player else [AGENT, OPPONENT]

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """A hash gives each set of opening cells to one split, if there are enough of them."""

        def belongs(seed: int) -> bool:
            is_eval = derive_seed(*sorted(self._opening(random.Random(seed)))) % 4 == 0
            return not self.opening or self.board.size < 3 or is_eval == (split == "eval")

        seeds = islice(filter(belongs, count(FIRST_SEED[split])), self.counts[split])
        return ({"id": f"{split}-{i}", "seed": seed} for i, seed in enumerate(seeds))

    def _opening(self, rng: random.Random) -> dict[int, str]:
        cells = rng.sample(range(self.board.size**2), 2 * self.opening)
        return dict(zip(cells, (AGENT, OPPONENT) * self.opening, strict=True))

    def reset(self, task: Task) -> Step:
        board, seed = self.board, seed_of(task)
        self.rng = random.Random(seed)
        board.stones = self._opening(self.rng)
        self.seen: dict[str, int] = {}
        """How many stones there were when each role was last shown the game."""
        first = (AGENT, OPPONENT)[seed % 2]
        if first == OPPONENT and self.player:  # it must not win before the agent has moved
            safe_cells = [cell for cell in board.free if not board.wins(cell, OPPONENT)]
            if safe_cells and len(board.free) > 1:
                chosen = self.player(board, OPPONENT, self.rng)
                board.stones[chosen if chosen in safe_cells else self.rng.choice(safe_cells)] = (
                    OPPONENT
                )
            first = AGENT
        self.max_moves = len(board.free)
        return self._prompt(first, {})

    def step(self, action: Action) -> Step:
        who, board = action.role, self.board
        cell = _named_cell(action)
        cost = 0.0 if cell in board.free else -self.invalid_reward
        earned = {who: -cost, _other(who): cost}
        won = self._move(who, cell)
        if self.player and not won and not self._is_over():
            who = OPPONENT
            won = self._move(who, self.player(board, who, self.rng))
        if not won and not self._is_over():
            return self._prompt(_other(who), earned)
        if won:
            earned[who] += 1
            earned[_other(who)] -= 1
        return Step(
            done=True,
            rewards={role: earned[role] for role in self.roles},
            metrics=self._metrics(who if won else None),
            info={"winner": who if won else None},
        )

    def on_limit(self, limit: str) -> Step:
        """A game that is cut short is lost by all who play it, so that stalling saves no one."""
        return Step(done=True, rewards=dict.fromkeys(self.roles, -1.0), metrics=self._metrics(None))

    def _move(self, who: str, cell: int) -> bool:
        """Place a stone, and return whether it wins. An illegal move places nothing."""
        self.moves[who] += 1
        if cell not in self.board.free:
            self.illegal[who] += 1
            return False
        self.board.stones[cell] = who
        return self.board.wins(cell, who)

    def _is_over(self) -> bool:
        return sum(self.moves.values()) >= self.max_moves

    def _prompt(self, who: str, earned: dict[str, float]) -> Step:
        board = self.board
        if self.view == "moves":
            news = board.placed_after(self.seen.get(who, 0), who)
            preamble = [{"role": "system", "content": TITLE.format(size=board.size, row=board.row)}]
        else:
            rules = RULES.format(size=board.size, row=board.row, cells=board.size**2)
            news = board.seen_by(who)
            preamble = [
                {"role": "system", "content": rules},
                {"role": "user", "content": "An example:\n" + Board(board.size, 0).seen_by(who)},
                {"role": "assistant", "content": str(board.size**2 // 2 + 1)},
            ]
        shown = [*([] if who in self.seen else preamble), {"role": "user", "content": news}]
        self.seen[who] = len(board.stones)
        rewards = {role: earned[role] for role in self.roles if role in earned}
        legal = [str(cell + 1) for cell in board.free] if self.legal_only else None
        metrics = self._metrics(None)
        return Step(shown, rewards=rewards, metrics=metrics, next_role=who, choice=legal)

    def _metrics(self, winner: str | None) -> dict[str, float]:
        illegal = sum(self.illegal.values()) / max(sum(self.moves[role] for role in self.roles), 1)
        return {"win": winner == AGENT, "loss": winner == OPPONENT, "valid_actions": 1 - illegal}


def _named_cell(action: Action) -> int:
    """The cell of a reply's last number, counted from 0. Without one, it is off the board.

    Where a reply is cut off, the limit chooses its last number. If that counted, a policy would
    learn to recite the board until it is stopped. So such a reply must be a number alone.
    """
    named = re.findall(r"\A\s*([0-9]+)\Z" if action.truncated else r"-?[0-9]+", action.text)
    return int(named[-1]) - 1 if named and len(named[-1]) < 9 else -1


def _other(who: str) -> str:
    return OPPONENT if who == AGENT else AGENT


def _script(player: Player, messages: list[Message], rng: random.Random) -> str:
    rules = messages[0]["content"]
    size, row = re.findall(r"x(\d+)\D+(\d+) in a row", rules)[-1]
    if rules.endswith(TITLE.format(size=size, row=row)):
        shown = " ".join(message["content"] for message in messages if message["role"] == "user")
        marks = {int(cell) - 1: mark for mark, cell in re.findall(r"\b([XO])(\d+)\b", shown)}
    else:
        marks = dict(enumerate(messages[-1]["content"].rpartition("\n\n")[2].split()))
    stones = {i: AGENT if mark == "X" else OPPONENT for i, mark in marks.items() if mark in "XO"}
    return str(player(Board(int(size), int(row), stones), AGENT, rng) + 1)


def random_player(messages: list[Message], rng: random.Random) -> str:
    """The built-in random opponent as a script, for tournaments."""
    return _script(at_random, messages, rng)


def heuristic_player(messages: list[Message], rng: random.Random) -> str:
    """The built-in heuristic opponent as a script, for tournaments."""
    return _script(by_heuristic, messages, rng)
