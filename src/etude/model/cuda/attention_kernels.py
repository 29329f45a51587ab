"""Triton kernels for attention over a token tree and its gradient, in FlashAttention's manner.

Keys are read where they lie, and nothing is added atomically, so a pass repeats bit for bit.
`tiles.TreePlan` describes `plan`. Scores and log-sums are in base 2.

Shapes: N nodes, H query heads, J KV heads, D values a head. Log-sums and deltas are [H, N].
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _place(
    tensor: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one head of the nodes from `first` on, and which of them are in the tensor."""
    r, d = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    start = tensor + (tl.cast(first, tl.int64) * HEADS + head) * DIM
    return start + (r * (HEADS * DIM) + d), (r < count - first) & (d < DIM)


@triton.jit
def _read(
    tensor: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _place(tensor, first, head, count, ROWS, HEADS, DIM, PADDED)
    return tl.load(pointers, inside, 0.0) if MASKED or DIM < PADDED else tl.load(pointers)


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    if SOFTCAP is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = (2 * tl.sigmoid(products * (scale * 2 / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)  # tanh
    return scores


@triton.jit
def _through_cap(gradient: tl.tensor, scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        capped = scores * (1 / (SOFTCAP * LOG2_E))
        gradient *= 1 - capped * capped
    return gradient


@triton.jit
def _visible(
    plan: tl.tensor, count: tl.tensor, query: tl.tensor, key: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    seen = (key <= query) & (query < tl.load(plan + key, key < count, 0))
    if WINDOW is not None:
        oldest = tl.load(plan + count + query, query < count, 0) - WINDOW
        seen = seen & (tl.load(plan + count + key, key < count, 0) > oldest)
    return seen


@triton.jit(do_not_specialize=["tiles", "count"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    plan: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile, head = plan + tiles + tl.program_id(0) // HEADS * 5, tl.program_id(0) % HEADS
    first, kv_head = tl.load(tile) * ROWS, head // (HEADS // KV_HEADS)
    rows = first + tl.arange(0, ROWS)
    q = _read(query, first, head, count, ROWS, HEADS, KEY_DIM, DIM, True)
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, DIM], tl.float32)
    for masked in tl.static_range(2):
        for i in range(tl.load(tile + 2 + masked), tl.load(tile + 3 + masked), 2):
            for at in range(tl.load(plan + i), tl.load(plan + i + 1), STEP):
                k = _read(key, at, kv_head, count, STEP, KV_HEADS, KEY_DIM, DIM, masked)
                v = _read(value, at, kv_head, count, STEP, KV_HEADS, VALUE_DIM, DIM, masked)
                scores = _scores(q, k, scale, SOFTCAP)
                if masked:
                    keys = at + tl.arange(0, STEP)
                    seen = _visible(plan, count, rows[:, None], keys[None, :], WINDOW)
                    scores = tl.where(seen, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
                total = total * rescale + tl.sum(weights, 1)
                result *= rescale[:, None]
                result = tl.dot(weights.to(v.dtype), v, result, input_precision="ieee")
                top = new_top
    if sinks is not None:  # a sink is one more key, whose value is zero
        total += tl.exp2(tl.minimum(tl.load(sinks + head).to(tl.float32) * LOG2_E - top, 100.0))
    total = tl.maximum(total, 1e-30)  # padding has seen nothing
    pointers, inside = _place(output, first, head, count, ROWS, HEADS, VALUE_DIM, DIM)
    tl.store(pointers, result / total[:, None], inside)
    tl.store(log_sums + head * count + rows, top + tl.log2(total), rows < count)


@triton.jit(do_not_specialize=["tiles", "count"])
def query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    d_output: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    d_query: tl.tensor,
    plan: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes the deltas: each output's product with its gradient."""
    tile, head = plan + tiles + tl.program_id(0) // HEADS * 5, tl.program_id(0) % HEADS
    first, kv_head = tl.load(tile) * ROWS, head // (HEADS // KV_HEADS)
    rows = first + tl.arange(0, ROWS)
    q = _read(query, first, head, count, ROWS, HEADS, KEY_DIM, DIM, True)
    d_o = _read(d_output, first, head, count, ROWS, HEADS, VALUE_DIM, DIM, True)
    o = _read(output, first, head, count, ROWS, HEADS, VALUE_DIM, DIM, True)
    delta = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    tl.store(deltas + head * count + rows, delta, rows < count)
    log_sum = tl.load(log_sums + head * count + rows, rows < count, 0.0)
    d_q = tl.zeros([ROWS, DIM], tl.float32)
    for masked in tl.static_range(2):
        for i in range(tl.load(tile + 2 + masked), tl.load(tile + 3 + masked), 2):
            for at in range(tl.load(plan + i), tl.load(plan + i + 1), STEP):
                k = _read(key, at, kv_head, count, STEP, KV_HEADS, KEY_DIM, DIM, masked)
                v = _read(value, at, kv_head, count, STEP, KV_HEADS, VALUE_DIM, DIM, masked)
                scores = _scores(q, k, scale, SOFTCAP)
                d_weights = tl.dot(d_o, tl.trans(v), input_precision="ieee")
                logs = scores - log_sum[:, None]
                if masked:
                    keys = at + tl.arange(0, STEP)
                    seen = _visible(plan, count, rows[:, None], keys[None, :], WINDOW)
                    logs = tl.where(seen, logs, float("-inf"))
                d = _through_cap(tl.exp2(logs) * (d_weights - delta[:, None]), scores, SOFTCAP)
                d_q = tl.dot(d.to(k.dtype), k, d_q, input_precision="ieee")
    pointers, inside = _place(d_query, first, head, count, ROWS, HEADS, KEY_DIM, DIM)
    tl.store(pointers, d_q * scale, inside)


@triton.jit(do_not_specialize=["tiles", "count"])
def key_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_output: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    key_terms: tl.tensor,
    value_terms: tl.tensor,
    plan: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each tile writes its own term of its keys' and values' gradients, in float32."""
    tile, kv_head = plan + tiles + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    first = tl.load(tile) * ROWS
    rows = first + tl.arange(0, ROWS)
    k = _read(key, first, kv_head, count, ROWS, KV_HEADS, KEY_DIM, DIM, True)
    v = _read(value, first, kv_head, count, ROWS, KV_HEADS, VALUE_DIM, DIM, True)
    d_k = tl.zeros([ROWS, DIM], tl.float32)
    d_v = tl.zeros([ROWS, DIM], tl.float32)
    for masked in tl.static_range(2):
        for i in range(tl.load(tile + 2 + masked), tl.load(tile + 3 + masked), 2):
            for member in range(HEADS // KV_HEADS):
                head = kv_head * (HEADS // KV_HEADS) + member
                for at in range(tl.load(plan + i), tl.load(plan + i + 1), STEP):
                    queries = at + tl.arange(0, STEP)
                    q = _read(query, at, head, count, STEP, HEADS, KEY_DIM, DIM, masked)
                    d_o = _read(d_output, at, head, count, STEP, HEADS, VALUE_DIM, DIM, masked)
                    log_sum = tl.load(log_sums + head * count + queries, queries < count, 0.0)
                    delta = tl.load(deltas + head * count + queries, queries < count, 0.0)
                    scores = _scores(k, q, scale, SOFTCAP)
                    d_weights = tl.dot(v, tl.trans(d_o), input_precision="ieee")
                    logs = scores - log_sum[None, :]
                    if masked:
                        seen = _visible(plan, count, queries[None, :], rows[:, None], WINDOW)
                        logs = tl.where(seen, logs, float("-inf"))
                    weights = tl.exp2(logs)
                    d_v = tl.dot(weights.to(q.dtype), d_o, d_v, input_precision="ieee")
                    d = _through_cap(weights * (d_weights - delta[None, :]), scores, SOFTCAP)
                    d_k = tl.dot(d.to(q.dtype), q, d_k, input_precision="ieee")
    own = tl.load(tile + 1) * ROWS
    pointers, inside = _place(key_terms, own, kv_head, own + ROWS, ROWS, KV_HEADS, KEY_DIM, DIM)
    tl.store(pointers, d_k * scale, inside)
    pointers, inside = _place(value_terms, own, kv_head, own + ROWS, ROWS, KV_HEADS, VALUE_DIM, DIM)
    tl.store(pointers, d_v, inside)


@triton.jit(do_not_specialize=["edges", "count"])
def sum_terms(
    terms: tl.tensor,
    total: tl.tensor,
    plan: tl.tensor,
    edges: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up the terms of each block of keys. A node has `WIDTH` values."""
    block, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = i // WIDTH < tl.minimum(count - block * ROWS, ROWS)
    result = tl.zeros([BLOCK], tl.float32)
    for tile in range(tl.load(plan + edges + block), tl.load(plan + edges + block + 1)):
        result += tl.load(terms + tl.cast(tile, tl.int64) * (ROWS * WIDTH) + i, inside, 0.0)
    tl.store(total + block.to(tl.int64) * (ROWS * WIDTH) + i, result, inside)
