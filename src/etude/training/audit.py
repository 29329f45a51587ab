"""`etude env check`: finding, with no model, what would waste a run."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from typing import Any

from etude.core.env import Env
from etude.core.policy import ToolSchema
from etude.core.task import Message, Task
from etude.data.columns import USUAL
from etude.data.names import plain
from etude.data.tasks import question, sample_of
from etude.envs.registry import explained
from etude.envs.workload import Part, load_workload
from etude.rollout.background import Background
from etude.rollout.config import DEFAULT_CONTEXT
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.replay import AT_ONCE, play_with, with_turns
from etude.training.shared import Shared
from etude.training.trials import SPELLINGS, Trial

KINDS = {
    "error": "Episodes that fail. They would be unscored",
    "gold": "Gold answers that do not score. If yours take a special form, define solution(task)",
    "junk": "Empty or nonsense replies that score. The model would learn to give them",
    "repeat": "Rewards that differ on a repeat. The model would learn from the noise",
    "shared": "Evaluation tasks that are also trained on. They would flatter the evaluation",
    "long": "Prompts that are too long. Raise rollout.max_context, or shorten them",
    "endless": "Episodes that never end. Only rollout.max_turns would stop them",
}
TURNS = 50
SECONDS = 30.0
LONGEST = 20
"""Beside a sample of the tasks, this many of the largest rows are tried."""
BYTES_A_TOKEN = 4

Opening = tuple[list[Message], list[ToolSchema]]


@dataclass
class Audit:
    findings: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was not checked, or only roughly."""
    tasks: int = 0
    tried: int = 0


def audit(recipe: Recipe, most: int) -> Audit:
    """`most` tasks of each part are played. All are compared, for those that both splits hold."""
    recipe, result = with_turns(recipe, TURNS, at_least=True), Audit()
    if "timeout" not in recipe.rollout.model_fields_set:
        rollout = recipe.rollout.model_copy(update={"timeout": SECONDS})
        recipe = recipe.model_copy(update={"rollout": rollout})
    workload = load_workload(recipe.env, warns=False)
    check_playing(recipe, workload, casts=False)
    shared, measure = Shared(recipe), _measure(recipe, result)
    with Background(recipe.rollout.timeout) as background:
        background.closers.append(shared.close)
        for part in workload.parts:
            checking = _PartAudit(recipe, shared, part, measure, result).run(most)
            background.wait(background.submit(checking))
    result.findings.sort(key=lambda finding: list(KINDS).index(finding["kind"]))
    return result


