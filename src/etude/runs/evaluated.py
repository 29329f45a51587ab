"""Reading one stored evaluation, named as a folder, RUN@STEP or RUN@best."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from etude.core.errors import InputError
from etude.core.outcomes import OUTCOMES
from etude.core.scores import Outcome, accuracy, scores_of
from etude.runs.best import best_evaluation
from etude.runs.folder import EPISODES, EVALUATION, RunFolder, split_run_name
from etude.runs.measures import (
    ACCURACY,
    EXECUTOR_STEPS,
    MATCH_SCORE,
    METRIC,
    RATING,
    REWARD,
    ROLE_REWARD,
    SUCCESS,
    Measure,
    comparable_by,
)
from etude.runs.pairing import ScoredTask, digest
from etude.runs.recipes import read_table
from etude.system import files


def measures_of_run(folder: RunFolder) -> dict[Measure, list[Any]]:
    """`comparable_by` for a run's evaluations, or for its training if it has none."""
    about = folder.about() if folder.exists() else {}
    recipe = read_table(folder.recipe_file) if folder.recipe_file.exists() else {}
    return comparable_by(folder.evals() or folder.metrics(), about, recipe)


class _EpisodeLine(NamedTuple):
    number: int
    task: tuple[int | None, int | str, str | None]
    """Its group's number, its task's id and its part."""
    opening: str | None
    outcome: Outcome
    steps: float | None


@dataclass(frozen=True)
class Evaluated:
    """One evaluation in a run folder, with the scores of its tasks."""

    folder: RunFolder
    about: Mapping[str, Any]
    row: Mapping[str, Any]
    """Its line of evals.jsonl."""
    episodes_file: Path
    measure: Measure = REWARD
    """What its episodes are scored by."""

    @classmethod
    def open(cls, name: str) -> Self:
        """Open a folder, RUN@STEP or RUN@best. A run alone means its last evaluation."""
        path, which = split_run_name(name)
        folder = RunFolder(path)
        if not folder.exists() and not which and (path / EPISODES).is_file():
            return cls(folder, {}, {"step": 0}, path / EPISODES)
        if not path.exists():
            raise InputError(f"There is no run or evaluation at {path}.")
        about, rows = folder.about(), {row["step"]: row for row in folder.evals()}
        if not rows and about.get("kind") == EVALUATION:
            raise InputError(f"The evaluation {path} has not finished. Its command carries it on.")
        if not rows:
            raise InputError(
                f"The run {path} has no evaluation. Make one with `etude eval RECIPE "
                f"model.name={path} --out DIR`, and compare that."
            )
        step: int | None = max(rows)
        if which == "best":
            step = best_evaluation([*rows.values()], folder.changes(), folder.checkpoints())
        elif which and which != "last":
            step = int(which) if which.isdecimal() else None
        if step is None or step not in rows:
            steps = ", ".join(map(str, rows))
            raise InputError(f"{path} has no evaluation at {which!r}. It has: best, {steps}.")
        return cls(folder, about, rows[step], folder.episodes_file(step, evaluation=True))

    @property
    def step(self) -> int:
        return int(self.row["step"])

    @property
    def episodes(self) -> int:
        """How many its measure is from. The games of a match are not among its stored episodes."""
        row = self.row
        if self.measure == MATCH_SCORE:
            counts = (key for key in row if key.startswith("against/") and key.endswith(OUTCOMES))
            return sum(row[key] for key in counts)
        if self.measure == RATING:
            return sum(m["wins"] + m["draws"] + m["losses"] for m in row.get("matches", ()))
        return int(row["episodes"])

    @property
    def data(self) -> str | None:
        """The hash of its evaluation tasks."""
        return self.about["data"]["eval"] if "data" in self.about else None

    def tasks(self, beside: Sequence["Evaluated"]) -> tuple[list[ScoredTask], dict[str, int]]:
        """Each task with its score, and the counts of episodes, `failed` and `missing`."""
        lines = self._lines
        others = [line.outcome for other in beside for line in other._lines]
        scores = scores_of([line.outcome for line in lines], others)
        identities = files.read_lines(self.folder.eval_tasks_file)
        tasks = []
        for (group, task_id, part), members in groupby(lines, lambda line: line.task):
            task_lines = list(members)
            opening = next((line.opening for line in task_lines if line.opening), None)
            numbers = [line.number for line in task_lines]
            known = [score for score in (scores[n] for n in numbers) if score is not None]
            task = ScoredTask(task_id, part, numbers, fmean(known) if known else None, opening)
            steps = [line.steps for line in task_lines if line.steps is not None]
            task.steps = fmean(steps) if steps else None
            if group is not None and group < len(identities):
                task.row, task.question = identities[group]["row"], identities[group]["question"]
            tasks.append(task)
        failed = sum(line.outcome.failed and line.outcome.reward is None for line in lines)
        return tasks, {"episodes": len(lines), "failed": failed, "missing": scores.count(None)}

    @cached_property
    def _lines(self) -> list[_EpisodeLine]:
        """A summary of each episode. The tokens of them all may not fit in memory."""
        lines = []
        with self.episodes_file.open("rb") as file:
            for number, text in enumerate(file):
                try:
                    record = json.loads(text)
                    task = (record.get("group"), record["task_id"], record.get("part"))
                    outcome = self._outcome(record)
                    lines.append(
                        _EpisodeLine(number, task, _opening(record), outcome, _steps(record))
                    )
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise InputError(
                        f"{self.episodes_file}, line {number + 1} is damaged."
                    ) from error
        return lines

    def _outcome(self, record: Mapping[str, Any]) -> Outcome:
        """The outcome of the role whose reward the run reports."""
        if self.measure == ACCURACY:
            turns = (turn["info"] for turn in record["turns"])
            rewards = {info["chosen"]: info["score"] for info in turns if "score" in info}
            return Outcome(
                record.get("part"), accuracy(rewards) if rewards else None, False, False, 0
            )
        if self.measure.key.startswith(METRIC):
            # An episode that failed is no success. Of another metric, no value is the worst.
            failed = Outcome.of_record(record).failed and self.measure == SUCCESS
            value = None if failed else _metric(record, self.measure.key)
            return Outcome(record.get("part"), value, failed, False, 0)
        role = self.measure.key.partition(ROLE_REWARD)[2] or self.about.get("reward_role")
        rewards = record.get("rewards", {})
        if self.measure.key.startswith(ROLE_REWARD) and role not in rewards:  # of another part
            return Outcome(record.get("part"), None, False, False, 0)
        if role in rewards:
            record = {**record, "reward": rewards[role], "rewards": {role: rewards[role]}}
        return Outcome.of_record(record)


def _metric(record: Mapping[str, Any], name: str) -> float | None:
    value: float | None = (record.get("metrics") or {}).get(name.removeprefix(METRIC))
    return value


def _steps(record: Mapping[str, Any]) -> float | None:
    """The first role's turns, or in a curator's stream, the executor's at each task."""
    if record.get("error") is not None:
        return None
    if (steps := _metric(record, EXECUTOR_STEPS)) is not None:
        return steps
    role = next(iter(record.get("rewards") or ()), None)
    return sum(role in (None, turn.get("role")) for turn in record.get("turns") or ())


def _opening(record: Mapping[str, Any]) -> str | None:
    first_reply = record["turns"][0]["message"] if record.get("turns") else None
    messages = [m for m in record["messages"][:first_reply] if m["role"] != "system"]
    return digest(messages) if messages else None
