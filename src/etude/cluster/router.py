"""Choosing a request's sampler: one that holds its prefix, unless that one is too busy."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

S = TypeVar("S", bound=Hashable)

MAX_PREFIXES = 1 << 17
"""How many are remembered."""
IMBALANCE = 1.25


class Router(Generic[S]):
    def __init__(self, slack: int) -> None:
        """A sampler may have `slack` more requests than the least busy, or a quarter more."""
        self._slack = slack
        self._loads: Counter[S] = Counter()
        self._holders: OrderedDict[int | None, list[S]] = OrderedDict()

    def take(self, prefix_key: int | None, samplers: Sequence[S]) -> S:
        """Call `release` when the request has ended."""
        load = self._loads.__getitem__
        least = min(samplers, key=load)
        limit = max(load(least) + self._slack, IMBALANCE * load(least))
        holders = [held for held in self._holders.pop(prefix_key, ()) if held in samplers]
        chosen = next((held for held in holders if load(held) < limit), least)
        self._holders[prefix_key] = holders if chosen in holders else [*holders, chosen]
        if len(self._holders) > MAX_PREFIXES:
            self._holders.popitem(last=False)
        self._loads[chosen] += 1
        return chosen

    def forget(self) -> None:
        """After an update, only requests under way hold a prefix. So a resume routes alike."""
        if not any(list(self._loads.values())):
            self._holders = OrderedDict()

    def release(self, sampler: S) -> None:
        self._loads[sampler] -= 1
