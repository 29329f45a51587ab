"""A user's own advantage or loss, with what it returns checked. Importing this needs no torch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.algorithms.advantages import Doubles
from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.estimators import Groups, total_rewards
from etude.algorithms.traces import Trace
from etude.core.engines import Scores
from etude.core.errors import InputError, locate
from etude.system import user_code

Function = Callable[..., Any]
SIGNATURES = {"advantage": "(rewards) or (rewards, episodes)", "loss": "(scores, inputs)"}


def find_custom(config: AlgorithmConfig, given: Mapping[str, Function]) -> dict[str, Function]:
    """The functions that `advantage` and `loss` name. `given` holds those passed from Python."""
    found = dict(given)
    for key, signature in SIGNATURES.items():
        name = getattr(config, key)
        if key not in found and (parts := user_code.split_name(name)):
            found[key] = user_code.load(*parts)
        elif key not in found and ":" in name:
            raise InputError(f"algorithm.{key} = {name!r} is not written file.py:name.")
        counts = (1, 2) if key == "advantage" else (2,)
        if key in found and not any(_takes(found[key], count) for count in counts):
            raise InputError(f"algorithm.{key} must be a function of {signature}: {name} is not.")
    return found


@dataclass(frozen=True)
class CustomAdvantage:
    function: Function

    def __call__(self, groups: Groups, config: AlgorithmConfig) -> Iterator[Doubles]:
        named = "episodes" in inspect.signature(self.function).parameters
        count = 1 if _takes(self.function, 1) and not named else 2
        for group in filter(None, groups):
            arguments = total_rewards(group, config), [trace.episode for trace in group]
            try:
                values = list(self.function(*arguments[:count]))
                if len(values) != len(group):
                    raise ValueError(f"it gave {len(values)} advantages for {len(group)} rewards")
                yield from list(map(_for_tokens, values, group))
            except Exception as error:
                raise InputError(f"algorithm.advantage failed: {locate(error)}") from error


@dataclass(frozen=True)
class CustomLoss:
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
