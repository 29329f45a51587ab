"""A group as the prefix tree that it is."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from os.path import commonprefix
from statistics import fmean
from typing import Any, NamedTuple

from etude.dashboard.records import StoredEpisode, text_of
from etude.dashboard.registry import RunLocation
from etude.dashboard.tokens import speller


class Strand(NamedTuple):
    """One path from the root of the tree: a branch of an episode."""

    units: list[Any]
    """Tokens; or whole messages, for a policy whose tokens the run does not have."""
    pieces: list[str]
    written: dict[int, float | None]
    """Where the role itself wrote, with that turn's advantage."""
    line: int


def describe(
    location: RunLocation, group: Sequence[tuple[int, StoredEpisode]], role: str | None
) -> dict[str, Any]:
    """The tree of one role's side of a group, as nodes in depth-first order."""
    roles = list(dict.fromkeys(r for _, e in group for r in (e.role, *(t.role for t in e.turns))))
    role = role if role in roles else roles[0]
    rewards = {line: record.reward_of(role) for line, record in group}
    advantages = {line: record.advantage_of(role) for line, record in group}
    trained = any(value is not None for value in advantages.values())
    scored = _known(rewards.values())
    if scored and not trained:
        advantages = {line: None if r is None else r - fmean(scored) for line, r in rewards.items()}
    strands = list(_token_strands(location, group, role))
    in_tokens = bool(strands)
    strands = strands or list(_message_strands(group, role))
    nodes = []
    for depth, start, end, members in _segments(strands):
        lines = sorted({strand.line for strand in members})
        by_token = (s.written.get(i) for s in members for i in range(start, end))
        values = _known(by_token) or _known(advantages[line] for line in lines)
        first = members[0]
        stretches = groupby(range(start, end), first.written.__contains__)
        nodes.append(
            {
                "depth": depth,
                "size": end - start,
                "text": [(wrote, "".join(first.pieces[i] for i in at)) for wrote, at in stretches],
                "count": len(lines),
                "advantage": _mean(values),
                "ends": [
                    {"line": line, "reward": rewards[line]}
                    for line in sorted({s.line for s in members if len(s.units) == end})
                ],
            }
        )
    return {
        "task": group[0][1].task,
        "role": role,
        "roles": roles,
        "episodes": len(group),
        "trained": trained,
        "unit": "tokens" if in_tokens else "messages",
        "flat": sum(len(strand.units) for strand in strands),
        "distinct": sum(node["size"] for node in nodes),
        "nodes": nodes,
    }


def _token_strands(
    location: RunLocation, group: Sequence[tuple[int, StoredEpisode]], role: str
) -> Iterator[Strand]:
    spellers = cache(partial(speller, location))
    for line, record in group:
        turns = [turn for turn in record.turns if turn.role == role and turn.end > turn.start]
        for branch, ids in enumerate(record.branches):
            if in_branch := [turn for turn in turns if turn.branch == branch]:
                written = {
                    i: t.advantage for t in in_branch for i in range(t.start, min(t.end, len(ids)))
                }
                yield Strand(ids, spellers(in_branch[0].policy)(ids), written, line)


def _message_strands(group: Sequence[tuple[int, StoredEpisode]], role: str) -> Iterator[Strand]:
    for line, record in group:
        for name, messages in record.threads().items():
            if name.partition("#")[0] == role:
                texts = [f"{message.get('role')}: {text_of(message)}\n" for message in messages]
                yield Strand(texts, texts, dict.fromkeys(record.turns_of(name)), line)


def _segments(strands: list[Strand]) -> Iterator[tuple[int, int, int, list[Strand]]]:
    """Each stretch that some strands share: its depth, its span and the strands. Parents first."""
    stack = [(0, 0, sorted(strands, key=lambda strand: strand.units))] if strands else []
    while stack:
        depth, start, members = stack.pop()
        end = start + len(commonprefix([members[0].units[start:], members[-1].units[start:]]))
        if end > start:
            yield depth, start, end, members
            depth += 1
        longer = [strand for strand in members if len(strand.units) > end]
        parts = [list(part) for _, part in groupby(longer, lambda strand: strand.units[end])]  # noqa: B023
        stack += [(depth, end, part) for part in sorted(parts, key=len)]


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float]) -> float | None:
    """The mean, or exactly 0 if the values, which are stored to six digits, cancel."""
    if not values:
        return None
    mean = fmean(values)
    return mean if abs(mean) > 1e-5 * max(map(abs, values)) else 0.0
