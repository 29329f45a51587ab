"""Writing a run's best training episodes as a file for SFT."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from etude.core.errors import InputError
from etude.data.chats import is_taught
from etude.runs.folder import RunFolder
from etude.system import files

Record = dict[str, Any]


def check_new(dest: Path) -> None:
    if dest.suffix != ".jsonl" or dest.exists():
        raise InputError(f"{dest} must be a new file whose name ends in .jsonl.")


def write_examples(folder: RunFolder, dest: Path, min_reward: float | None, per_task: int) -> int:
    """Write each task's best episodes, and return their number.

    Evaluation episodes are left out, since training on them would spoil the evaluation.
    """
    check_new(dest)
    if per_task < 1:
        raise InputError("At least one episode a task must be asked for.")
    if min_reward is None:
        min_reward = _mean_reward(folder)
    best: dict[str, dict[str, tuple[float, int, Record]]] = defaultdict(dict)
    for step in (row["step"] for row in folder.metrics()):
        for episode in files.read_lines(folder.episodes_file(step)):
            reward = episode["reward"]
            if reward is None or reward < min_reward or episode["truncated"]:
                continue
            of_task = best[repr((episode.get("part"), episode["task_id"]))]
            example = _example(episode)
            if any(map(is_taught, example["messages"])):
                of_task[files.to_json(example["messages"])] = reward, step, example
            if len(of_task) > per_task:
                del of_task[min(of_task, key=lambda text: of_task[text][:2])]
    examples = [example for of_task in best.values() for *_, example in of_task.values()]
    if not examples:
        raise InputError(
            f"{folder.path} has no whole episode with a reward of {min_reward:g} or more."
        )
    for message in (m for example in examples for m in example["messages"] if "images" in m):
        message["images"] = [_copy(folder.path / name, dest) for name in message["images"]]
    files.write_lines(dest, examples)
    return len(examples)


def own_replies(episode: Record) -> set[int]:
    """Where in its `messages` the first role's replies are."""
    role = next(iter(episode.get("rewards", [None])))
    turns = (turn for turn in episode["turns"] if role in (None, turn["role"]))
    return {turn["message"] for turn in turns if not turn["thread"]}


def _mean_reward(folder: RunFolder) -> float:
    rewards = [row["reward"] for row in folder.metrics() if row["reward"] is not None]
    if not any(rewards):
        raise InputError(f"No episode of {folder.path} earned anything, so none is the best.")
    return min(fmean(rewards), max(rewards))


def _example(episode: Record) -> Record:
    """An episode as an SFT row. Replies that the model did not write get weight 0."""
    replies = own_replies(episode)
    messages = [
        message | {"weight": int(i in replies)} if message["role"] == "assistant" else message
        for i, message in enumerate(episode["messages"][: max(replies, default=0) + 1])
    ]
    tools = {"tools": episode["tools"]} if "tools" in episode else {}
    return {"id": episode["task_id"], "reward": episode["reward"], "messages": messages, **tools}


def _copy(image: Path, dest: Path) -> str:
    name = f"{dest.stem}-images/{image.name}"
    with files.atomic_write(dest.parent / name) as partial:
        partial.write_bytes(image.read_bytes())
    return name
