"""Writing the best episodes of a run or an evaluation as a file for SFT."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from etude.core.episode import CUT
from etude.core.errors import InputError
from etude.core.images import MARKER
from etude.data.chats import is_taught
from etude.runs.folder import CONTROL, EVALUATION, KINDS, RunFolder
from etude.system import files

log = logging.getLogger(__name__)

Record = dict[str, Any]


def check_new(dest: Path) -> None:
    if dest.suffix != ".jsonl" or dest.exists():
        raise InputError(f"{dest} must be a new file whose name ends in .jsonl.")


def rows_to_draw(folder: RunFolder, held_out: bool) -> list[tuple[Record, Path]]:
    """The logged rows whose episodes may be trained on, each with its file of episodes.

    They are a run's training steps, or an evaluation that played training tasks. With `held_out`,
    they are the evaluations, whatever their tasks.
    """
    about = folder.about()
    if about.get("kind") == CONTROL:
        raise InputError(f"{folder.path} is {KINDS[CONTROL]}.")
    is_evaluation = about.get("kind") == EVALUATION
    if not (held_out or is_evaluation):
        return [(row, folder.episodes_file(row["step"])) for row in folder.metrics()]
    if not folder.evals():
        raise InputError(f"{folder.path} has no evaluation that has finished.")
    data = about.get("data", {})
    if not (is_evaluation and data and data["train"] == data["eval"]):
        leak = "A model that trains on them can no longer be scored on those tasks."
        if not held_out:
            raise InputError(
                f"The episodes of {folder.path} are of held-out tasks. {leak} If you mean that, "
                "add --held-out."
            )
        log.warning("These episodes are of held-out tasks. %s", leak)
    return [(row, folder.episodes_file(row["step"], evaluation=True)) for row in folder.evals()]


def scored_episodes(rows: Iterable[tuple[Record, Path]]) -> Iterator[Record]:
    """The episodes that have a reward and that no limit cut short."""
    for _, path in rows:
        for episode in files.read_lines(path):
            if episode["reward"] is not None and not episode["truncated"]:
                yield episode


def write_examples(
    folder: RunFolder, dest: Path, min_reward: float | None, per_task: int, held_out: bool = False
) -> int:
    """Write each task's best episodes, and return the number of rows."""
    check_new(dest)
    if per_task < 1:
        raise InputError("At least one episode a task must be asked for.")
    logged = rows_to_draw(folder, held_out)
    if min_reward is None:
        min_reward = _mean_reward(folder, [row for row, _ in logged])
    best: dict[str, dict[str, tuple[float, int, list[Record]]]] = defaultdict(dict)
    for episode in scored_episodes(logged):
        if (reward := episode["reward"]) < min_reward:
            continue
        of_task = best[repr((episode.get("part"), episode["task_id"]))]
        if rows := _examples(episode):
            of_task[files.to_json([r["messages"] for r in rows])] = reward, episode["step"], rows
        if len(of_task) > per_task:
            del of_task[min(of_task, key=lambda text: of_task[text][:2])]
    examples = [row for of_task in best.values() for *_, rows in of_task.values() for row in rows]
    if not examples:
        raise InputError(
            f"{folder.path} has no whole episode with a reward of {min_reward:g} or more."
        )
    for example in examples:
        example["messages"] = with_copied_images(example["messages"], folder, dest)
    files.write_lines(dest, examples)
    return len(examples)


def with_copied_images(messages: list[Record], folder: RunFolder, dest: Path) -> list[Record]:
    """The messages, naming copies of their images that lie beside `dest`."""
    return [
        m | {"images": [_copy(folder.path / name, dest) for name in m["images"]]}
        if "images" in m
        else m
        for m in messages
    ]


def was_cut(episode: Record) -> bool:
    """Whether the first role's context was ever cut, so that it did not see its whole history."""
    return any(CUT in turn["info"] for turn in _own_turns(episode))


def own_replies(episode: Record) -> set[int]:
    """Where in its `messages` the first role's replies are."""
    return {turn["message"] for turn in _own_turns(episode)}


def _own_turns(episode: Record) -> list[Record]:
    role = next(iter(episode.get("rewards", [None])))
    return [t for t in episode["turns"] if role in (None, t["role"]) and not t["thread"]]


def _mean_reward(folder: RunFolder, rows: list[Record]) -> float:
    rewards = [row["reward"] for row in rows if row.get("reward") is not None]
    if not any(rewards):
        raise InputError(f"No episode of {folder.path} earned anything, so none is the best.")
    return min(fmean(rewards), max(rewards))


def _examples(episode: Record) -> list[Record]:
    """An episode as SFT rows: one, and another for each cut, as the policy was then shown it.

    Replies that the model did not write get weight 0, as do those that an earlier row teaches.
    """
    history, replies = episode["messages"], own_replies(episode)
    cuts = {t["message"]: t["info"][CUT] for t in _own_turns(episode) if CUT in t["info"]}
    tools = {"tools": episode["tools"]} if "tools" in episode else {}
    rows = []
    for start, end in pairwise([0, *cuts, len(history)]):
        kept = [history[m] if isinstance(m, int) else m for m in cuts.get(start, ())]
        if any(MARKER in m["content"] and "images" not in m for m in kept):
            continue  # the images of a message that the cut rewrote are not stored
        last = max((i for i in replies if start <= i < end), default=start)
        messages = [_weighted(message, False) for message in kept]
        messages += [
            _weighted(m, i in replies) for i, m in enumerate(history[start : last + 1], start)
        ]
        row = {"id": episode["task_id"], "reward": episode["reward"], "messages": messages, **tools}
        if any(map(is_taught, messages)):
            rows.append(row)
    return rows


def _weighted(message: Record, is_own: bool) -> Record:
    return message | ({"weight": int(is_own)} if message["role"] == "assistant" else {})


def _copy(image: Path, dest: Path) -> str:
    name = f"{dest.stem}-images/{image.name}"
    with files.atomic_write(dest.parent / name) as partial:
        partial.write_bytes(image.read_bytes())
    return name
