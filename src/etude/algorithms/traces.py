"""Traces, the unit that advantages and losses work on, and the minibatches that they form.

A trace is one role's side of one episode, with an array entry for each token that the role wrote.
Tokens that a thinking budget forced have none.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from etude.core.engines import UNKNOWN_EXPERT, Branch, Datum, Routes
from etude.core.episode import Episode, Turn
from etude.core.tree import common_prefix, prefix_order

Doubles = NDArray[np.float64]


@dataclass
class Trace:
    """One role's turns in an episode, with their rewards and the loss's per-token inputs."""

    episode: Episode
    turns: list[Turn]
    reward: float = 0.0
    turn_rewards: Doubles = field(default_factory=lambda: np.empty(0))
    """One for each turn. They add up to `reward`, unless there are no turns."""
    length_costs: Doubles = field(default_factory=lambda: np.empty(0))
    """Each turn's length penalty, kept apart from the environment's own reward."""
    kl_weight: float = 0.0
    """The weight of the KL penalty that comes out of the reward (the k1 estimator)."""
    inputs: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    loss_weights: Doubles | None = None
    """For SFT: what each token's loss is multiplied by, which is its message's weight."""
    top_ids: NDArray[np.int32] | None = None
    """For top-k distillation: the tokens that are compared at each place."""

    @classmethod
    def of(cls, episode: Episode, role: str) -> Self:
        turns = [turn for turn in episode.turns if turn.role == role and turn.targets]
        reward = episode.rewards[role] or 0.0
        earned = np.array([turn.reward for turn in turns], float)
        earned[-1:] += reward - earned.sum()  # what `score_group` or `on_truncation` changed
        trace = cls(episode, turns, reward, earned, np.zeros(len(turns)))
        if sampled := [logprob for turn in turns for logprob in turn.chosen(turn.logprobs)]:
            trace.put("sampled_logprobs", sampled)
        return trace

    @property
    def sizes(self) -> list[int]:
        """The number of tokens that each turn wrote."""
        return [len(turn.targets) for turn in self.turns]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def length(self) -> int:
        """The number of its tokens with their context, as plain sequences."""
        return sum(len(self.episode.branches[i]) for i in {turn.branch for turn in self.turns})

    @property
    def versions(self) -> NDArray[np.int64]:
        """The version of the weights that sampled each token."""
        return np.array([v for turn in self.turns for v in turn.chosen(turn.versions)], np.int64)

    @property
    def has_gradient(self) -> bool:
        """Whether its advantages or its entropy bonus give it a gradient."""
        return bool(self.inputs["advantages"].any()) or "entropy_bonus" in self.inputs

    def put(self, name: str, values: ArrayLike) -> None:
        """Set an input of the loss, from a single value or from one for each token."""
        self.inputs[name] = np.full(self.size, values, dtype=np.float32)

    def charge_length(self, penalty: float, free: int, max_tokens: int) -> None:
        over = np.maximum(np.array(self.sizes, dtype=np.float64) - free, 0)
        self.length_costs = penalty * over / (max_tokens - free)

    def net_reward(self) -> float:
        """The episode's reward less the length and KL penalties."""
        return self.reward - float(self.length_costs.sum() + self._kl_costs().sum())

    def net_turn_rewards(self) -> Doubles:
        """Each turn's reward less its length and KL penalties."""
        kl_costs = [costs.sum() for costs in self._split_by_turn(self._kl_costs())]
        return self.turn_rewards - self.length_costs - np.array(kl_costs, dtype=np.float64)

    def net_token_rewards(self) -> Doubles:
        """Each token's reward less its penalties. A turn's reward stands at its last token."""
        rewards = -self._kl_costs()
        rewards[np.cumsum(self.sizes, dtype=np.int64) - 1] += self.turn_rewards - self.length_costs
        return rewards

    def mark_turns(self, trained: bool, credited: bool) -> None:
        """Record on each turn its mean advantage and whether it was trained on, for the log."""
        by_turn = self._split_by_turn(self.inputs["advantages"])
        for turn, advantages in zip(self.turns, by_turn, strict=True):
            turn.advantage = float(f"{advantages.mean():.6g}") if credited else None
            turn.trained = trained

    @cached_property
    def branches(self) -> list[Branch]:
        by_branch: dict[int, list[Turn]] = {}
        for turn in self.turns:  # a role never returns to an earlier branch, so these stay in order
            by_branch.setdefault(turn.branch, []).append(turn)
        images = self.episode.images
        branches: list[Branch] = []
        for number, turns in by_branch.items():
            tokens = self.episode.branches[number]
            targets = [place for turn in turns for place in turn.targets]
            candidates = masks = None
            if any(turn.candidates for turn in turns):
                candidates = [
                    c for t in turns for c in t.chosen(t.candidates) or [()] * len(t.targets)
                ]
            if any(turn.masks for turn in turns):
                masks = [m for t in turns for m in t.chosen(t.masks) or [b""] * len(t.targets)]
            routes = _join_routes(tokens, turns, branches)
            branches.append(Branch(tokens, targets, images, None, candidates, routes, masks))
        return branches

    def datum(self, replays: bool = True) -> Datum:
        """The trace as a learner takes it. Only the policy that sampled it `replays` its routes."""
        if replays:
            datum = Datum(self.branches, self.inputs)
            return datum if self.top_ids is None else datum.with_top_ids(self.top_ids)
        return Datum([replace(branch, routes=None) for branch in self.branches], self.inputs)

    def _kl_costs(self) -> Doubles:
        if not (self.kl_weight and self.turns):
            return np.zeros(self.size)
        log_ratios = self.inputs["sampled_logprobs"] - self.inputs["reference_logprobs"]
        return self.kl_weight * log_ratios.astype(np.float64)

    def _split_by_turn(self, values: ArrayLike) -> list[NDArray[np.floating]]:
        return np.split(values, np.cumsum(self.sizes, dtype=np.int64))[:-1]


