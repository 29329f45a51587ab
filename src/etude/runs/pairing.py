"""Finding the same task in two evaluations, whatever its id or its place in a file."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from etude.core.task import Task
from etude.data.tasks import fingerprint, question


@dataclass(eq=False)
class ScoredTask:
    """One task of a stored evaluation."""

    task_id: int | str
    part: str | None
    lines: list[int]
    """Its episodes' line numbers in their file, from 0."""
    score: float | None
    """The mean over its episodes. None if all are missing."""
    opening: str | None
    """A hash of what was said before the first reply, without system messages."""
    row: str | None = None
    question: str | None = None
    """With `row`, its `task_identity`, if the run recorded that."""
    steps: float | None = None
    """The mean turns of its episodes that did not fail."""


Pair = tuple[ScoredTask, ScoredTask]
Key = Callable[[ScoredTask], Hashable]


def task_identity(task: Task) -> dict[str, Any]:
    """A line of eval_tasks.jsonl: hashes of the whole row, and of the question with its answer."""
    answer = task.answer
    if isinstance(answer, int | float):  # a CSV file has it as text
        answer = str(answer)
    question_hash = digest([question(task), answer])
    return {"task_id": task.id, "row": fingerprint([task])[:16], "question": question_hash}


def digest(value: Any) -> str:
    text = json.dumps(value, default=lambda value: type(value).__name__, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def pair_tasks(a: Sequence[ScoredTask], b: Sequence[ScoredTask], same_data: bool) -> list[Pair]:
    """The tasks that both have, in the order of `a`. An id counts only within the same data."""
    if all(task.row for task in (*a, *b)):
        exact = _in_order(a, b, lambda task: (task.part, task.row, task.question))
        loose = _unique(a, b, lambda task: task.row) + _unique(a, b, lambda task: task.question)
    elif same_data:
        exact = _in_order(a, b, lambda task: (task.part, task.task_id, task.opening))
        loose = _unique(a, b, lambda task: (task.part, task.task_id))
    else:
        exact, loose = [], _unique(a, b, lambda task: task.opening)
    partners = dict(exact)
    taken = {second for _, second in exact}
    for first, second in loose:
        if first not in partners and second not in taken:
            partners[first] = second
            taken.add(second)
    return [(task, partners[task]) for task in a if task in partners]


def _in_order(a: Sequence[ScoredTask], b: Sequence[ScoredTask], key: Key) -> list[Pair]:
    """Tasks with equal keys. Repeats are paired first with first, and second with second."""
    others = _by_key(b, key)
    return [
        pair
        for name, tasks in _by_key(a, key).items()
        for pair in zip(tasks, others[name], strict=False)
    ]


def _unique(a: Sequence[ScoredTask], b: Sequence[ScoredTask], key: Key) -> list[Pair]:
    """Tasks with equal keys that no other task of either evaluation has."""
    others = _by_key(b, key)
    return [
        (tasks[0], others[name][0])
        for name, tasks in _by_key(a, key).items()
        if name is not None and len(tasks) == len(others[name]) == 1
    ]


def _by_key(tasks: Sequence[ScoredTask], key: Key) -> defaultdict[Hashable, list[ScoredTask]]:
    found = defaultdict(list)
    for task in tasks:
        found[key(task)].append(task)
    return found
