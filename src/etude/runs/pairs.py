"""Writing the episodes of a run or an evaluation as preference pairs."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from etude.core.errors import InputError
from etude.data.chats import is_taught
from etude.data.preferences import said
from etude.runs.examples import (
    Record,
    check_new,
    own_replies,
    rows_to_draw,
    scored_episodes,
    was_cut,
    with_copied_images,
)
from etude.runs.folder import RunFolder
from etude.runs.pairing import digest
from etude.system import files

log = logging.getLogger(__name__)

ROUNDING = 1e-9
"""Rewards that are closer than this are equal."""


@dataclass
class _Side:
    """All that followed an opening in some episodes, and the reward of each of them."""

    messages: list[Record]
    rewards: list[float] = field(default_factory=list)

    @property
    def reward(self) -> float:
        return fmean(self.rewards)

    def parts_at_a_reply(self, other: "_Side") -> bool:
        """Whether the two first differ in what the model wrote, and not in what it was told."""
        pairs = zip(self.messages, other.messages, strict=False)
        first = next(((a, b) for a, b in pairs if _key([a]) != _key([b])), None)
        return first is not None and all(map(is_taught, first))


def write_pairs(
    folder: RunFolder,
    dest: Path,
    min_reward: float | None,
    per_task: int,
    min_margin: float = 0.0,
    held_out: bool = False,
) -> int:
    """Write each task's widest pairs, and return their number.

    The two sides are of one task and one step, since a reward may depend on the group, and have
    the same opening and tools. `min_reward` is the least that a chosen side has earned.
    """
    check_new(dest)
    if per_task < 1:
        raise InputError("At least one pair a task must be asked for.")
    if not 0 <= min_margin < math.inf:
        raise InputError(f"A margin is a number of 0 or more, not {min_margin}.")
    best: dict[str, dict[str, Record]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for logged in rows_to_draw(folder, held_out):
        for task, row in _pairs(scored_episodes([logged]), counts):
            too_low = min_reward is not None and row["chosen_reward"] < min_reward
            if too_low or _margin(row) < min_margin - ROUNDING:
                continue
            of_task = best[task]
            if (opposite := _identity(row, "rejected", "chosen")) in of_task:
                del of_task[opposite]  # the rewards disagree on these two
                continue
            of_task[_identity(row, "chosen", "rejected")] = row
            if len(of_task) > per_task:
                del of_task[min(of_task, key=lambda k: (_margin(of_task[k]), of_task[k]["step"]))]
    if counts["cut"]:
        log.warning("%d episodes whose context was cut are in no pair.", counts["cut"])
    rows = [row for of_task in best.values() for row in of_task.values()]
    if not rows:
        limits = ", within your limits" if min_margin or min_reward is not None else ""
        raise InputError(
            f"{folder.path} gives no pair, from {counts['episodes']:,} episodes that were scored "
            "and not truncated. A pair is two of one task, with the same opening and with "
            f"different replies and rewards{limits}."
        )
    for row in rows:
        for key in ("prompt", "chosen", "rejected"):
            row[key] = with_copied_images(row[key], folder, dest)
    files.write_lines(dest, rows)
    return len(rows)


def _pairs(episodes: Iterator[Record], counts: Counter[str]) -> Iterator[tuple[str, Record]]:
    """One step's pairs with their tasks: the best against the worst, then the next two."""
    openings: dict[tuple[str, str], Record] = {}
    sides: dict[tuple[str, str], dict[str, _Side]] = defaultdict(dict)
    for episode in episodes:
        counts["episodes"] += 1
        if was_cut(episode):
            counts["cut"] += 1
            continue
        prompt, rest = _split(episode)
        if not prompt or not any(map(is_taught, rest)):
            continue
        tools = {"tools": episode["tools"]} if "tools" in episode else {}
        key = repr((episode.get("part"), episode["task_id"])), digest([_key(prompt), tools])
        openings[key] = {
            "id": episode["task_id"],
            "step": episode["step"],
            "prompt": prompt,
            **tools,
        }
        sides[key].setdefault(_key(rest), _Side(rest)).rewards.append(episode["reward"])
    for key, found in sides.items():
        ranked = sorted(found.values(), key=lambda side: -side.reward)
        while len(ranked) > 1:
            chosen = ranked.pop(0)
            worse = (s for s in reversed(ranked) if s.reward < chosen.reward - ROUNDING)
            if rejected := next((s for s in worse if s.parts_at_a_reply(chosen)), None):
                ranked.remove(rejected)
                pair = {"chosen": chosen.messages, "rejected": rejected.messages}
                rewards = {"chosen_reward": chosen.reward, "rejected_reward": rejected.reward}
                yield key[0], openings[key] | pair | rewards


def _split(episode: Record) -> tuple[list[Record], list[Record]]:
    """The messages before the model's first reply, and those from there to its last.

    Among the latter, a reply that the model did not write gets weight 0.
    """
    history, replies = episode["messages"], own_replies(episode)
    if not replies:
        return history, []
    first, last = min(replies), max(replies)
    rest = [
        m | {"weight": 0} if m["role"] == "assistant" and i not in replies else m
        for i, m in enumerate(history[first : last + 1], first)
    ]
    return history[:first], rest


def _key(messages: list[Record]) -> str:
    """What the messages say, without the ids of tool calls or the space around a text."""
    return files.to_json([(said(m), m.get("images")) for m in messages])


def _identity(row: Record, first: str, second: str) -> str:
    return digest([_key(row[key]) for key in ("prompt", first, second)])


def _margin(row: Record) -> float:
    return float(row["chosen_reward"] - row["rejected_reward"])
