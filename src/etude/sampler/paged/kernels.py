"""Triton kernels that store keys and values in their slots, attend over tiles, and merge the parts.

Whatever changes from step to step is read from tensors, and the grids depend only on shapes, so
the launches can be captured in a CUDA graph. Even the cache's addresses are read from a tensor:
it can be freed for the learner and allocated again, and the graphs stay valid.

Shapes: N queries, H query heads, J KV heads, D values a head. A layer's cache is [slots, J, D].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.attention.interface import Options
from etude.model.cuda.tiles import padded_dim

KEY_TILE_BYTES = 16 << 10
"""The size of a block of large keys. With values and two more stages, it fits any shared memory."""


class Tiles(NamedTuple):
    """The tiles of one kernel launch, on the device."""

    tiles: Tensor
    """[count, 6], with the fields of `tiles.Tile`. Those with no queries are skipped."""
    rows: int
    """The most pairs of a query and a head that one may have."""


class PagedBatch(NamedTuple):
    """Where one pass's tokens go, and what each of them sees."""

    addresses: Tensor
    """[layers, 2]: of each layer's keys and values."""
    table: Tensor
    """[sequences, positions]: the slot tables."""
    slots: Tensor
    positions: Tensor
    work: tuple[Tiles, ...]
    parts: Tensor
    """[N]: how many parts each query has. A padding query has none."""
    max_parts: int


