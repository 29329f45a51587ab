"""The CPU back end: its attention for training and for decoding, and its output head."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.core.tree import Ints, TokenTree
from etude.model.attention.blocked import (
    AttentionCosts,
    BlockedAttention,
    QueryBlock,
    fits_sdpa,
    heads_first,
)
from etude.model.attention.interface import Attention, Options
from etude.model.backend import Backend
from etude.model.cpu import layers, threads
from etude.model.head import HeadKernels
from etude.model.language_model import LanguageModel
from etude.model.mixers import TreeMixer
from etude.model.mlp import fuse_mlps
from etude.optim.torch_private import cpu_flash_backward_op, cpu_flash_forward_op
from etude.system.files import writing

CACHED_LOGITS = 400_000
"""About as many as stay in the processor's cache."""
TABLE_ROWS = 2048
SCAN_CHUNK = 64
"""A Mamba layer pads each row to whole chunks, and its work for a token grows with their size."""
DECODE_COSTS = AttentionCosts(block=2_000, key=8)
PAIR_COST = 4
"""One query meeting one key in `SparseAttention`, in the units of `AttentionCosts`."""


class CpuHead(HeadKernels):
    """The output head's work, in pieces that stay in the processor's cache."""

    chunk_logits = 1 << 23

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return layers.linear(x, weight, bias)

    def add_weight_gradient(self, total: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
        """oneDNN cannot add to its output, so it makes parts that stay in the processor's cache."""
        if not layers.prefers_onednn(d_logits.T, hidden.T):
            super().add_weight_gradient(total, d_logits, hidden)
            return
        for rows, d in zip(total.split(TABLE_ROWS), d_logits.T.split(TABLE_ROWS), strict=True):
            rows += layers.linear(d, hidden.T)

    def normalise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Normalise a few rows at a time."""
        parts = logits.split(max(CACHED_LOGITS // logits.shape[1], 2))
        totals, entropies = zip(*map(super().normalise, parts), strict=True)
        return torch.cat(totals), torch.cat(entropies)


class CpuBackend(Backend):
    """Replaces layers with the leaner ones of `layers`, and offloads activations to disk."""

    name = "cpu"
    uses_threads = True
    mixer_call_cost = 48

    def __init__(self, device: torch.device, compiles: bool = True) -> None:
        super().__init__(device, compiles)
        self.head = CpuHead()
        # Over a long context attention costs as much as the rest of a layer. Its output is small.
        self.recompute_keeps = (cpu_flash_forward_op(),)
        layers.limit_kernel_caches()
        threads.yield_to_neighbours(self)

    def prepare(self, model: LanguageModel, sharded: bool) -> None:
        net = model.net
        fuse_mlps(net, layers.CpuGatedMLP)
        layers.replace_linears(net)
        layers.fuse_norms(net)
        if model.shares_prefixes:
            layers.fuse_attention(net)
        for mixer in net.modules():
            if isinstance(mixer, TreeMixer) and getattr(mixer, "chunk_size", 0) > SCAN_CHUNK:
                mixer.wrapped.chunk_size = SCAN_CHUNK  # type: ignore[assignment]
        table = net.get_input_embeddings()
        if model.has_linear_head and table.weight is model.head.weight and not sharded:
            # Its few rows join the head's gradient, with no second table of zeros.
            table.sparse = True

    @staticmethod
    def copies_for_decoding(weight_bytes: float) -> bool:
        return layers.has_room_to_pack(weight_bytes)

    def prepare_decoding(
        self, model: LanguageModel, packed_layers: dict[Any, Any]
    ) -> Callable[[], None]:
        packed = layers.pack_for_decoding(model, packed_layers)

        def invalidate() -> None:
            for layer in packed:
                layer.invalidate()

        return invalidate

    def tree_attention(self, tree: TokenTree) -> Attention:
        return CpuAttention(tree, self.device)

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        return _OnDisk(tensor).fetch


class _OnDisk:
    """A tensor in a file with no name, which the system frees however the process ends."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype
        with writing(Path(tempfile.gettempdir())):
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def fetch(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype)
        self._file.seek(0)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor


class CpuAttention(BlockedAttention):
    """Blocked tree attention through the CPU's FlashAttention kernel, where that can serve."""

    costs = AttentionCosts(block=3_000, key=32, rows=32)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if not (fits_sdpa(options) and key.dtype != torch.float64 and key.shape == value.shape):
            return super().__call__(query, key, value, options)
        # The kernel is faster in float32 than in bfloat16, even on a processor that has both.
        inputs = (x.float().contiguous() for x in (query, key, value))
        output: Tensor = _CpuFlash.apply(*inputs, self.blocks, options)
        return output.to(query.dtype)


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Masked attention with no repeated keys: the CPU's kernel takes grouped heads as they are."""
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)


