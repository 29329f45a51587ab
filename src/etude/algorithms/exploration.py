"""Keeping a policy from growing sure of a reply that fails.

A group whose episodes all earn the same has no advantages. If they all fail and the policy is sure
of them, nothing will ever be sampled that could teach it better, while its other tasks make it
surer still. So such a group gets an entropy bonus, and no other does. If its episodes are mostly
the same tokens, its task is also played again, which costs little since they are computed once.

Both remedies are for rewards that only pass or fail. Partial credit already leads a policy toward
what it cannot yet do, and there the remedies were measured to hurt.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix

import numpy as np

from etude.algorithms.advantages import differ
from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.traces import Trace


def is_pass_fail(groups: Iterable[Sequence[Trace]], solved: float) -> bool:
    """Whether all the episodes of a batch that fail earn the same."""
    return not differ([t.reward for group in groups for t in group if t.reward < solved])


def is_stuck(group: Sequence[Trace], solved: float) -> bool:
    """Whether its episodes all fail alike."""
    rewards = [trace.reward for trace in group if "sampled_logprobs" in trace.inputs]
    return len(rewards) > 1 and not differ(rewards) and rewards[0] < solved


def entropy_bonus(group: Sequence[Trace], config: AlgorithmConfig, solved: float) -> float:
    """The bonus's weight for a group. It falls to 0 as its entropy rises to `entropy_floor`."""
    if not (config.exploration and config.compares and is_stuck(group, solved)):
        return 0.0
    sampled = [t.inputs["sampled_logprobs"] for t in group if "sampled_logprobs" in t.inputs]
    entropy = -float(np.concatenate(sampled).mean())
    return config.exploration * max(1 - entropy / config.entropy_floor, 0.0)


def is_worth_retrying(group: Sequence[Trace], solved: float) -> bool:
    """Whether it is stuck, and at most half of the tokens that it sampled are distinct."""
    if not is_stuck(group, solved):
        return False
    sampled = sorted(
        [token for t in trace.turns for token in trace.episode.branches[t.branch][t.start : t.end]]
        for trace in group
    )
    shared = sum(len(commonprefix(pair)) for pair in pairwise(sampled))
    return 2 * shared >= sum(map(len, sampled))
