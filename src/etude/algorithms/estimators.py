"""Advantage estimators: from scored groups to an advantage for each token.

An estimator is a class. Its fields are the `[algorithm]` keys that it reads, and its class
variables say what it needs from the trainer. docs/algorithms.md says how to add one.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from etude.algorithms.traces import Doubles, Groups, Trace
from etude.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

MIN_DEVIATION = 1e-4
"""A batch's advantages that differ by less are rounding in log-probs and values."""


class Estimator(Settings):
    """The base of every advantage estimator."""

    rewarded: ClassVar[bool] = True
    """It learns from rewards, so it leaves out an episode that has none."""
    compares: ClassVar[bool] = False
    """It measures an episode against the others of its group."""
    has_values: ClassVar[bool] = False
    """It reads a value head's `old_values`, and trains the head by `value_loss`."""
    distils: ClassVar[bool] = False
    """It reads a teacher's `teacher_logprobs`."""
    offline: ClassVar[bool] = False
    """It is for episodes that are read from the data."""

    def __call__(self, groups: Groups) -> Iterable[ArrayLike]:
        """For each trace of the batch in order, one advantage or one for each token."""
        raise NotImplementedError

    def compared_rewards(self, group: Sequence[Trace]) -> Sequence[Sequence[float]]:
        """The sets of rewards in a group, one of which must vary for the group to have signal."""
        return [[trace.reward for trace in group]]

    def value_loss(self, values: "Tensor", inputs: Mapping[str, "Tensor"]) -> "Tensor":
        """Each token's loss for the value head."""
        raise NotImplementedError


ESTIMATORS: dict[str, type[Estimator]] = {}
E = TypeVar("E", bound=type[Estimator])


def register_estimator(name: str) -> Callable[[E], E]:
    """A class decorator that makes an estimator available as `algorithm.advantage = name`."""

    def register(estimator: E) -> E:
        ESTIMATORS[name] = estimator
        return estimator

    return register


class NormalisedEstimator(Estimator):
    """An estimator that centres its advantages, and may scale them."""

    divide_by_std: bool = True
    """Divide centred advantages by their population standard deviation."""

    def whitened(self, arrays: Sequence[Doubles]) -> list[Doubles]:
        """The arrays, centred and scaled over all their entries together."""
        joined = np.concatenate([np.empty(0), *arrays])
        deviation = joined.std() if len(joined) else 0.0
        if deviation < MIN_DEVIATION:
            return [np.zeros_like(array) for array in arrays]
        mean = joined.mean()
        return [(array - mean) / (deviation if self.divide_by_std else 1.0) for array in arrays]


class DiscountedEstimator(NormalisedEstimator):
    """An estimator over discounted returns."""

    gamma: float = Field(1.0, ge=0, le=1)
    """The discount: a turn for `returns`, and a token for `gae` and `reinforce++`."""


class GroupEstimator(NormalisedEstimator):
    """An estimator that centres and scales within each group.

    A group's deviation depends on what its task hides from a player, and on the others' moves.
    Dividing by it makes a player seek the likeliest win and not the highest expected payoff, which
    moves a game's equilibrium. So with several roles it is left out, unless the user asks.
    """

    compares = True

    divide_in_games: bool = False
    """With several roles, `grpo` and `returns` divide only if this is set too: it
    [biases](games.md#hidden-information) a game that has hidden information or chance."""

    def scale(self, group: Sequence[Trace], rewards: Sequence[float]) -> float:
        """A group's divisor. Pass rewards without penalties, which equal rewards would blow up."""
        is_game = any(len(trace.episode.rewards) > 1 for trace in group)
        divides = self.divide_by_std and (self.divide_in_games or not is_game)
        return statistics.pstdev(rewards) if divides and differ(rewards) else 1.0


@register_estimator("grpo")
class Grpo(GroupEstimator):
    """An episode's reward less its group's mean."""

    def __call__(self, groups: Groups) -> Iterator[float]:
        for group in groups:
            scale = self.scale(group, [trace.reward for trace in group])
            yield from (value / scale for value in centred([t.net_reward() for t in group]))


@register_estimator("rloo")
class Rloo(Estimator):
    """An episode's reward less the mean of its group's other episodes."""

    compares = True

    def __call__(self, groups: Groups) -> Iterator[float]:
        for group in groups:
            for value in centred([trace.net_reward() for trace in group]):
                yield value * len(group) / max(len(group) - 1, 1)


