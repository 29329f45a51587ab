"""A user's own advantage or loss function, with checks on what it returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.traces import Doubles, Groups, Trace
from etude.core.engines import Scores
from etude.core.errors import InputError, locate
from etude.system import user_code

Function = Callable[..., Any]
SIGNATURES = {"advantage": "(rewards) or (rewards, episodes)", "loss": "(scores, inputs)"}


def find_custom(config: AlgorithmConfig, passed: Mapping[str, Function]) -> dict[str, Function]:
    """The user's functions for `advantage` and `loss`. `passed` holds those given from Python."""
    functions = dict(passed)
    for key, signature in SIGNATURES.items():
        name = getattr(config, key)
        if key not in functions:
            if parts := user_code.split_name(name):
                functions[key] = user_code.load(*parts)
            elif ":" in name:
                raise InputError(f"algorithm.{key} = {name!r} is not written file.py:name.")
            else:
                continue
        counts = (1, 2) if key == "advantage" else (2,)
        if not any(_takes(functions[key], count) for count in counts):
            raise InputError(f"algorithm.{key} must be a function of {signature}: {name} is not.")
    return functions


@dataclass(frozen=True)
class CustomAdvantage:
    """Calls a user's advantage function on each group, as an `Estimator` is called on a batch."""

    function: Function

    def __call__(self, groups: Groups) -> Iterator[Doubles]:
        wants_episodes = "episodes" in inspect.signature(self.function).parameters
        count = 1 if _takes(self.function, 1) and not wants_episodes else 2
        for group in filter(None, groups):
            arguments = [trace.net_reward() for trace in group], [trace.episode for trace in group]
            try:
                values = list(self.function(*arguments[:count]))
                if len(values) != len(group):
                    raise ValueError(f"it gave {len(values)} advantages for {len(group)} rewards")
                yield from list(map(_for_tokens, values, group))
            except Exception as error:
                raise InputError(f"algorithm.advantage failed: {locate(error)}") from error


@dataclass(frozen=True)
class CustomLoss:
    """Calls a user's loss function on one episode."""

    function: Function

    def __call__(self, scores: Scores, inputs: Mapping[str, Any]) -> Any:
        try:
            loss = self.function(scores, inputs)
        except Exception as error:
            raise InputError(f"algorithm.loss failed: {locate(error)}") from error
        if getattr(loss, "ndim", None) != 0 or not getattr(loss, "requires_grad", False):
            raise InputError(
                "algorithm.loss must return a scalar tensor that depends on its scores, such as "
                f"(terms * inputs['weights']).sum(). It returned {loss!r:.60}."
            )
        return loss


def _for_tokens(value: Any, trace: Trace) -> Doubles:
    values = np.asarray(value, dtype=np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"it gave {value!r:.60}. Does it divide by a deviation of 0?")
    if values.shape == (len(trace.turns),):
        return np.repeat(values, trace.sizes)
    if values.shape not in ((), (trace.size,)):
        raise ValueError("an episode's advantage is a number, or one a turn, or one a token")
    return values


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True