def _join_routes(
    tokens: Sequence[int], turns: Sequence[Turn], earlier: Sequence[Branch]
) -> Routes | None:
    """A branch's routes. Each token has the one that it was first computed with."""
    reported = [(turn.end - 1, turn.routes) for turn in turns if turn.routes is not None]
    if not reported:
        return None
    routes = np.full((turns[-1].end - 1, *reported[0][1].shape[1:]), UNKNOWN_EXPERT, np.int16)
    known = 0
    context = np.array(tokens[: turns[0].start - 1])  # the last token has begun a reply of its own
    for branch in earlier:
        if branch.routes is not None:
            shared = common_prefix(np.array(branch.tokens[: len(branch.routes)]), context)
            routes[known:shared] = branch.routes[known:shared]
            known = max(known, shared)
    for end, new in reported:
        count = min(len(new), end - known)
        routes[end - count : end] = new[len(new) - count :]
        known = end
    return routes


def share_prompt_routes(traces: Sequence[Trace]) -> None:
    """Give a prompt the same routes in all the traces that have it.

    Another sampler or version of the weights routes a few of its tokens otherwise, and the tree
    would part at the first of them. A token that a trace's reply was drawn after keeps its route.
    """
    routed = [
        (np.array(branch.tokens[: len(branch.routes)]), branch.targets[0] - 1, branch.routes)
        for trace in traces
        if any(turn.routes is not None for turn in trace.turns)  # or its branches are not built
        for branch in trace.branches
        if branch.routes is not None
    ]
    in_order = [routed[i] for i in prefix_order([tokens for tokens, *_ in routed])]
    for (earlier_tokens, _, earlier_routes), (tokens, prompt, routes) in pairwise(in_order):
        shared = common_prefix(earlier_tokens, tokens[:prompt])
        routes[:shared] = earlier_routes[:shared]


Groups = Sequence[Sequence[Trace]]


def minibatches(groups: Groups, count: int, seed: int) -> list[Groups]:
    """Split a batch into minibatches of whole groups, so that each keeps its shared prefix."""
    if count == 1:
        return [groups]
    shuffled = random.Random(seed).sample(groups, len(groups))
    return [shuffled[i::count] for i in range(min(count, len(groups)))]


def weigh(groups: Groups, aggregation: str, max_tokens: int) -> list[Trace]:
    """Set the `weights` that make a minibatch's loss a plain sum over its traces.

    Returns the traces that have tokens. All count in the denominator, computed or not.
    """
    nonempty = [[trace for trace in group if trace.turns] for group in groups]
    nonempty = [group for group in nonempty if group]
    traces = [trace for group in nonempty for trace in group]
    tokens = sum(trace.size for trace in traces)
    for group in nonempty:
        group_tokens = sum(trace.size for trace in group)
        for trace in group:
            denominators = {
                "token": tokens,
                "sequence": len(traces) * trace.size,
                "task": len(nonempty) * group_tokens,
                "constant": len(traces) * max_tokens,
            }
            weights = 1.0 if trace.loss_weights is None else trace.loss_weights
            trace.put("weights", weights / denominators[aggregation])
    return traces