@dataclass
class _PartAudit:
    recipe: Recipe
    shared: Shared
    part: Part
    measure: Callable[[Opening], tuple[int, str]]
    result: Audit

    def __post_init__(self) -> None:
        self._play = lambda policy, task: play_with(
            policy, self.recipe, self.shared, self.part, task
        )
        self._places, self._spellings = asyncio.Semaphore(AT_ONCE), list(SPELLINGS)
        self._held = set(map(id, self.part.eval))
        asks = self.part.env.declared("asks")
        self._uncast = [r for r in asks if self.recipe.policy_of(r) not in self.shared.endpoints]
        with explained("The environment"):
            solves = self.part.env.cls.solution is not Env.solution
            self._solution = self.part.env.make().solution if solves else lambda _: None

    async def run(self, most: int) -> None:
        tasks = [*self.part.train, *self.part.eval]
        largest = nlargest(
            LONGEST * (len(tasks) > most), tasks, key=lambda task: len(repr(task.row))
        )
        chosen = list({id(task): task for task in [*sample_of(tasks, most), *largest]}.values())
        trials = await asyncio.gather(*map(self._try, chosen))
        self.result.tasks += len(tasks)
        self.result.tried += len(chosen)
        for trial in trials:
            for kind, seen in [*trial.findings, *self._too_long(trial)]:
                self._add(kind, trial.task, seen)
        trained = {_key(task): task for task in reversed(self.part.train)} if self.part.eval else {}
        pairs = [(task, trained[_key(task)]) for task in self.part.eval if _key(task) in trained]
        for (task, twin), alike in zip(
            pairs, await asyncio.gather(*(self._alike(*p) for p in pairs)), strict=True
        ):
            if alike:
                self._add("shared", task, f"it is training task {twin.id}")
        self._note(trials)

    async def _try(self, task: Task) -> Trial:
        trial = Trial(task, self._play)
        async with self._places:
            if self._uncast:
                await trial.run(())
            else:
                with explained(f"solution, on task {task.id},"):
                    solution = self._solution(task.copy())
                await trial.examine(solution, self._spellings, self.recipe.rollout.max_turns)
        return trial

    async def _alike(self, task: Task, twin: Task) -> bool:
        """Two tasks may ask one question of different passages, or hide different secrets."""
        trials = [Trial(task, self._play), Trial(twin, self._play)]
        async with self._places:
            for trial in trials:
                await trial.run(())
        if _loose(trials[0].openings) != _loose(trials[1].openings):
            return False
        asked = " ".join(message["content"] for message in task.messages).strip()
        shown = any(asked in m["content"] for messages, _ in trials[0].openings for m in messages)
        return (bool(asked) and shown) or _loose(task.answer) == _loose(twin.answer)

    def _too_long(self, trial: Trial) -> list[tuple[str, str]]:
        rollout = self.recipe.rollout
        tokens, about = self.measure(trial.openings[0]) if trial.openings else (0, "")
        limit = rollout.max_context or DEFAULT_CONTEXT
        if tokens + min(rollout.max_tokens, limit // 2) <= limit:
            return []
        fate = "it would be skipped" if tokens >= limit else f"a reply has only {limit - tokens}"
        return [("long", f"{about}{tokens:,} tokens of {limit:,}, so {fate}")]

    def _add(self, kind: str, task: Task, seen: str) -> None:
        split = "eval" if id(task) in self._held else "train"
        part = {"part": self.part.name} if self.part.name else {}
        self.result.findings.append(
            {"kind": kind, "task": task.id, "split": split, **part, "seen": seen}
        )

    def _note(self, trials: Sequence[Trial]) -> None:
        notes = []
        if self._uncast:
            notes.append(f"Rewards were not checked: the {self._uncast[0]} has no endpoint.")
        elif lacking := sum(not trial.has_gold and not trial.findings for trial in trials):
            notes.append(f"{lacking:,} tasks have no answer and no solution(task) to try.")
        if varying := [
            t for t in trials if any(opening != t.openings[0] for opening in t.openings)
        ]:
            notes.append(
                f"{len(varying):,} tasks, such as {varying[0].task.id}, open differently, "
                "so a group's episodes would not be of one problem."
            )
        if not self.part.eval:
            notes.append("No tasks are kept apart for evaluation.")
        self.result.notes += [
            f"{self.part.name}: {note}" if self.part.name else note for note in notes
        ]


def _loose(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return "\n".join(map(_loose, value))
    return " ".join(str(value).casefold().split())


def _key(task: Task) -> str:
    if task.prompt is None and not task.images:
        return _loose(
            [v for k, v in sorted(task.row.items(), key=str) if plain(k) not in USUAL["id"]]
        )
    return _loose(json.loads(question(task)))


def _measure(recipe: Recipe, result: Audit) -> Callable[[Opening], tuple[int, str]]:
    """An opening's tokens, images apart, and a word that says if that is a guess."""
    if "name" in recipe.model.model_fields_set and not recipe.model.base_url:
        from etude.training.policies import load_template

        template = load_template(recipe.model)
        return partial(_counted, template)
    result.notes.append(
        f"Lengths are guessed at {BYTES_A_TOKEN} bytes a token. Set model.name to count them."
    )

    def guess(opening: Opening) -> tuple[int, str]:
        texts = [*(m["content"] for m in opening[0]), *map(json.dumps, opening[1])]
        return sum(
            len(text.encode(errors="replace")) // BYTES_A_TOKEN + 4 for text in texts
        ), "about "

    return guess


def _counted(template: Any, opening: Opening) -> tuple[int, str]:
    messages = [{k: v for k, v in m.items() if k != "images"} for m in opening[0]]
    return len(template.codec.encode(template.render(messages, opening[1]))), ""
