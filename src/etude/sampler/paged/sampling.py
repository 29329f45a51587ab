"""Drawing tokens on the device, by inverse CDF, in one pass over the logits.

The first kernel sums each run of the vocabulary. The second picks a run, and then a token in it.
The first also copies out the rows that are to be drawn again, which costs other rows nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = 1024


@triton.jit
def _scaled_run(
    logits: tl.tensor,
    temperature: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    VOCABULARY: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    columns = run * RUN + tl.arange(0, RUN)
    x = tl.load(logits + row * VOCABULARY + columns, columns < VOCABULARY, float("-inf"))
    return x / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _sum_runs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    copies: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    VOCABULARY: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    address = tl.load(copies + row)
    if address != 0:
        columns = run * RUN + tl.arange(0, RUN)
        raw = tl.load(logits + row * VOCABULARY + columns, columns < VOCABULARY)
        tl.store(address.to(tl.pointer_type(tl.float32)) + columns, raw, columns < VOCABULARY)
    x = _scaled_run(logits, tl.load(temperatures + row), row, run, VOCABULARY, RUN)
    top = tl.maximum(tl.max(x, 0), -1e30)
    tl.store(tops + row * tl.num_programs(1) + run, top)
    tl.store(totals + row * tl.num_programs(1) + run, tl.sum(tl.exp(x - top), 0))


@triton.jit
def _find(weights: tl.tensor, share: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which that share of the total falls, and how far into it. Never an empty one."""
    i, wide = tl.arange(0, SIZE), weights.to(tl.float64)
    cdf, point = tl.cumsum(wide, 0), share * tl.sum(wide, 0)
    last = tl.max(tl.where(wide > 0, i, 0), 0)
    index = tl.min(tl.where((cdf > point) & (wide > 0), i, last), 0)
    above = tl.sum(tl.where(i == index, cdf - point, 0.0), 0)
    return index, 1 - above / tl.sum(tl.where(i == index, wide, 0.0), 0)


@triton.jit
def _pick(
    logits: tl.tensor,
    temperatures: tl.tensor,
    uniforms: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, r = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    temperature = tl.load(temperatures + row)
    run_tops = tl.load(tops + row * RUNS + r, r < RUNS, -1e30)
    top = tl.max(run_tops, 0)
    weights = tl.load(totals + row * RUNS + r, r < RUNS, 0.0) * tl.exp(run_tops - top)
    run, share = _find(weights, tl.load(uniforms + row), BLOCK)
    run = tl.where(temperature > 0, run, tl.argmax(run_tops, 0))
    x = _scaled_run(logits, temperature, row, run, VOCABULARY, RUN)
    index, _ = _find(tl.exp(x - tl.max(x, 0)), share, RUN)
    index = tl.where(temperature > 0, index, tl.argmax(x, 0))
    logit = tl.sum(tl.where(tl.arange(0, RUN) == index, x, 0.0), 0)
    # Logits that are not finite must still give a token that the next step can look up.
    tl.store(tokens + row, tl.minimum(run * RUN + index, VOCABULARY - 1))
    tl.store(logprobs + row, logit - top - tl.log(tl.sum(weights, 0)))


def draw(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor, copies: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row of float32 logits. A temperature of 0 is greedy.

    `copies` has the address that each row is copied to, or 0.
    """
    rows, vocabulary = logits.shape
    if copies is None:
        copies = logits.new_zeros(rows, dtype=torch.int64)
    runs = triton.cdiv(vocabulary, RUN)
    tops, totals = logits.new_empty(rows, runs), logits.new_empty(rows, runs)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    block = max(triton.next_power_of_2(runs), 2)
    with torch.cuda.device_of(logits):
        _sum_runs[(rows, runs)](logits, temperatures, copies, tops, totals, vocabulary, RUN)
        _pick[(rows,)](
            logits,
            temperatures,
            uniforms,
            tops,
            totals,
            tokens,
            logprobs,
            vocabulary,
            RUN,
            runs,
            block,
        )
    return tokens, logprobs
