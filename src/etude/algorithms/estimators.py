"""Giving each token its advantage. A rule takes a batch's groups, and gives one result a trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from etude.algorithms import advantages
from etude.algorithms.advantages import Doubles
from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.traces import Trace

Groups = Sequence[Sequence[Trace]]
Estimator = Callable[[Groups, AlgorithmConfig], Iterable[ArrayLike]]


def kl_costs(trace: Trace, config: AlgorithmConfig) -> Doubles:
    """What k1 takes from the reward at each token."""
    if not (config.kl_weight and config.kl_estimator == "k1" and trace.turns):
        return np.zeros(trace.size)
    moved = trace.inputs["sampled_logprobs"] - trace.inputs["reference_logprobs"]
    return config.kl_weight * moved.astype(np.float64)


def total_rewards(group: Sequence[Trace], config: AlgorithmConfig) -> list[float]:
    return [t.reward - float(t.length_costs.sum() + kl_costs(t, config).sum()) for t in group]


def token_rewards(trace: Trace, config: AlgorithmConfig) -> Doubles:
    """A turn's reward stands at its last token."""
    rewards = -kl_costs(trace, config)
    rewards[np.cumsum(trace.sizes, dtype=np.int64) - 1] += trace.turn_rewards - trace.length_costs
    return rewards


def _scale(rewards: Sequence[float], config: AlgorithmConfig) -> float:
    """Taken without the costs, which would otherwise be blown up where rewards are equal."""
    return advantages.deviation(rewards) if config.divide_by_std else 1.0


def grpo(groups: Groups, config: AlgorithmConfig) -> Iterator[float]:
    for group in groups:
        scale = _scale([trace.reward for trace in group], config)
        yield from (value / scale for value in advantages.centred(total_rewards(group, config)))


def rloo(groups: Groups, config: AlgorithmConfig) -> Iterator[float]:
    for group in groups:
        yield from advantages.leave_one_out(total_rewards(group, config))


def turn_returns(groups: Groups, config: AlgorithmConfig) -> Iterator[Doubles]:
    for group in groups:
        plain = advantages.by_turn([trace.turn_rewards for trace in group], config.gamma)
        shaped = advantages.by_turn([_turn_totals(trace, config) for trace in group], config.gamma)
        turns = [
            np.divide(advantages.centred(values), _scale(unshaped, config))
            for values, unshaped in zip(shaped, plain, strict=True)
        ]
        for i, trace in enumerate(group):
            yield np.repeat([turn[i] for turn in turns[: len(trace.turns)]], trace.sizes)


def _turn_totals(trace: Trace, config: AlgorithmConfig) -> Doubles:
    costs = np.split(kl_costs(trace, config), np.cumsum(trace.sizes, dtype=np.int64))[:-1]
    return (
        trace.turn_rewards
        - trace.length_costs
        - np.array([cost.sum() for cost in costs], dtype=np.float64)
    )


def reinforce(groups: Groups, config: AlgorithmConfig) -> list[Doubles]:
    rewards = [token_rewards(trace, config) for group in groups for trace in group]
    totals = [advantages.returns(tokens, config.gamma) for tokens in rewards]
    return advantages.whitened(totals, config.divide_by_std)


def gae(groups: Groups, config: AlgorithmConfig) -> list[Doubles]:
    """Also gives each trace the `returns` that the value head learns."""
    estimates = []
    for trace in (trace for group in groups for trace in group):
        values = trace.inputs.get("old_values", np.empty(0))
        rewards = token_rewards(trace, config)
        estimates.append(advantages.gae(rewards, values, config.gamma, config.gae_lambda))
        trace.put("returns", estimates[-1] + values)
    return advantages.whitened(estimates, config.divide_by_std)


def teacher(groups: Groups, config: AlgorithmConfig) -> Iterator[ArrayLike]:
    for inputs in (trace.inputs for group in groups for trace in group):
        yield inputs["teacher_logprobs"] - inputs["sampled_logprobs"] if inputs else 0.0


def none(groups: Groups, config: AlgorithmConfig) -> list[float]:
    return [1.0 for group in groups for _ in group]


ESTIMATORS: dict[str, Estimator] = {
    "grpo": grpo,
    "rloo": rloo,
    "returns": turn_returns,
    "reinforce++": reinforce,
    "gae": gae,
    "teacher": teacher,
    "none": none,
}
