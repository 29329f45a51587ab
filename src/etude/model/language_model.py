"""The root module: a transformers model that scores sequences, sharing their prefixes if it can."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.core.engines import Branch
from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model.attention.interface import Attention, AttentionLayer
from etude.model.backend import Backend
from etude.model.head import VALUE_PREFIX, Head, ValueHead
from etude.model.vision import Vision
from etude.optim import devices


class BatchScores(NamedTuple):
    """A micro-batch's scores, with one entry for each target, branch after branch."""

    logprobs: Tensor
    entropy: Tensor
    computed: int
    """How many tokens went through the model."""
    values: Tensor | None


def decoder_of(net: Any) -> Any:
    """The stack that turns tokens into hidden states, without any image encoder."""
    return net.base_model if net.config.get_text_config() is net.config else net.get_decoder()


class LanguageModel(nn.Module):
    """Wraps a transformers model, `net`, to score token trees on the device's back end.

    `parity.enable_sharing` finds what is exact for a model, and sets the attributes below.
    """

    shares_prefixes = False
    """Whether tree attention gives this model's own numbers."""
    has_linear_head = False
    """Whether `head` gives this model's own logits."""
    kv_bytes_per_token = 0
    """What the sampler's KV cache holds for one token."""
    attention_layers: Sequence[AttentionLayer] = ()
    """Each call of attention in a forward pass, in order."""
    vision: Vision | None = None
    no_vision_reason = "it is a text model"
    """Why `vision` is None."""
    context_parallel: Callable[..., BatchScores] | None = None
    """Scores a tree together with other ranks."""
    processor_files: Mapping[str, bytes] = {}
    """A multimodal architecture's processor files, without which vLLM does not load it."""

    def __init__(self, net: Any, backend: Backend | None = None) -> None:
        super().__init__()
        self.backend = backend or Backend(net.device)
        self.net: Any = net.eval()  # dropout stays off, or shared tokens' gradients would differ
        self.config = net.config.get_text_config()
        self.value_head: ValueHead | None = None

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def head(self) -> Head:
        layer = self.net.get_output_embeddings()
        scale = getattr(self.config, "logit_scale", None) or 1.0
        scale /= getattr(self.config, "logits_scaling", None) or 1.0
        softcap = getattr(self.config, "final_logit_softcapping", None)
        return Head(layer.weight, getattr(layer, "bias", None), scale, softcap)

    @property
    def layers(self) -> list[nn.Module]:
        """The decoder layers."""
        return [
            m for m in decoder_of(self.net).modules() if isinstance(m, GradientCheckpointingLayer)
        ]

    @property
    def context_limit(self) -> int | None:
        """The longest context that the model can take, if its configuration says."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, a token's encoding depends on how long its sequence later becomes.
            return int(rope["original_max_position_embeddings"])
        limit = getattr(self.config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        stops = getattr(self.net.generation_config, "eos_token_id", None)
        return (stops,) if isinstance(stops, int) else tuple(stops or ())

    def checkpoint_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters, by the names that they have in a checkpoint."""
        named = dict(self.net.named_parameters())
        if self.value_head is not None:
            named |= {VALUE_PREFIX + name: p for name, p in self.value_head.named_parameters()}
        return named

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.checkpoint_parameters().items() if p.requires_grad}

    def hidden_matrices(self) -> list[str]:
        """The names of the trained matrices that Muon may take. A layer's experts are one stack."""
        tables = [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]
        excluded = {id(weight) for weight in (*tables, self.head.weight)}
        return [
            name
            for name, p in self.trainable().items()
            if p.ndim > 1 and min(p.shape[-2:]) > 1 and id(p) not in excluded and "bias" not in name
        ]

    def inference_model(self, copy_weights: bool = False) -> "LanguageModel":
        """A frozen module over the same storage, or with its own copy of the trained weights.

        An adapter that is wider than the model is always copied, in the model's dtype: the numbers
        are those that each pass would cast it to.
        """
        memo: dict[int, Any] = {}
        for name, p in self.named_parameters():
            data = p.detach()
            if name.endswith((".lora_A", ".lora_B")):
                data = data.to(self.head.weight.dtype)
            if copy_weights and p.requires_grad:
                data = data.clone()
            memo[id(p)] = nn.Parameter(data, requires_grad=False)
        return copy.deepcopy(self, memo)

    def reference(self) -> "LanguageModel":
        """The model as it is now, to score with later. Frozen weights are not copied.

        It is like the model in every way, so it takes the same compiled code and rounds alike.
        """
        return copy.deepcopy(self, {id(p): p for p in self.parameters() if not p.requires_grad})

    def tensor(self, values: Ints | Sequence[int]) -> Tensor:
        """Upload integers to the model's device."""
        return devices.upload(np.asarray(values, dtype=np.int64), self.device)

    def hidden_states(
        self, tokens: Ints, positions: Ints, attention: Attention, images: Sequence[Image] = ()
    ) -> Tensor:
        """The final hidden states [N, width] of tokens that `attention` relates to each other."""
        if self.vision and tokens.min() < 0:
            table = self.net.get_input_embeddings()
            inputs = {"inputs_embeds": self.vision.embed(table, tokens, images)[None]}
        else:
            inputs = {"input_ids": self.tensor(tokens)[None]}
        return self.run_layers(inputs, self.tensor(positions), attention)

    def run_layers(
        self, inputs: Mapping[str, Tensor], positions: Tensor, attention: Attention
    ) -> Tensor:
        """The final hidden states, from `input_ids` or `inputs_embeds` already on the device."""
        output = decoder_of(self.net)(
            **inputs, position_ids=positions[None], use_cache=False, tree_attention=attention
        )
        states: Tensor = output.last_hidden_state.squeeze(0)
        return states

    def logits(self, states: Tensor) -> Tensor:
        """The fp32 logits of final hidden states, for where no gradient is recorded."""
        raw = self.backend.head.apply_layer(self.net.get_output_embeddings(), states)
        return self.head.finish(raw, 1.0)

    def forward(self, branches: Sequence[Branch], temperature: float) -> BatchScores:
        """Score the branches' targets, computing each distinct prefix once if the model can."""
        sequences = [np.asarray(b.tokens[: b.targets[-1]], dtype=np.int64) for b in branches]
        before = [np.asarray(b.targets, dtype=np.int64) - 1 for b in branches]
        targets = np.concatenate(
            [b.labels or [b.tokens[i] for i in b.targets] for b in branches], dtype=np.int64
        )
        if not self.shares_prefixes:
            states = torch.cat(
                [self._forward_unshared(s)[i] for s, i in zip(sequences, before, strict=True)]
            )
            computed = sum(map(len, sequences))
            return self.score_targets(
                states, np.arange(len(states)), targets, temperature, computed
            )
        tree = TokenTree.of(sequences)
        nodes = np.concatenate([path[i] for path, i in zip(tree.paths, before, strict=True)])
        images = [image for branch in branches for image in branch.images]
        if self.context_parallel:
            return self.context_parallel(self, tree, nodes, targets, images, temperature)
        attention = self.backend.tree_attention(tree)
        states = self.hidden_states(tree.tokens, tree.positions, attention, images)
        return self.score_targets(states, nodes, targets, temperature, len(tree))

    def score_targets(
        self, states: Tensor, nodes: Ints, targets: Ints, temperature: float, computed: int
    ) -> BatchScores:
        """Score each target after the hidden state of its node."""
        distinct, rows = np.unique(nodes, return_inverse=True)
        states = states.index_select(0, self.tensor(distinct))
        index = self.tensor(rows)
        if self.has_linear_head:
            layer = self.net.get_output_embeddings()
            adapter = layer.factors(states) if hasattr(layer, "factors") else None
            logprobs, entropy = self.head.score(
                states, rows, targets, temperature, adapter, self.backend.head
            )
        else:
            logp = (states.float() / temperature).log_softmax(-1)
            logprobs = logp[index, self.tensor(targets)]
            entropy = -(logp.exp() * logp).sum(-1)
        values = None if self.value_head is None else self.value_head(states).index_select(0, index)
        return BatchScores(logprobs, entropy.index_select(0, index), computed, values)

    @torch.no_grad()
    def top_logprobs(self, tokens: Sequence[int], count: int) -> list[list[tuple[int, float]]]:
        """After each token, the likeliest next ones and their log-probs."""
        tree = TokenTree.of([tokens])
        if self.shares_prefixes:
            states = self.hidden_states(
                tree.tokens, tree.positions, self.backend.tree_attention(tree)
            )
        else:
            states = self._forward_unshared(tree.tokens)
        tops: list[list[tuple[int, float]]] = []
        for rows in states.split(128):
            logits = self.logits(rows) if self.has_linear_head else rows.float()
            top = logits.log_softmax(-1).topk(count)
            tops += map(list, map(zip, top.indices.tolist(), top.values.tolist()))
        return tops

    @contextmanager
    def counting_expert_tokens(self) -> Iterator[list[Tensor]]:
        """Yield a tensor for each layer of experts, which counts the tokens sent to each expert."""
        counts: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.modules():
                if size := expert_count(layer):
                    device = next(layer.parameters()).device
                    counts.append(torch.zeros(size, dtype=torch.int64, device=device))
                    count = partial(_count_expert_tokens, counts[-1])
                    hooks.enter_context(layer.register_forward_pre_hook(count, with_kwargs=True))
            yield counts

    def _forward_unshared(self, sequence: Ints) -> Tensor:
        """One sequence's hidden states, or its logits if only the model can apply its head."""
        module = decoder_of(self.net) if self.has_linear_head else self.net
        output = module(input_ids=self.tensor(sequence)[None], use_cache=False)
        states: Tensor = output.last_hidden_state if self.has_linear_head else output.logits
        return states.squeeze(0)


def expert_count(layer: nn.Module) -> int:
    """How many experts a module holds: 0 unless it is a layer of experts."""
    return getattr(layer, "num_experts", 0) if type(layer).__name__.endswith("Experts") else 0


def _count_expert_tokens(
    counts: Tensor, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    # The chosen experts are the layer's one argument of integers.
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.dtype == torch.int64:
            chosen = value.flatten()  # bincount would wait for the device, to learn the largest
            counts.index_add_(0, chosen, torch.ones_like(chosen))
            return
