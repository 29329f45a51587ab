"""Putting together what the ranks of a sharded learner found for their shares of a batch."""

from collections.abc import Sequence

from etude.core.engines import ForwardOutput
from etude.learner.config import ParallelDims


def merge_outputs(
    outputs: Sequence[ForwardOutput], shares: Sequence[Sequence[int]], dims: ParallelDims
) -> ForwardOutput:
    """`outputs` are by rank, and `shares` are the episodes of each data-parallel share."""
    scored = outputs[-dims.stage_size :: dims.tensor * dims.context]  # the last stage has the head
    result = ForwardOutput.of(sum(map(len, shares)), any(output.values for output in scored))
    for output in outputs[:: dims.tensor]:  # each has routed other tokens, or in other layers
        result.count_experts(output.expert_tokens)
    for share, output in zip(shares, scored, strict=True):
        result.loss += output.loss
        result.tokens_computed += output.tokens_computed
        for place, i in enumerate(share):
            result.logprobs[i] = output.logprobs[place].copy()  # Ray's arrays are read-only
            if output.values:
                result.values[i] = output.values[place].copy()
        result.top_logprobs |= {share[i]: top.copy() for i, top in output.top_logprobs.items()}
        result.top_ids |= {share[i]: top.copy() for i, top in output.top_ids.items()}
    return result
