"""Trying one task with scripted replies, and what that shows about its environment."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from etude.core.episode import Episode
from etude.core.policy import Policy, ToolSchema
from etude.core.task import Message, Task
from etude.data.cells import listed
from etude.data.names import find
from etude.rollout.scripted import TextPolicy

JUNK = {"an empty reply": "", "a nonsense reply": "Qwzjk vvplgh."}
SPELLINGS = (
    "{}",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "Answer: {}",
    "#### {}",
    "```\n{}\n```",
    "[{}]",
)
"""How environments usually want an answer written."""

Script = str | Sequence[str]
"""One reply for every turn, or one for each."""


@dataclass
class Trial:
    task: Task
    play: Callable[[Policy, Task], Awaitable[Episode]]
    openings: list[tuple[list[Message], list[ToolSchema]]] = field(default_factory=list)
    findings: list[tuple[str, str]] = field(default_factory=list)
    """The kind of each, and what was seen."""
    has_gold: bool = False

    async def run(self, script: Script) -> Episode:
        replies = repeat(script) if isinstance(script, str) else iter(script)
        before = len(self.openings)

        async def speak(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
            if len(self.openings) == before:
                self.openings.append((list(messages), list(tools)))
            return next(replies, None)

        return await self.play(TextPolicy(speak), self.task)

    async def examine(self, solution: Script | None, spellings: list[str], turns: int) -> None:
        """The spelling that scores goes to the front of `spellings`, for the tasks that follow."""
        played = {}
        for name, reply in JUNK.items():
            played[name] = episode = await self.run(reply)
            if episode.error:
                return self.findings.append(("error", f"on {name}: {episode.error}"))
        floor = max((e.reward for e in played.values() if e.reward is not None), default=0.0)
        script, gold = await self._gold(solution, spellings, floor)
        self.has_gold = gold is not None
        earned = _earned(gold)
        if gold and earned <= min(floor, 0.0):
            self.findings.append(
                ("gold", gold.error or f"{script!r:.70} earns {_shown(gold.reward)}")
            )
        for name, episode in played.items():
            if episode.reward is not None and (
                episode.reward > 0 or (gold and episode.reward > earned > -math.inf)
            ):
                self.findings.append(("junk", f"{name} earns {episode.reward:g}"))
        repeats = [(JUNK["a nonsense reply"], played["a nonsense reply"]), (script, gold)]
        for said, first in repeats:
            if first and not _same(first.reward, (again := await self.run(said)).reward):
                seen = f"{said!r:.70} earns {_shown(first.reward)}, and then {_shown(again.reward)}"
                self.findings.append(("repeat", seen))
                break
        tried = [*played.values(), *([gold] if gold else [])]
        if all(e.truncated for e in tried) and all(len(e.turns) >= turns for e in played.values()):
            also = "its gold answer, " * bool(gold)
            seen = f"not ended after {turns} turns of {also}nonsense or empty replies"
            self.findings.append(("endless", seen))
        return None

    async def _gold(
        self, solution: Script | None, spellings: list[str], floor: float
    ) -> tuple[Script, Episode | None]:
        """The first script that earns more than `floor`, or else the best."""
        tried: list[tuple[Script, Episode]] = []
        for spelling, script in self._scripts(solution, spellings):
            tried.append((script, episode := await self.run(script)))
            if episode.reward is not None and episode.reward > floor:
                spellings.sort(key=lambda other: other != spelling)
                return tried[-1]
        return max(tried, key=lambda pair: _earned(pair[1])) if tried else ("", None)

    def _scripts(
        self, solution: Script | None, spellings: list[str]
    ) -> Iterator[tuple[str, Script]]:
        if solution is not None:
            yield "", solution
            return
        answer = self.task.answer
        inner = find(answer, ["text", "target", "value"]) if isinstance(answer, dict) else answer
        # A list may be one answer, or several that are each right.
        for text in dict.fromkeys(
            map(str, [*listed(inner)[:1], *([] if answer is None else [answer])])
        ):
            yield from ((spelling, spelling.format(text)) for spelling in list(spellings))


def _earned(episode: Episode | None) -> float:
    return -math.inf if episode is None or episode.reward is None else episode.reward


def _same(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, abs_tol=1e-9)


def _shown(reward: float | None) -> str:
    return "no score" if reward is None else f"{reward:g}"