@register_estimator("returns")
class TurnReturns(GroupEstimator, DiscountedEstimator):
    """GRPO turn by turn, on the discounted rewards from that turn on."""

    def __call__(self, groups: Groups) -> Iterator[Doubles]:
        for group in groups:
            net_returns = self._by_turn([trace.net_turn_rewards() for trace in group])
            turns = [
                np.divide(centred(net), self.scale(group, gross))
                for net, gross in zip(net_returns, self.compared_rewards(group), strict=True)
            ]
            for i, trace in enumerate(group):
                yield np.repeat([turn[i] for turn in turns[: len(trace.turns)]], trace.sizes)

    def compared_rewards(self, group: Sequence[Trace]) -> list[tuple[float, ...]]:
        return self._by_turn([trace.turn_rewards for trace in group])

    def _by_turn(self, rewards: Sequence[Doubles]) -> list[tuple[float, ...]]:
        """For each turn, every episode's return from there on: 0 for one that has ended."""
        by_episode = (returns(turns, self.gamma).tolist() for turns in rewards)
        return list(zip_longest(*by_episode, fillvalue=0.0))


@register_estimator("reinforce++")
class ReinforcePlusPlus(DiscountedEstimator):
    """The discounted rewards from each token on, whitened over the batch."""

    def __call__(self, groups: Groups) -> list[Doubles]:
        rewards = [trace.net_token_rewards() for group in groups for trace in group]
        return self.whitened([returns(tokens, self.gamma) for tokens in rewards])


@register_estimator("gae")
class Gae(DiscountedEstimator):
    """Generalised advantage estimates. Each trace also gets the `returns` for the value head."""

    has_values = True

    gae_lambda: float = Field(1.0, ge=0, le=1)
    """Lower values trust the value head more, and the episode's own rewards less."""
    value_weight: float = Field(0.5, gt=0)
    """The weight of the value head's squared error."""

    def __call__(self, groups: Groups) -> list[Doubles]:
        estimates = []
        for trace in (trace for group in groups for trace in group):
            values = trace.inputs.get("old_values", np.empty(0))
            estimates.append(gae(trace.net_token_rewards(), values, self.gamma, self.gae_lambda))
            trace.put("returns", estimates[-1] + values)
        return self.whitened(estimates)

    def value_loss(self, values: "Tensor", inputs: Mapping[str, "Tensor"]) -> "Tensor":
        return self.value_weight * (values - inputs["returns"]).square()


class TeacherLogRatio(Estimator):
    """On-policy distillation: how much likelier the teacher finds each sampled token."""

    rewarded = False
    distils = True

    def __call__(self, groups: Groups) -> Iterator[ArrayLike]:
        for inputs in (trace.inputs for group in groups for trace in group):
            is_taught = "teacher_logprobs" in inputs
            yield inputs["teacher_logprobs"] - inputs["sampled_logprobs"] if is_taught else 0.0


@register_estimator("teacher")
class FrozenTeacher(TeacherLogRatio):
    """The teacher is another policy."""

    teachers: dict[str, str] = {}
    """For `distill` on a mix: each part's teacher among `[policies]`. By default, `teacher`."""


@register_estimator("self_teacher")
class SelfTeacher(TeacherLogRatio):
    """The teacher is the model that the run began with, shown a hint.

    It does not follow the student. Then nothing anchors the two, and both came to skip the work
    and state the hint's answer.
    """

    solution_column: str | None = None
    """For `self_distill`: the column of worked solutions that only the teacher is shown."""


@register_estimator("none")
class UnitAdvantage(Estimator):
    """An advantage of 1 for every token."""

    rewarded = False
    offline = True

    def __call__(self, groups: Groups) -> list[float]:
        return [1.0 for group in groups for _ in group]


def differ(rewards: Sequence[float]) -> bool:
    """Whether rewards differ by more than rounding, which must not be blown up into a signal."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), abs_tol=1e-12)


def centred(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean."""
    if not differ(rewards):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def returns(rewards: ArrayLike, gamma: float) -> Doubles:
    """Each reward plus the discounted ones after it."""
    totals = np.array(rewards, dtype=np.float64).tolist()
    for i in range(len(totals) - 2, -1, -1):
        totals[i] += gamma * totals[i + 1]
    return np.array(totals)


def gae(rewards: ArrayLike, values: ArrayLike, gamma: float, lam: float) -> Doubles:
    """Generalised advantage estimates. Nothing is earned after the last token."""
    before = np.asarray(values, dtype=np.float64)
    after = np.append(before, 0.0)[1:]
    return returns(np.asarray(rewards) + gamma * after - before, gamma * lam)
