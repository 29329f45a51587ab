"""`etude env check`: finds, with no model, the faults in an environment that would waste a run."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from itertools import repeat
from typing import Any

from etude.core.env import Env
from etude.core.episode import Episode
from etude.core.errors import InputError, locate
from etude.core.policy import ChatPolicy, ToolSchema
from etude.core.task import Message, Task
from etude.data.cells import plain
from etude.data.columns import USUAL
from etude.data.tasks import question, sample_of
from etude.envs.chat import Chat
from etude.envs.overlap import loose
from etude.envs.registry import explained
from etude.envs.workload import EnvPart, load_workload
from etude.rollout.config import DEFAULT_CONTEXT
from etude.rollout.episode import checks_tasks
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.policies.scripted import recorded
from etude.rollout.preferences import sides_of
from etude.system.text import BYTES_PER_TOKEN
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.replay import AT_ONCE, context_without_model, play_with
from etude.training.resources import RunResources
from etude.training.trials import NONSENSE, SPELLINGS, Script, Trial, is_unended

KINDS = {
    "error": "Episodes that fail. They would be unscored",
    "gold": "Gold answers that do not score. If yours take a special form, define solution(task)",
    "junk": "Empty or nonsense replies that score. The model may learn to give them",
    "wrong": "Another task's answer scores as well as the gold one. Being right would not pay",
    "repeat": "Rewards that differ on a repeat. The model would learn from the noise",
    "shared": "Evaluation tasks that are also in the training data. Keep each in one set only",
    "long": "Prompts that are too long. Raise rollout.max_context, or shorten them",
    "endless": "Episodes that never end. Only rollout.max_turns would stop them",
}
MAX_TURNS = 1001
SECONDS = 30.0
LONGEST = 20
"""Beside a sample of the tasks, this many of the largest rows are tried."""

Opening = tuple[list[Message], list[ToolSchema]]


@dataclass
class Audit:
    """The result of `audit`."""

    findings: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was not checked, or only roughly."""
    tasks: int = 0
    tried: int = 0


def audit(recipe: Recipe, sample_size: int) -> Audit:
    """Play `sample_size` tasks of each part, and search all tasks for those in both splits."""
    result = Audit()
    if "timeout" not in recipe.rollout.model_fields_set:
        recipe = recipe.changed(rollout={"timeout": SECONDS})
    algorithm = recipe.algorithm
    kind = algorithm.learns_from if algorithm.prefers else "tasks"
    workload = load_workload(recipe.env.uncurated(), kind=kind, whole=True)
    part_audit = _PreferenceAudit if algorithm.prefers else _PartAudit
    check_playing(recipe, workload, needs_policies=False)
    shared, measure = RunResources(recipe), _measure(recipe, result)
    with EventLoopThread(recipe.rollout.timeout) as loop:
        loop.closers.append(shared.close)
        for part in workload.parts:
            checking = part_audit(recipe, shared, part, measure, result).run(sample_size)
            loop.wait(loop.submit(checking))
    result.findings.sort(key=lambda finding: list(KINDS).index(finding["kind"]))
    return result


