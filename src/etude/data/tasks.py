"""From rows to tasks, and from tasks to a split and a fingerprint."""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data import limits
from etude.data.cells import is_blank
from etude.data.columns import Columns
from etude.data.draft import without_context
from etude.data.sources import DataLocation, Rows
from etude.system.text import BYTES_PER_TOKEN


def to_tasks(rows: Rows, columns: Columns, name: str) -> list[Task]:
    """The rows' tasks. One with no id of its own gets its index among the rows."""
    tasks: list[Task] = []
    count = 0
    columns.notices.clear()
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{where} should be an object with named fields, not {row!r:.60}.")
        limits.check_row(row, where, limits.MAX_TASK_CHARACTERS)
        if not all(map(is_blank, row.values())):
            location = where if isinstance(where, DataLocation) else DataLocation(where)
            written = location.unpad(row) if location.unpad else None
            task = columns.task(row, count, where, location.folder, written)
            if task is not None:
                tasks.append(task)
            count += 1
        if count > limits.MAX_ROWS:
            raise limits.too_many_rows(name)
    columns.report(name, count)
    if not tasks:
        raise InputError(f"There are no tasks in {name}.")
    return tasks


def question(task: Task) -> str:
    """What makes two tasks the same one, for keeping training and evaluation apart."""
    if task.prompt is None and not task.images:
        return json.dumps(task.row, default=str)
    messages = task.messages
    # An example for SFT is the same task as its prompt: what is taught is left out.
    taught = (i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight"))
    end = len(messages)
    if end > 1 and messages[-1]["role"] == "assistant":
        end -= 1
    asked = messages[: next(taught, end)]
    return json.dumps([{k: v for k, v in m.items() if k != "weight"} for m in asked], default=str)


def guess_tokens(task: Task) -> int:
    """Roughly how long an example is, images apart, with no tokenizer."""
    reply = None if any(m.get("weight") for m in task.messages) else task.answer
    text = json.dumps([task.messages, task.tools, reply], default=str, ensure_ascii=False)
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


def hold_out(tasks: Sequence[Task], fraction: float) -> tuple[list[Task], list[Task]]:
    """Split by a hash of the prompt: repeats stay together, and new rows move no old ones."""
    train: list[Task] = []
    held_out: list[Task] = []
    for task in tasks:
        bare = task
        if isinstance(task.prompt, str):  # a question stays on one side, whatever its passage
            bare = replace(task, prompt=without_context(task.prompt, task.row))
        if derive_seed(question(bare)) < fraction * 2**63:
            held_out.append(task)
        else:
            train.append(task)
    if not train or not held_out:
        raise InputError(
            f"env.eval_fraction = {fraction} leaves no {'evaluation' if train else 'training'} "
            f"tasks out of {len(tasks)}. Change it, or name env.eval_data."
        )
    return train, held_out


def sample_of(tasks: Sequence[Task], count: int | None) -> list[Task]:
    """At most `count` tasks, the same for every seed, so that runs can be compared."""
    if count is None or count >= len(tasks):
        return list(tasks)
    return [tasks[i] for i in sorted(random.Random(0).sample(range(len(tasks)), count))]


def fingerprint(tasks: Iterable[Task]) -> str:
    """A hash of the tasks' rows and images."""
    digest = hashlib.sha256()
    for task in tasks:
        # An object with no JSON form counts by its type: its repr may hold an address.
        row = json.dumps(task.row, default=lambda value: type(value).__name__, skipkeys=True)
        digest.update("".join([row, *(image.digest for image in task.images)]).encode())
    return digest.hexdigest()
