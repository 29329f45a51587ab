"""Minibatches, and the weights that make a batch's loss a plain sum over its episodes."""

import random
from collections.abc import Sequence

from etude.algorithms.estimators import Groups
from etude.algorithms.traces import Trace


def minibatches(groups: Groups, count: int, seed: int) -> list[Groups]:
    """Whole groups, so that each keeps its shared prefix."""
    if count == 1:
        return [groups]
    shuffled = random.Random(seed).sample(groups, len(groups))
    return [shuffled[i::count] for i in range(min(count, len(groups)))]


def weigh(groups: Groups, aggregation: str, max_tokens: int) -> list[Trace]:
    """Set `weights`, and return the traces that have tokens. All count, computed or not."""
    spoken: list[Sequence[Trace]] = [[t for t in group if t.turns] for group in groups]
    spoken = [group for group in spoken if group]
    traces = [trace for group in spoken for trace in group]
    tokens = sum(trace.size for trace in traces)
    for group in spoken:
        of_task = sum(trace.size for trace in group)
        for trace in group:
            denominators = {
                "token": tokens,
                "sequence": len(traces) * trace.size,
                "task": len(spoken) * of_task,
                "constant": len(traces) * max_tokens,
            }
            own = 1.0 if trace.loss_weights is None else trace.loss_weights
            trace.put("weights", own / denominators[aggregation])
    return traces
