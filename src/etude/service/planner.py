"""Deciding what starts and what gives way. It does no I/O.

Claims go by priority, then by whose user has had least, then by age. The first that does not fit is
reserved: it keeps its place, and what starts past it gives way as soon as that would make room.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

LOOKAHEAD_SECONDS = 1.0
"""What is held now counts as held for this much longer, so that one round is dealt evenly."""


class Size(NamedTuple):
    cpus: float = 0
    memory_gb: float = 0
    gpus: float = 0

    def plus(self, others: Iterable["Size"], sign: int = 1) -> "Size":
        return Size(*(own + sign * sum(rest) for own, *rest in zip(self, *others, strict=True)))

    def fits(self, room: "Size") -> bool:
        cpus, memory, gpus = (max(has, 0) + 1e-9 for has in room)
        return self.cpus <= cpus and self.memory_gb <= memory and self.gpus <= gpus

    def share_of(self, whole: "Size") -> float:
        return max(own / has for own, has in zip(self, whole, strict=True) if has)

    def __str__(self) -> str:
        named = zip(self, ("CPU", "GB", "GPU"), strict=True)
        return ", ".join(_amount(max(n, 0), unit) for n, unit in named if n < math.inf)


def _amount(number: float, unit: str) -> str:
    shown = f"{number:.4g}"
    return f"{shown} {unit}" if shown == "1" or unit == "GB" else f"{shown} {unit}s"


UNLIMITED = Size(math.inf, math.inf, math.inf)


@dataclass
class Claim:
    id: str
    user: str
    size: Size
    priority: int = 0
    since: float = 0.0
    """When it was queued, or if it runs, started."""
    shared: bool = False
    """It serves everyone, so no quota binds it."""
    passed: str | None = None
    """The reserved claim that it started past."""
    idle: bool = False
    stopping: bool = False


@dataclass(frozen=True)
class Standing:
    usage: float = 0.0
    share: float = 1.0
    quota: Size = UNLIMITED


@dataclass
class Plan:
    start: list[Claim] = field(default_factory=list)
    stop: list[Claim] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)


@dataclass
class Planner:
    capacity: Size
    turn_seconds: float
    reserved: str | None = None

    def plan(
        self,
        waiting: Sequence[Claim],
        running: Sequence[Claim],
        users: Mapping[str, Standing],
        now: float,
        outside_gpus: int = 0,
    ) -> Plan:
        plan, scores = Plan(), {name: own.usage / own.share for name, own in users.items()}
        held: dict[str, Size] = defaultdict(Size)

        def hold(claim: Claim) -> None:
            share = claim.size.share_of(self.capacity) / users[claim.user].share
            scores[claim.user] += LOOKAHEAD_SECONDS * share
            held[claim.user] = held[claim.user].plus([claim.size] * (not claim.shared))

        for claim in running:
            hold(claim)
        free = self.capacity.plus([Size(gpus=outside_gpus), *(c.size for c in running)], -1)
        usable = self.capacity.plus([Size(gpus=outside_gpus)], -1)
        kept: dict[str, Size] = {}  # by user, the first claim that its quota holds back
        before, self.reserved, ahead = self.reserved, None, 0
        outside = ""
        if outside_gpus:
            outside = f" Outside processes are using {_amount(outside_gpus, 'GPU')}."
        for claim in _in_order(waiting, scores, before):
            own, quota = held[claim.user], users[claim.user].quota
            quota = UNLIMITED if claim.shared else quota
            if not (claim.size.fits(usable) and claim.size.fits(quota)):  # so it holds up nothing
                most = (
                    f"Your quota is {quota}" if claim.size.fits(usable) else f"There are {usable}"
                )
                plan.reasons[claim.id] = f"It needs {claim.size}. {most}.{outside}"
            elif quota != UNLIMITED and not _within(claim.size, own, kept.get(claim.user), quota):
                plan.reasons[claim.id] = f"Your quota is {quota}, and your jobs hold {own}."
                kept.setdefault(claim.user, claim.size)
            elif claim.size.fits(free):
                claim.passed, free = self.reserved, free.plus([claim.size], -1)
                plan.start.append(claim)
                hold(claim)
            elif self.reserved:
                ahead += 1
                plan.reasons[claim.id] = f"It is behind {ahead}, by priority and fair share."
            else:
                self.reserved = claim.id
                reason = f"It is next. It needs {claim.size}, and {free} are free.{outside}"
                reason += " A model is loaded for the APIs." * any(c.shared for c in running)
                soon = free.plus(other.size for other in running if other.stopping)
                plan.stop = self._victims(claim, running, soon, scores, now)
                soon = soon.plus(victim.size for victim in plan.stop)
                if claim.size.fits(soon):  # so its room is not lent again
                    free = Size(*map(min, free, soon.plus([claim.size], -1)))
                    reason = "It is next, and others are stopping to make room."
                plan.reasons[claim.id] = reason
        return plan

    def _victims(
        self,
        claim: Claim,
        running: Sequence[Claim],
        room: Size,
        scores: Mapping[str, float],
        now: float,
    ) -> list[Claim]:
        """None, unless they make enough room."""

        def yields(other: Claim) -> bool:
            had_its_turn = now - other.since > self.turn_seconds
            owes = had_its_turn and (other.shared or scores[other.user] > scores[claim.user])
            level = other.priority == claim.priority and (other.passed == claim.id or owes)
            return not other.stopping and (other.idle or other.priority < claim.priority or level)

        victims = sorted(filter(yields, running), key=lambda c: (c.idle, -c.priority, c.since))
        if not claim.size.fits(room.plus(victim.size for victim in victims)):
            return []
        for spared in list(victims):  # those with most right to stay come first
            if claim.size.fits(room.plus(v.size for v in victims if v is not spared)):
                victims.remove(spared)
        return victims


def _within(size: Size, held: Size, earlier: Size | None, quota: Size) -> bool:
    """It may not take what an earlier claim of its user's is waiting for."""
    parts = zip(size, held, earlier or Size(), quota, strict=True)
    return all(not own or own + has + kept <= most + 1e-9 for own, has, kept, most in parts)


def _in_order(
    waiting: Sequence[Claim], scores: Mapping[str, float], reserved: str | None
) -> Iterator[Claim]:
    """`scores` may change between two claims."""
    lines: dict[str, deque[Claim]] = defaultdict(deque)
    for claim in sorted(waiting, key=lambda c: (-c.priority, c.id != reserved, c.since)):
        lines[claim.user].append(claim)

    def rank(user: str) -> tuple[int, bool, float, float]:
        head = lines[user][0]
        return -head.priority, head.id != reserved, scores[user], head.since

    while lines:
        yield lines[user := min(lines, key=rank)].popleft()
        if not lines[user]:
            del lines[user]
