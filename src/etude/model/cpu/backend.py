"""The CPU back end. Each layer that it replaces first gives the same output on trial input."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.interface import Attention
from etude.model.backend import Backend
from etude.model.cpu import matmul, threads
from etude.model.cpu.attention import CpuAttention
from etude.model.cpu.linear import CpuGatedMLP, pack_for_decoding
from etude.model.cpu.norm import fuse_norms
from etude.model.cpu.rotary import fuse_attention
from etude.model.head import HeadKernels
from etude.model.language_model import LanguageModel
from etude.model.mlp import fuse_mlps
from etude.system.files import writing

CACHED_LOGITS = 400_000
TABLE_ROWS = 2048


class CpuHead(HeadKernels):
    chunk_logits = 1 << 23

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul.linear(x, weight, bias)

    def add_weight_gradient(self, total: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
        """oneDNN cannot add to its output, so it makes parts that stay in the processor's cache."""
        if not matmul.gains(d_logits.T, hidden.T):
            return super().add_weight_gradient(total, d_logits, hidden)
        for rows, d in zip(total.split(TABLE_ROWS), d_logits.T.split(TABLE_ROWS), strict=True):
            rows += matmul.linear(d, hidden.T)
        return None

    def normalise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A few rows at a time, within the processor's cache."""
        parts = logits.split(max(CACHED_LOGITS // logits.shape[1], 2))
        totals, entropies = zip(*map(super().normalise, parts), strict=True)
        return torch.cat(totals), torch.cat(entropies)


class CpuBackend(Backend):
    name = "cpu"
    uses_threads = True
    # Attention over a long context costs as much as the rest of a layer, and its output is small.
    recompute_keeps = (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,)

    def __init__(self, device: torch.device, compiles: bool = True) -> None:
        super().__init__(device, compiles)
        self.head = CpuHead()
        matmul.bound_kernel_caches()
        threads.yield_to_neighbours(self)

    def prepare(self, model: LanguageModel, sharded: bool) -> None:
        net = model.net
        fuse_mlps(net, CpuGatedMLP)
        matmul.choose_products(net)
        fuse_norms(net)
        if model.shares:
            fuse_attention(net)
        table = net.get_input_embeddings()
        if model.plain_head and table.weight is model.head.weight and not sharded:
            # Its few rows join the head's gradient, with no second table of zeros.
            table.sparse = True

    def prepare_decoding(self, model: LanguageModel, shared: dict[Any, Any]) -> Callable[[], None]:
        layers = pack_for_decoding(model, shared)

        def forget() -> None:
            for layer in layers:
                layer.forget()

        return forget

    def tree_attention(self, tree: TokenTree) -> Attention:
        return CpuAttention(tree, self.device)

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        return _OnDisk(tensor).fetch


class _OnDisk:
    """In a file with no name, which the system frees however the process ends."""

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