@dataclass
class _PartAudit:
    """The audit of one environment, which adds to `result`."""

    recipe: Recipe
    shared: RunResources
    part: EnvPart
    measure: Callable[[Opening], tuple[int, str]]
    result: Audit

    def __post_init__(self) -> None:
        env = self.part.env
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._spellings = list(SPELLINGS)
        self._eval_ids = set(map(id, self.part.eval))
        self._unchecked = ""
        """Why rewards cannot be checked."""
        if hasattr(env.cls, "needs_tokens") and env.declared("needs_tokens"):
            self._unchecked = "they read the model's token ids"
        algorithm = self.recipe.algorithm
        if algorithm.prefers or (issubclass(env.cls, Chat) and not algorithm.rewarded):
            self._unchecked = f"{algorithm.name} needs none"
        with explained("The environment"):
            self._solver = env.make() if env.cls.solution is not Env.solution else None

    async def run(self, sample_size: int) -> None:
        tasks = [*self.part.train, *self.part.eval]
        largest = []
        if len(tasks) > sample_size:
            largest = nlargest(LONGEST, tasks, key=lambda task: len(repr(task.row)))
        chosen = list(
            {id(task): task for task in [*sample_of(tasks, sample_size), *largest]}.values()
        )
        others = ((chosen[i + 1 : i + 9] + chosen[:8]) for i in range(len(chosen)))
        trials = await asyncio.gather(*map(self._try, chosen, others))
        self.result.tasks += len(tasks)
        self.result.tried += len(chosen)
        # A game may have a limit of its own, further on.
        unended = next((t for t in trials if "endless" in dict(t.findings)), None)
        endless = unended and is_unended(await unended.run(NONSENSE, MAX_TURNS), MAX_TURNS)
        for trial in trials:
            findings = [] if self._unchecked else trial.findings
            for kind, evidence in [*findings, *self._too_long(trial)]:
                if kind != "endless" or endless:
                    self._add(kind, trial.task, evidence)
        trained = {_key(task): task for task in reversed(self.part.train)} if self.part.eval else {}
        pairs = [(task, trained[_key(task)]) for task in self.part.eval if _key(task) in trained]
        matches = await asyncio.gather(*(self._is_same_task(*pair) for pair in pairs))
        for (task, duplicate), is_same in zip(pairs, matches, strict=True):
            if is_same:
                self._add("shared", task, f"it is training task {duplicate.id}")
        self._add_notes(trials)

    async def _try(self, task: Task, others: Sequence[Task]) -> Trial:
        trial = Trial(task, self._play, self._solve)
        async with self._slots:
            if checks_tasks(self.part.env.cls):
                if error := (await trial.run("", 1)).error:
                    trial.findings.append(("error", error))
                trial.has_gold = True
            elif self._unchecked:
                await trial.run(())
            else:
                await trial.examine(others, self._spellings, self.recipe.rollout.max_turns)
        return trial

    async def _play(self, policy: ChatPolicy, task: Task, turns: int) -> Episode:
        recipe = self.recipe.changed(rollout={"max_turns": turns, "on_truncation": "keep"})
        return await play_with(
            policy, recipe, self.shared, self.part, task, self._placeholder_policy
        )

    def _placeholder_policy(self, role: str) -> ChatPolicy:
        self._unchecked = f"the {role} has no endpoint"
        return recorded(repeat("Hello."))

    def _solve(self, task: Task) -> Script | None:
        with explained(f"solution, on task {task.id},"):
            return self._solver.solution(task.copy()) if self._solver else None

    async def _is_same_task(self, task: Task, duplicate: Task) -> bool:
        """Compare openings, since one question may have different passages or hidden answers."""
        trials = [Trial(task, self._play), Trial(duplicate, self._play)]
        async with self._slots:
            for trial in trials:
                await trial.run(())
        if loose(trials[0].openings) != loose(trials[1].openings):
            return False
        asked = " ".join(message["content"] for message in task.messages).strip()
        shown = any(asked in m["content"] for messages, _ in trials[0].openings for m in messages)
        return (bool(asked) and shown) or loose(task.answer) == loose(duplicate.answer)

    def _too_long(self, trial: Trial) -> list[tuple[str, str]]:
        rollout = self.recipe.rollout
        if self.recipe.algorithm.is_offline and rollout.max_context is None:
            return []  # only the model limits an example
        tokens, about = self.measure(trial.openings[0]) if trial.openings else (0, "")
        limit = rollout.max_context or DEFAULT_CONTEXT
        if tokens + min(rollout.max_tokens, limit // 2) <= limit:
            return []
        fate = "it would be skipped" if tokens >= limit else f"a reply has only {limit - tokens}"
        return [("long", f"{about}{tokens:,} tokens of {limit:,}, so {fate}")]

    def _add(self, kind: str, task: Task, evidence: str) -> None:
        split = "eval" if id(task) in self._eval_ids else "train"
        part = {"part": self.part.name} if self.part.name else {}
        self.result.findings.append(
            {"kind": kind, "task": task.id, "split": split, **part, "seen": evidence}
        )

    def _add_notes(self, trials: Sequence[Trial]) -> None:
        notes = []
        if checks_tasks(self.part.env.cls):
            notes.append("Each task was graded untouched, and with its solution if it has one.")
        elif self._unchecked:
            notes.append(f"Rewards were not checked: {self._unchecked}.")
        elif lacking := sum(not trial.has_gold and not trial.findings for trial in trials):
            notes.append(f"{lacking:,} tasks have no answer and no solution(task) to try.")
        varying = [t for t in trials if any(opening != t.openings[0] for opening in t.openings)]
        if varying:
            notes.append(
                f"{len(varying):,} tasks, such as {varying[0].task.id}, open differently, "
                "so a group's episodes would not be of one problem."
            )
        if junk_trial := next((trial for trial in trials if trial.junk_is_unscored), None):
            notes.append(
                f"An empty or nonsense reply is unscored, as on task {junk_trial.task.id}, so the "
                "model would never learn to avoid one. Give it a low reward."
            )
        if not self.part.eval:
            notes.append("No tasks are kept apart for evaluation.")
        self.result.notes += [
            f"{self.part.name}: {note}" if self.part.name else note for note in notes
        ]


class _PreferenceAudit(_PartAudit):
    """Preferences are never played, so only their rows are checked."""

    async def _try(self, task: Task, others: Sequence[Task]) -> Trial:
        trial = Trial(task, self._play)
        ctx = context_without_model(self.recipe, self.shared, self.part, self._named_placeholder)
        async with self._slots:
            try:
                sides = await sides_of(ctx, task, self.recipe.seed)
            except InputError:
                raise
            except Exception as error:
                self._add("error", task, locate(error))
                return trial
        if limit := self.recipe.rollout.max_context:
            tokens, about = max(self.measure((e.messages, e.tools)) for e in sides.values())
            if tokens > limit:
                seen = f"{about}{tokens:,} tokens of {limit:,} with a reply, so it would be skipped"
                self._add("long", task, seen)
        return trial

    def _named_placeholder(self, role: str) -> tuple[str, ChatPolicy]:
        return role, self._placeholder_policy(role)

    async def _is_same_task(self, task: Task, duplicate: Task) -> bool:
        return True


def _key(task: Task) -> str:
    if task.prompt is None and not task.images:
        return loose(
            [v for k, v in sorted(task.row.items(), key=str) if plain(k) not in USUAL["id"]]
        )
    return loose(json.loads(question(task)))


def _measure(recipe: Recipe, result: Audit) -> Callable[[Opening], tuple[int, str]]:
    """A function that gives an opening's tokens, without images, and "about " if it guesses."""
    if "name" in recipe.model.model_fields_set and recipe.model.is_local:
        from etude.training.policies import load_template

        template = load_template(recipe.model)
        return partial(_counted, template)
    result.notes.append(
        f"Lengths are guessed at {BYTES_PER_TOKEN} bytes a token. Set model.name to count them."
    )

    def guess(opening: Opening) -> tuple[int, str]:
        texts = [*(m["content"] for m in opening[0]), *map(json.dumps, opening[1])]
        tokens = sum(len(text.encode(errors="replace")) // BYTES_PER_TOKEN + 4 for text in texts)
        return tokens, "about "

    return guess


def _counted(template: Any, opening: Opening) -> tuple[int, str]:
    messages = [{k: v for k, v in m.items() if k != "images"} for m in opening[0]]
    return len(template.tokenizer.encode(template.render(messages, opening[1]))), ""