class _CpuFlash(torch.autograd.Function):
    """Gathers each block's keys again on the way back, where its log-sums spare a forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        blocks: Sequence[QueryBlock],
        options: Options,
    ) -> Tensor:
        output = query.new_empty(query.shape)
        sums = []
        for block in blocks:
            index, mask = block.view(options.window, 1, query.dtype)
            inputs = query[block.rows], keys.index_select(0, index), values.index_select(0, index)
            part, log_sums = cpu_flash_forward_op()(
                *map(heads_first, inputs), attn_mask=mask, scale=options.scale
            )
            output[block.rows] = part[0].transpose(0, 1)
            sums.append(log_sums)
        ctx.save_for_backward(query, keys, values, output, *sums)
        ctx.blocks, ctx.options = blocks, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, *sums = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_keys, d_values = torch.zeros_like(keys), torch.zeros_like(values)
        # The kernel gives a thread whole key heads. Queries are cut so that every thread has some.
        thread_count = torch.get_num_threads()
        query_splits = thread_count // gcd(thread_count, keys.shape[1])
        for block, log_sums in zip(ctx.blocks, sums, strict=True):
            index, mask = block.view(ctx.options.window, 1, query.dtype)
            parts = gcd(len(mask), query_splits)
            d_rows, rows, outputs, log_sums = (
                x.unflatten(0, (parts, -1)).transpose(1, 2)
                for x in (grad[block.rows], query[block.rows], output[block.rows], log_sums[0].T)
            )
            key, value = (
                heads_first(x.index_select(0, index)).expand(parts, -1, -1, -1)
                for x in (keys, values)
            )
            grads = cpu_flash_backward_op()(
                d_rows,
                rows,
                key,
                value,
                outputs,
                log_sums,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=mask.unflatten(0, (parts, 1, -1)),
                scale=ctx.options.scale,
            )
            d_rows, d_key, d_value = (g.transpose(1, 2) for g in grads)
            d_query[block.rows] = d_rows.flatten(0, 1)
            d_keys.index_add_(0, index, reduce(Tensor.add_, d_key))
            d_values.index_add_(0, index, reduce(Tensor.add_, d_value))
        return d_query, d_keys, d_values, None, None


class SparseAttention:
    """Attention for decoding that reads keys where they lie in the KV cache.

    Once replies have parted, a dense block gathers keys that only one of its queries can see. Here
    scores are a product sampled at the visible pairs, and the output is a weighted sum of stored
    rows. `paths` holds the slots that each query sees, oldest first.
    """

    def __init__(self, paths: Sequence[Ints]) -> None:
        self._paths = paths
        self._patterns: dict[tuple[int | None, ...], Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        shape = (query.shape[1], *keys.shape[:2])
        visible = self._patterns.get((options.window, *shape))
        if visible is None:
            visible = self._patterns[options.window, *shape] = self._pattern(options.window, *shape)
        scores = torch.sparse.sampled_addmm(
            visible, query.flatten(0, 1), keys.flatten(0, 1).T, alpha=options.scale
        )
        output: Tensor = torch.embedding_bag(
            values.flatten(0, 1),
            visible.col_indices(),
            visible.crow_indices(),
            per_sample_weights=scores.values().view(visible.shape[0], -1).softmax(-1).view(-1),
            include_last_offset=True,
        )[0]
        return output.view(*query.shape[:2], -1)

    def _pattern(self, window: int | None, heads: int, slots: int, key_heads: int) -> Tensor:
        """The sparse mask [queries * heads, slots * key heads], with rows of one length.

        The softmax needs that, so a shorter path is padded with its last slot, at minus infinity.
        """
        seen = [path[-window:] if window else path for path in self._paths]
        longest = max(map(len, seen))
        indices = np.empty((len(seen), 1, longest), dtype=np.int32)
        mask = np.zeros((len(seen), heads, longest), dtype=np.float32)
        for row, path in enumerate(seen):
            indices[row, 0, : len(path)] = path
            indices[row, 0, len(path) :] = path[-1]
            mask[row, :, len(path) :] = -np.inf
        key_head = np.arange(heads, dtype=np.int32)[:, None] // (heads // key_heads)
        with warnings.catch_warnings(action="ignore"):  # torch says that sparse tensors are in beta
            return torch.sparse_csr_tensor(
                torch.arange(0, mask.size + 1, longest, dtype=torch.int32),
                torch.from_numpy((indices * key_heads + key_head).ravel()),
                torch.from_numpy(mask.ravel()),
                (len(seen) * heads, slots * key_heads),
                check_invariants=False,
            )
