"""Groups related tasks into streams. A stream is a task whose row holds the others."""

import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import chain

import numpy as np

from etude.core.errors import InputError, suggest
from etude.core.images import Image
from etude.core.task import Task
from etude.data.cells import find, nested
from etude.data.messages import from_outside
from etude.data.retrieval import words
from etude.skills.config import SkillsConfig
from etude.skills.search import Ranking

log = logging.getLogger(__name__)

BLOCK = 20_000
"""Similar tasks are sought among this many at a time, so that the work grows as the tasks do."""
DRAWS = 100
"""An unrelated task is drawn this many times at random, before it is sought in order."""


def stream_of(tasks: Sequence[Task], stray: Task | None = None) -> Task:
    """`stray` is an unrelated task, which is played first."""
    played = [stray, *tasks] if stray else tasks
    rows = [{field.name: getattr(task, field.name) for field in fields(task)} for task in played]
    # The rows are a run's fingerprint, which fields that a task lacks must not change.
    rows = [{k: v for k, v in row.items() if v or k not in ("history", "tools")} for row in rows]
    return Task(f"stream-{tasks[0].id}", row={"tasks": rows} | ({"stale": True} if stray else {}))


def tasks_of(stream: Task) -> list[Task]:
    """Unpack a stream. It may have come over a network, so it may name no file."""
    tasks = []
    for row in stream.row["tasks"]:
        if not all(isinstance(image, Image) for image in row["images"]):
            raise ValueError("a task's images must be inline")
        prompt = row["prompt"]
        if not isinstance(prompt, str | None):
            prompt = from_outside(prompt)
        history = from_outside(row["history"]) if row.get("history") else []
        read = {"prompt": prompt, "images": tuple(row["images"]), "history": history}
        tasks.append(Task(**row | read))
    return tasks


def streams(tasks: Sequence[Task], config: SkillsConfig) -> list[Task]:
    """Group tasks by `group_by`, or by the similarity of their prompts."""
    keys = [_key(task, config.group_by) for task in tasks]
    if config.group_by and not any(isinstance(key, list) for key in keys):
        groups = list(_by_value(keys, config.stream))
    else:
        texts = [" ".join(map(str, key)) if isinstance(key, list) else str(key) for key in keys]
        blocks = _split_evenly(range(len(texts)), BLOCK) if texts else ()
        groups = [group for block in blocks for group in _by_similarity(texts, block, config)]
    alone = sum(len(group) < 2 for group in groups)
    if tasks and alone == len(groups):
        raise InputError(
            "No two tasks are related, so there is no stream. Check env.skills.group_by."
        )
    if alone:
        log.warning("%d tasks are left out, since no other has their %s.", alone, config.group_by)
    groups = [group for group in groups if len(group) > 1]
    strays = _strays(groups, keys, config)
    return [
        stream_of([tasks[i] for i in group], tasks[strays[n]] if n in strays else None)
        for n, group in enumerate(groups)
    ]


def _strays(
    groups: Sequence[Sequence[int]], keys: Sequence[object], config: SkillsConfig
) -> dict[int, int]:
    """For each stream that is to be stale, a task of another whose key none of its own has."""
    rng, strays = random.Random(0), {}
    pool = [i for group in groups for i in group]
    for n in rng.sample(range(len(groups)), round(config.stale * len(groups))):
        own = [keys[i] for i in groups[n]]
        drawn = (rng.choice(pool) for _ in range(DRAWS))
        stray = next((i for i in chain(drawn, pool) if keys[i] not in own), None)
        if stray is None:
            raise InputError(
                "env.skills.stale needs a task of another group, and all the tasks of a split are "
                "in one. Check env.skills.group_by, or give more tasks."
            )
        strays[n] = stray
    return strays


def _key(task: Task, column: str | None) -> object:
    if column is None:
        prompts = [m["content"] for m in task.messages if m["role"] == "user"]
        if not prompts:
            raise InputError(f"Task {task.id} has no prompt to go by. Set env.skills.group_by.")
        return prompts[-1]
    value = find(task.row, [column])
    if value is None:
        hint = suggest(column, map(str, task.row)) if column not in task.row else ""
        raise InputError(f"env.skills.group_by: task {task.id} has no {column!r}. {hint}")
    return nested(value)


def _by_value(keys: Sequence[object], size: int) -> Iterator[Sequence[int]]:
    indices = defaultdict(list)
    for i, key in enumerate(keys):
        indices[json.dumps(key, default=str)].append(i)
    for group in indices.values():
        yield from _split_evenly(group, size)


def _by_similarity(
    texts: Sequence[str], block: Sequence[int], config: SkillsConfig
) -> Iterator[Sequence[int]]:
    """Group greedily: the first free task takes those most like it, and then the next free ones."""
    block_texts = [texts[i] for i in block]
    free = np.ones(len(block), bool)
    ranking = Ranking(block_texts, list(map(words, block_texts)), config)
    for size in map(len, _split_evenly(block, config.stream)):
        first = int(free.argmax())
        free[first] = False
        chosen = ranking.best(block_texts[first], size - 1, free)
        free[chosen] = False
        rest = np.flatnonzero(free)[: size - 1 - len(chosen)].tolist()
        free[rest] = False
        yield [block[i] for i in (first, *chosen, *rest)]


def _split_evenly(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    """Split into runs of about `size`, each of at least two where there are two."""
    count = max(min(round(len(indices) / size), len(indices) // 2), 1)
    return [
        indices[len(indices) * i // count : len(indices) * (i + 1) // count] for i in range(count)
    ]
