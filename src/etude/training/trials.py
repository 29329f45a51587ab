"""Trying one task with scripted replies, and what that shows about its environment."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from etude.core.episode import Episode
from etude.core.policy import ChatPolicy, ToolSchema
from etude.core.task import Message, Task
from etude.data.cells import find, listed
from etude.rollout.policies.scripted import TextPolicy

TURNS = 50
NONSENSE = "Qwzjk vvplgh."
JUNK = {"an empty reply": "", "a nonsense reply": NONSENSE}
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
    """Plays one task with junk, with its gold answer and with another task's, to find faults."""

    task: Task
    play: Callable[[ChatPolicy, Task, int], Awaitable[Episode]]
    """Plays an episode, with at most this many turns."""
    solve: Callable[[Task], Script | None] = lambda _: None
    openings: list[tuple[list[Message], list[ToolSchema]]] = field(default_factory=list)
    findings: list[tuple[str, str]] = field(default_factory=list)
    """The kind of each, and what was seen."""
    has_gold: bool = False
    junk_is_unscored: bool = False

    async def run(self, script: Script, turns: int = TURNS) -> Episode:
        replies = repeat(script) if isinstance(script, str) else iter(script)
        before = len(self.openings)

        async def speak(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
            if len(self.openings) == before:
                self.openings.append((list(messages), list(tools)))
            return next(replies, None)

        most = turns if isinstance(script, str) else max(len(script), 1)
        return await self.play(TextPolicy(speak), self.task, most)

    async def examine(self, others: Sequence[Task], spellings: list[str], max_turns: int) -> None:
        """The spelling that scores goes to the front of `spellings`, for the tasks that follow."""
        junk = {name: await self.run(reply) for name, reply in JUNK.items()}
        for name, episode in junk.items():
            if episode.error:
                self.findings.append(("error", f"on {name}: {episode.error}"))
                return
        floor = max((e.reward for e in junk.values() if e.reward is not None), default=0.0)
        spelling, script, gold = await self._gold(spellings, floor)
        if gold:
            self.has_gold = True
            await self._judge_gold(spelling, script, gold, floor, others, max_turns)
        for name, episode in junk.items():
            self.junk_is_unscored |= episode.reward is None and _earned(gold) > -math.inf
            drawn = any(turn.info.get("drawn") for turn in episode.turns)  # an adapter acted for it
            if drawn or (
                len(episode.rewards) > 1 and not sum(r or 0 for r in episode.rewards.values())
            ):
                continue  # in a zero-sum game, one side's junk may well beat the other's
            if _earned(episode) > 0 or _earned(episode) > _earned(gold) > -math.inf:
                self.findings.append(("junk", f"{name} earns {episode.reward:g}"))
        for reply_script, first in ((NONSENSE, junk["a nonsense reply"]), (script, gold)):
            if first is None:
                continue
            again = await self.run(reply_script)
            if not _same(first.reward, again.reward):
                rewards = f"{_shown(first.reward)}, and then {_shown(again.reward)}"
                self.findings.append(("repeat", f"{reply_script!r:.70} earns {rewards}"))
                break
        if all(map(is_unended, junk.values())) and (gold is None or gold.truncated):
            also = "its gold answer, " if gold else ""
            self.findings.append(("endless", f"not ended by {also}nonsense or empty replies"))

    async def _judge_gold(
        self,
        spelling: str,
        script: Script,
        gold: Episode,
        floor: float,
        others: Sequence[Task],
        max_turns: int,
    ) -> None:
        if _earned(gold) <= min(floor, 0.0):
            self.findings.append(
                ("gold", gold.error or f"{script!r:.70} earns {_shown(gold.reward)}")
            )
        elif not gold.truncated and (turns := _turns(gold)) > max_turns:
            self.findings.append(
                ("gold", f"it takes {turns} turns, and rollout.max_turns is {max_turns}")
            )
        elif _earned(gold) > floor:
            own_scripts = [script for _, script in self._scripts(self.task, [spelling])]
            other_scripts = (s for other in others for _, s in self._scripts(other, [spelling]))
            wrong = next((s for s in other_scripts if s not in own_scripts), None)
            if wrong is not None and (earned := _earned(await self.run(wrong))) >= _earned(gold):
                self.findings.append(
                    ("wrong", f"{wrong!r:.70} earns {earned:g}, as {script!r:.70} does")
                )

    async def _gold(self, spellings: list[str], floor: float) -> tuple[str, Script, Episode | None]:
        """The first script that earns more than `floor`, or else the best."""
        tried: list[tuple[str, Script, Episode]] = []
        for spelling, script in self._scripts(self.task, spellings):
            tried.append((spelling, script, episode := await self.run(script)))
            if _earned(episode) > floor:
                spellings.sort(key=lambda other: other != spelling)
                return tried[-1]
        return max(tried, key=lambda attempt: _earned(attempt[2])) if tried else ("", "", None)

    def _scripts(self, task: Task, spellings: list[str]) -> Iterator[tuple[str, Script]]:
        if (solution := self.solve(task)) is not None:
            yield "{}", solution
            return
        answer = task.answer
        inner = find(answer, ["text", "target", "value"]) if isinstance(answer, dict) else answer
        # A list may be one answer, or several that are each right.
        texts = [*listed(inner)[:1], *([] if answer is None else [answer])]
        for text in dict.fromkeys(map(str, texts)):
            yield from ((spelling, spelling.format(text)) for spelling in list(spellings))


def is_unended(episode: Episode, turns: int = TURNS) -> bool:
    return episode.truncated and _turns(episode) >= turns


def _turns(episode: Episode) -> int:
    return max(sum(turn.role == role for turn in episode.turns) for role in episode.rewards)


def _earned(episode: Episode | None) -> float:
    return -math.inf if episode is None or episode.reward is None else episode.reward


def _same(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, abs_tol=1e-9)


def _shown(reward: float | None) -> str:
    return "no score" if reward is None else f"{reward:g}"
