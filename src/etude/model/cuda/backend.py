"""The CUDA back end of the learner. Each part begins as the plain one, until its check passes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.blocked import BlockedAttention
from etude.model.attention.interface import Attention, AttentionLayer
from etude.model.backend import Backend
from etude.model.cuda import checks, layers
from etude.model.head import Head, HeadKernels
from etude.model.language_model import LanguageModel
from etude.model.mixers import TreeMixer
from etude.model.mlp import fuse_mlps
from etude.model.scan import TreeScan
from etude.model.transformers_private import freeze_rope
from etude.optim import devices
from etude.system.text import progress_log

FUSED_DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16,)
"""In float32, attention would not use the tensor cores."""
CHUNKS_IN_MEMORY = 80
"""A chunk of logits takes this share of the card."""
WORKSPACE_CHUNKS = 8


class CudaBackend(Backend):
    """Uses fused attention, a fused output head and compiled layers, where they pass checks."""

    name = "cuda"
    takes_mixer_kernels = True
    has_mixer_kernels = any(map(find_spec, ("fla", "mamba_ssm")))

    def __init__(self, device: torch.device, compiles: bool = True) -> None:
        super().__init__(device, compiles)
        self._chunk_bytes = devices.total_memory(device) // CHUNKS_IN_MEMORY
        self.workspace_bytes = WORKSPACE_CHUNKS * self._chunk_bytes
        self._fused: Callable[[TokenTree], Attention] | None = None

    def prepare(self, model: LanguageModel, sharded: bool) -> None:
        self.choose_kernels(model, model.head.weight.dtype)

    def choose_kernels(self, model: LanguageModel, dtype: torch.dtype) -> None:
        if model.shares_prefixes and dtype in FUSED_DTYPES:
            kinds = list(dict.fromkeys(model.attention_layers))
            checks.passes("fused attention", partial(self._use_fused_attention, kinds, dtype))
        if model.mixer_states:
            self._choose_scan(model, dtype)
        if model.has_linear_head:
            checks.passes("the fused output head", partial(self._use_fused_head, model.head, dtype))

    def prepare_training(self, model: LanguageModel) -> None:
        if self.compiles and self._fused and layers.compilable(model):
            progress_log.info("Compiling the learner's layers. Later runs find them in the cache.")
            check = partial(layers.check_training, model)
            if layers.compile_layers(model, True, "the learner's compiled layers", check):
                self.kernels["layers"] = "compiled"
                for layer in set(model.layers) - set(layers.compilable(model)):
                    fuse_mlps(layer)
                return
        fuse_mlps(model.net)  # the compiler would have done better

    def prepare_decoding(
        self, model: LanguageModel, packed_layers: dict[Any, Any]
    ) -> Callable[[], None]:
        freeze_rope(model)
        return super().prepare_decoding(model, packed_layers)

    def tree_attention(self, tree: TokenTree) -> Attention:
        return self._fused(tree) if self._fused else super().tree_attention(tree)

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = tensor.detach().to("cpu", non_blocking=True)  # into pinned memory
        return lambda: copy.to(self.device, non_blocking=True)

    def _choose_scan(self, model: LanguageModel, dtype: torch.dtype) -> None:
        """If gradients do not pass through the kernels' states, the learner scans whole paths."""
        hands_on = checks.passes("shared mixers", partial(self._check_scan, model, dtype))
        if not hands_on:
            self.mixer_call_cost = math.inf
        self.kernels["mixers"] = "shared" if hands_on else "per path"

    @torch.enable_grad()
    def _check_scan(self, model: LanguageModel, dtype: torch.dtype) -> None:
        """On a new mixer of each kind, since the model's own weights may be sharded or packed."""
        tree = checks.trial_tree(4, 100)
        mixers = [module for module in model.modules() if isinstance(module, TreeMixer)]
        for kind, index in {type(m.wrapped): m.layer_idx for m in mixers}.items():
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                mixer = TreeMixer(kind(model.config, index).to(self.device, dtype).eval())
            decays = [p for name, p in mixer.named_parameters() if name.endswith("A_log")]
            for decay in decays:  # a new mixer forgets at once, which would hide a lost gradient
                decay.data.fill_(-3)
            inputs = checks.trial_inputs(
                [(1, len(tree), model.config.hidden_size)], dtype, self.device
            )
            scans = (TreeScan(tree.parents, cost, self.device) for cost in (0, math.inf))
            found, expected = (
                checks.with_gradients([mixer(inputs[0], scan)], inputs + decays) for scan in scans
            )
            checks.require_close(found, expected, dtype)

    @torch.enable_grad()
    def _use_fused_attention(self, kinds: Sequence[AttentionLayer], dtype: torch.dtype) -> None:
        from etude.model.cuda.attention import FusedAttention  # Triton may be missing

        fused = partial(FusedAttention, kinds=kinds, dtype=dtype, device=self.device)
        for kind in kinds:
            tree = checks.long_trial_tree(kind)
            inputs, options = checks.attention_inputs(kind, len(tree), dtype, self.device)
            query, key, value, *_ = inputs
            found, expected = (
                checks.with_gradients([attention(query, key, value, options)], inputs)
                for attention in (fused(tree), BlockedAttention(tree, self.device))
            )
            checks.require_close(found, expected, dtype)
        self._fused = fused
        self.kernels["attention"] = "fused"

    @torch.enable_grad()
    def _use_fused_head(self, like: Head, dtype: torch.dtype) -> None:
        from etude.model.cuda.head import FusedHead  # Triton may be missing

        fused = FusedHead(self._chunk_bytes)
        vocabulary = len(like.weight)
        inputs = checks.trial_inputs([(6, 16), (vocabulary, 16)], dtype, self.device)
        rows = np.array([0, 3, 1, 2, 3, 4, 5, 3])
        targets = np.random.default_rng(0).integers(0, vocabulary, len(rows))

        def score(kernels: HeadKernels, hidden: Tensor, weight: Tensor) -> list[Tensor]:
            head = Head(weight, None, like.scale, like.softcap)
            return checks.with_gradients(
                head.score(hidden, rows, targets, 3.0, None, kernels), inputs
            )

        expected = score(HeadKernels(), *(x.float() for x in inputs))
        checks.require_close(score(fused, *inputs), expected, dtype)
        self.head = fused
        self.kernels["head"] = "fused"
