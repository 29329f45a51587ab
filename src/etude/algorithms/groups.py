"""What an algorithm can learn from a group: its usable episodes, its signal, and if it is stuck."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix

import numpy as np

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.estimators import differ
from etude.algorithms.traces import Trace
from etude.core.episode import Episode, Group


def usable(episode: Episode, role: str, config: AlgorithmConfig) -> bool:
    """Whether a role's side of an episode can be learned from."""
    return episode.rewards[role] is not None if config.rewarded else episode.error is None


def traces_of(group: Group, role: str, config: AlgorithmConfig) -> list[Trace]:
    """A role's traces of the group's usable episodes."""
    traces = [Trace.of(episode, role) for episode in group if usable(episode, role, config)]
    for trace in traces:
        if config.kl_estimator == "k1":
            trace.kl_weight = config.kl_weight
        if config.prefers:
            trace.put("chosen", np.repeat([t.info["chosen"] for t in trace.turns], trace.sizes))
            trace.put("margin", trace.turns[0].info.get("margin", 0.0))
        elif config.is_offline:
            weights = [turn.info.get("weight", 1.0) for turn in trace.turns]
            trace.loss_weights = np.repeat(np.array(weights, np.float64), trace.sizes)
    return traces


def has_signal(group: Group, roles: Sequence[str], config: AlgorithmConfig) -> bool:
    """Whether the environment's own rewards tell a group's episodes apart."""
    played = set(roles) & group[0].rewards.keys()
    return any(traces_differ(traces_of(group, role, config), config) for role in played)


def traces_differ(traces: Sequence[Trace], config: AlgorithmConfig) -> bool:
    """`has_signal` for one role's usable traces."""
    return any(map(differ, config.estimator().compared_rewards(traces)))


def is_stuck(group: Sequence[Trace], solved: float) -> bool:
    """Whether a group's episodes all fail with the same reward.

    Such a group has no advantages. If the policy is sure of its reply, nothing will ever be sampled
    that could teach it better, while its other tasks make it surer still. So a stuck group gets an
    entropy bonus, and its task may be played again.
    """
    rewards = [trace.reward for trace in group if "sampled_logprobs" in trace.inputs]
    return len(rewards) > 1 and not differ(rewards) and rewards[0] < solved


def is_pass_fail(groups: Iterable[Sequence[Trace]], solved: float) -> bool:
    """Whether all the episodes of a batch that fail earn the same.

    Only then do the remedies for stuck groups apply. Partial credit already leads a policy toward
    what it cannot yet do, and there the remedies were measured to hurt.
    """
    return not differ([t.reward for group in groups for t in group if t.reward < solved])


def entropy_bonus(group: Sequence[Trace], config: AlgorithmConfig, solved: float) -> float:
    """The weight of a stuck group's bonus. It falls to 0 as entropy rises to `entropy_floor`."""
    if not (config.exploration and config.compares and is_stuck(group, solved)):
        return 0.0
    sampled = [t.inputs["sampled_logprobs"] for t in group if "sampled_logprobs" in t.inputs]
    entropy = -float(np.concatenate(sampled).mean())
    return config.exploration * max(1 - entropy / config.entropy_floor, 0.0)


def is_worth_retrying(group: Sequence[Trace], solved: float) -> bool:
    """Whether a group is stuck, and at most half of the tokens that it sampled are distinct.

    Playing such a task again costs little, since shared tokens are computed once.
    """
    if not is_stuck(group, solved):
        return False
    sampled = sorted(
        [token for t in trace.turns for token in trace.episode.branches[t.branch][t.start : t.end]]
        for trace in group
    )
    shared = sum(len(commonprefix(pair)) for pair in pairwise(sampled))
    return 2 * shared >= sum(map(len, sampled))