@triton.jit
def _cache(addresses: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    pointer = tl.load(addresses + index).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(pointer, 16)  # or loads would not be vectorised


@triton.jit(do_not_specialize=["layer"])
def _store(
    key: tl.tensor,
    value: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    slots: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, i = tl.load(slots + token), tl.arange(0, BLOCK)
    row = tl.load(key + token * KEY_SIZE + i, i < KEY_SIZE)
    tl.store(_cache(addresses, 2 * layer, key) + slot * KEY_SIZE + i, row, i < KEY_SIZE)
    row = tl.load(value + token * VALUE_SIZE + i, i < VALUE_SIZE)
    tl.store(_cache(addresses, 2 * layer + 1, key) + slot * VALUE_SIZE + i, row, i < VALUE_SIZE)


@triton.jit(do_not_specialize=["layer", "table_width", "max_parts"])
def _attend(
    query: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    max_parts: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs which run together read the same slots.
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 6, tl.program_id(0) % KV_HEADS
    queries = tl.load(tile + 1)
    if queries > 0:
        # A row is one head of one query. The heads of a group share their keys too.
        r, d = tl.arange(0, ROWS), tl.arange(0, DIM)
        live, token = r < queries * GROUP, tl.load(tile) + r // GROUP
        row = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + r % GROUP
        in_key, in_value = (d < KEY_DIM)[None, :], (d < VALUE_DIM)[None, :]
        q = tl.load(query + row[:, None] * KEY_DIM + d[None, :], live[:, None] & in_key, 0.0)
        position = tl.load(positions + token, live, 0).to(tl.int32)
        start, end = tl.load(tile + 3), tl.minimum(tl.load(tile + 4), tl.max(position, 0) + 1)
        if WINDOW is not None:
            start = tl.maximum(
                start, tl.min(tl.where(live, position, end + WINDOW), 0) - WINDOW + 1
            )
        slot_table = table + tl.load(tile + 2).to(tl.int64) * table_width
        keys, values = _cache(addresses, 2 * layer, query), _cache(addresses, 2 * layer + 1, query)

        top = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        output = tl.zeros([ROWS, DIM], tl.float32)
        for at in range(start, end, KEYS):
            n = at + tl.arange(0, KEYS)
            inside = n < end
            head = (tl.load(slot_table + n, inside, 0).to(tl.int64) * KV_HEADS + kv_head)[:, None]
            k = tl.load(keys + head * KEY_DIM + d[None, :], inside[:, None] & in_key, 0.0)
            v = tl.load(values + head * VALUE_DIM + d[None, :], inside[:, None] & in_value, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP is not None:
                scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP  # tanh
            seen = inside[None, :] & (n[None, :] <= position[:, None])
            if WINDOW is not None:
                seen = seen & (n[None, :] > position[:, None] - WINDOW)
            scores = tl.where(seen, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            total = total * rescale + tl.sum(weights, 1)
            output = tl.dot(
                weights.to(v.dtype), v, output * rescale[:, None], input_precision="ieee"
            )
            top = new_top

        total = tl.maximum(total, 1.0)  # it is less only for a row whose window misses the tile
        part = row * max_parts + tl.load(tile + 5)
        where = partials + part[:, None] * VALUE_DIM + d[None, :]
        tl.store(where, output / total[:, None], live[:, None] & in_value)
        tl.store(log_sums + part, top + tl.log(total), live)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    parts: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `BLOCK` heads of one query."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    p, d = tl.arange(0, MAX_PARTS), tl.arange(0, DIM)
    row, live = token * HEADS + head, head < HEADS
    part = row[:, None] * MAX_PARTS + p[None, :]
    used = live[:, None] & (p < tl.load(parts + token))[None, :]
    log_sum = tl.load(log_sums + part, used, -1e30)
    top = tl.max(log_sum, 1)
    weights = tl.exp(log_sum - top[:, None])
    total = tl.sum(weights, 1)
    if sinks is not None:  # a sink is one more key, whose value is zero
        total += tl.exp(tl.minimum(tl.load(sinks + head, live, 0.0).to(tl.float32) - top, 80.0))
    where = partials + part[:, :, None] * VALUE_DIM + d[None, None, :]
    partial = tl.load(where, used[:, :, None] & (d < VALUE_DIM)[None, None, :], 0.0)
    merged = tl.sum(partial * weights[:, :, None], 1) / total[:, None]
    where = output + row[:, None] * VALUE_DIM + d[None, :]
    tl.store(where, merged, live[:, None] & (d < VALUE_DIM)[None, :])


def _tuning(rows: int, head_bytes: int, decodes: bool) -> dict[str, int]:
    """The first two were the fastest of a sweep on an H100, with heads of 256 bytes."""
    if head_bytes <= 256 and rows <= 16:
        keys, warps, stages = 16, 1, 3
    elif head_bytes <= 256 and rows <= 64:
        keys, warps, stages = 32, 4, 5 if decodes else 2
    else:
        keys = min(max(KEY_TILE_BYTES // head_bytes, 16), 64)
        warps = 4 if rows * head_bytes <= 16 << 10 else 8
        stages = 3 if rows * head_bytes <= 32 << 10 else 1
    return {"KEYS": keys, "num_warps": warps, "num_stages": stages}


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, options: Options, batch: PagedBatch, layer: int
) -> Tensor:
    """Store the batch's keys and values in the layer's cache, and attend over that."""
    query, key, value = (x.to(value.dtype).contiguous() for x in (query, key, value))
    (count, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
    dim = padded_dim(key_dim, value_dim)
    heads_at_once = min(max(2048 // (batch.max_parts * dim), 1), triton.next_power_of_2(heads))
    partials = query.new_empty(count, heads, batch.max_parts, value_dim, dtype=torch.float32)
    log_sums = query.new_empty(count, heads, batch.max_parts, dtype=torch.float32)
    output = query.new_empty(count, heads, value_dim)
    with torch.cuda.device_of(query):
        _store[(count,)](
            key,
            value,
            batch.addresses,
            layer,
            batch.slots,
            KEY_SIZE=kv_heads * key_dim,
            VALUE_SIZE=kv_heads * value_dim,
            BLOCK=triton.next_power_of_2(kv_heads * dim),
        )
        for tiles, rows in batch.work:
            _attend[(len(tiles) * kv_heads,)](
                query,
                batch.addresses,
                layer,
                batch.table,
                batch.table.shape[1],
                batch.positions,
                tiles,
                partials,
                log_sums,
                batch.max_parts,
                float(options.scale),
                WINDOW=options.window,
                SOFTCAP=options.softcap,
                GROUP=heads // kv_heads,
                KV_HEADS=kv_heads,
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                DIM=dim,
                ROWS=rows,
                **_tuning(rows, dim * key.element_size(), decodes=batch.max_parts > 1),
            )
        _merge[(count, triton.cdiv(heads, heads_at_once))](
            partials,
            log_sums,
            batch.parts,
            options.sinks,
            output,
            HEADS=heads,
            VALUE_DIM=value_dim,
            DIM=dim,
            MAX_PARTS=batch.max_parts,
            BLOCK=heads_at_once,
            num_warps=1 if batch.max_parts > 1 else 4,  # parts are then summed within a warp
        )
    return output
