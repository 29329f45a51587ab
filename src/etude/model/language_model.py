"""The root module: a transformers model that scores sequences, sharing their prefixes if it can."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.core.engines import Branch, TopK
from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model import routing
from etude.model.attention.interface import Attention, AttentionLayer
from etude.model.backend import Backend
from etude.model.head import VALUE_PREFIX, Head
from etude.model.masks import RowMasks, distinct_rows
from etude.model.scan import Scan, States, TreeScan
from etude.model.tree_batch import TreeBatch
from etude.model.vision import Vision
from etude.optim import devices


class BatchScores(NamedTuple):
    """A micro-batch's scores, with one entry for each target, branch after branch."""

    logprobs: Tensor
    entropy: Tensor
    computed: int
    """How many tokens went through the model."""
    values: Tensor | None
    top_logprobs: Tensor | None = None
    """Flat: for each target in turn, those of its branch's `top_ids`, or of its `top_k`."""
    top_ids: Tensor | None = None


def decoder_of(net: Any) -> Any:
    """The stack that turns tokens into hidden states, without any image encoder."""
    return net.base_model if net.config.get_text_config() is net.config else net.get_decoder()


def name_in(net: Any, name: str) -> str:
    """A weight's name in `net`, where it may be the name that the text-only class gives it.

    transformers loads a Qwen3.5 checkpoint as either class, and adapters exist for both.
    """
    decoder, prefix = decoder_of(net), f"{net.base_model_prefix}."
    inner = name.removeprefix(prefix)
    if inner == name or inner.partition(".")[0] not in dict(decoder.named_children()):
        return name
    path = next(path for path, module in net.named_modules() if module is decoder)
    return f"{path}.{inner}"


class LanguageModel(nn.Module):
    """Wraps a transformers model, `net`, to score token trees on the device's back end.

    `parity.enable_sharing` finds what is exact for a model, and sets the attributes below.
    """

    shares_prefixes = False
    """Whether tree attention gives this model's own numbers."""
    has_linear_head = False
    """Whether `head` gives this model's own logits."""
    classifies = False
    """Whether it is a reward model, which gives `values` and spares the output head."""
    kv_bytes_per_token = 0
    """What the sampler's KV cache holds for one token."""
    attention_layers: Sequence[AttentionLayer] = ()
    """Each call of attention in a forward pass, in order."""
    mixer_states: Mapping[int, States] = {}
    """For a hybrid: by layer, meta tensors like one sequence's states."""
    route_shape: tuple[int, int] | None = None
    """If its routes can be replayed: its layers of experts, and how many of them a token takes."""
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
        self.value_head: nn.Module | None = None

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

    def sizes(self, key: str) -> list[int]:
        """A size in the configuration, for each layer. Where it has none, that is 0."""
        config = self.config
        if key in (getattr(config, "per_layer_attributes", None) or ()):
            return [getattr(layer, key, None) or 0 for layer in config.per_layer_config]
        found = getattr(config, key, None) or 0
        if isinstance(found, list | tuple):
            return list(found)
        return [found] * getattr(config, "num_hidden_layers", 1)

    def size(self, key: str) -> int:
        """The largest of `sizes`."""
        return max(self.sizes(key), default=0)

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
    def state_bytes(self) -> int:
        """What a hybrid's states take for one sequence, however long it is."""
        return sum(x.nbytes for states in self.mixer_states.values() for x in states.values())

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

    def tree_scan(self, tree: TokenTree) -> Scan | None:
        """How a hybrid's mixers go through the tree."""
        if not self.mixer_states:
            return None
        return TreeScan(tree.parents, self.backend.mixer_call_cost, self.backend.device)

    def rope_positions(self, tree: TokenTree, images: Sequence[Image]) -> Ints:
        """Each node's position [N], or with images in M-RoPE, its three coordinates [3, N]."""
        return self.vision.positions(tree, images) if self.vision else tree.positions

    def tree_states(
        self, tree: TokenTree, images: Sequence[Image] = (), attention: Attention | None = None
    ) -> Tensor:
        """The final hidden states of a whole tree, by default through the back end's attention."""
        attention = attention or self.backend.tree_attention(tree)
        positions = self.rope_positions(tree, images)
        return self.hidden_states(tree.tokens, positions, attention, images, self.tree_scan(tree))

    def hidden_states(
        self,
        tokens: Ints,
        positions: Ints,
        attention: Attention,
        images: Sequence[Image] = (),
        scan: Scan | None = None,
    ) -> Tensor:
        """The final hidden states [N, width] of tokens that `attention` and `scan` relate."""
        if self.vision and tokens.min() < 0:
            table = self.net.get_input_embeddings()
            inputs = {"inputs_embeds": self.vision.embed(table, tokens, images)[None]}
        else:
            inputs = {"input_ids": self.tensor(tokens)[None]}
        return self.run_layers(inputs, self.tensor(positions), attention, scan)

    def run_layers(
        self,
        inputs: Mapping[str, Tensor],
        positions: Tensor,
        attention: Attention,
        scan: Scan | None = None,
    ) -> Tensor:
        """The final hidden states, from `input_ids` or `inputs_embeds` already on the device."""
        tree: dict[str, Any] = {"tree_attention": attention}
        if scan is not None:
            tree["tree_scan"] = scan
        output = decoder_of(self.net)(
            **inputs, position_ids=positions.unsqueeze(-2), use_cache=False, **tree
        )
        states: Tensor = output.last_hidden_state.squeeze(0)
        return states

    def replaying(self, routes: NDArray[np.int16] | None) -> AbstractContextManager[None]:
        """Send a pass's tokens to these experts."""
        if routes is None:
            return routing.replaying(None)
        if routes.shape[1:] != self.route_shape:
            raise ValueError(f"routes of {routes.shape[1:]} do not fit {self.route_shape}")
        return routing.replaying(devices.upload(routes, self.backend.device))

    def logits(self, states: Tensor) -> Tensor:
        """The fp32 logits of final hidden states, for where no gradient is recorded."""
        raw = self.backend.head.apply_layer(self.net.get_output_embeddings(), states)
        return self.head.finish(raw, 1.0)

    def forward(self, branches: Sequence[Branch], temperature: float) -> BatchScores:
        """Score the branches' targets, computing each distinct prefix once if the model can."""
        batch = TreeBatch.of(branches, self.shares_prefixes)
        if self.context_parallel:
            scored = self.context_parallel(self, batch, temperature)
        else:
            with self.replaying(batch.routes):
                states = self._states(batch.tree, batch.images)
            scored = self.score_targets(
                states,
                batch.nodes,
                batch.targets,
                temperature,
                len(batch.tree),
                batch.masks,
                batch.top_k,
            )
        if batch.size == len(batch.targets):
            return scored
        # Copies, since FSDP warns of an output that is a view.
        entropy = scored.entropy[: batch.size].clone()
        values = None if scored.values is None else scored.values[: batch.size].clone()
        end = batch.size + len(batch.owners)
        logprobs = batch.among_candidates(scored.logprobs[:end].clone())
        top_logprobs = scored.logprobs[end:].clone() if end < len(batch.targets) else None
        top_ids = None
        if scored.top_ids is not None and scored.top_logprobs is not None:
            count = len(scored.top_ids) // len(batch.targets) * batch.size
            top_logprobs, top_ids = scored.top_logprobs[:count], scored.top_ids[:count]
        return BatchScores(logprobs, entropy, scored.computed, values, top_logprobs, top_ids)

    def score_targets(
        self,
        states: Tensor,
        nodes: Ints,
        targets: Ints,
        temperature: float,
        computed: int,
        masks: RowMasks | None = None,
        top_k: TopK | None = None,
    ) -> BatchScores:
        """Score each target after the hidden state of its node, among what its mask allows."""
        distinct, rows, masks = distinct_rows(nodes, masks)
        states = states.index_select(0, self.tensor(distinct))
        index = self.tensor(rows)
        if self.classifies:
            logprobs = entropy = states.new_zeros(len(nodes), dtype=torch.float32)
        elif self.has_linear_head:
            layer = self.net.get_output_embeddings()
            adapter = layer.factors(states) if hasattr(layer, "factors") else None
            logprobs, entropy = self.head.score(
                states, rows, targets, temperature, adapter, self.backend.head, masks
            )
        else:
            logits = states.float() / temperature
            logp = (logits if masks is None else masks.apply(logits)).log_softmax(-1)
            logprobs = logp[index, self.tensor(targets)]
            entropy = -(logp.exp() * logp).sum(-1)
        values = None if self.value_head is None else self.value_head(states).index_select(0, index)
        scored = BatchScores(logprobs, entropy.index_select(0, index), computed, values)
        if top_k is None:
            return scored
        top_logprobs, top_ids = self._likeliest(states, top_k, temperature, masks)
        return scored._replace(
            top_logprobs=top_logprobs[index].flatten(), top_ids=top_ids[index].flatten()
        )

    @torch.no_grad()
    def _likeliest(
        self, states: Tensor, top_k: TopK, temperature: float, masks: RowMasks | None
    ) -> tuple[Tensor, Tensor]:
        """After each state, the likeliest tokens' log-probs and ids, a chunk at a time."""
        size = max(self.backend.head.chunk_logits // len(self.head.weight), 1)
        logprobs, ids = [], []
        for start in range(0, len(states), size):
            rows = states[start : start + size]
            logits = (self.logits(rows) if self.has_linear_head else rows.float()) / temperature
            if masks is not None:
                masks[start : start + size].apply(logits)
            top = logits[:, : top_k.vocabulary].topk(top_k.tokens)
            logprobs.append(top.values - logits.logsumexp(-1, keepdim=True))
            ids.append(top.indices)
        return torch.cat(logprobs), torch.cat(ids)

    @torch.no_grad()
    def top_logprobs(self, tokens: Sequence[int], count: int) -> list[list[tuple[int, float]]]:
        """After each token, the likeliest next ones and their log-probs."""
        states = self._states(TokenTree.of([tokens]), ())
        logprobs, ids = self._likeliest(states, TopK(count, len(self.head.weight)), 1.0, None)
        return list(map(list, map(zip, ids.tolist(), logprobs.tolist())))

    def counting_expert_tokens(self) -> AbstractContextManager[list[Tensor]]:
        return routing.counting_expert_tokens(self)

    def _states(self, tree: TokenTree, images: Sequence[Image]) -> Tensor:
        """Each node's hidden state, or its logits if only the model can apply its head."""
        if self.shares_prefixes:
            return self.tree_states(tree, images)
        module = decoder_of(self.net) if self.has_linear_head else self.net
        states = []
        for sequence in np.split(tree.tokens, np.flatnonzero(tree.positions == 0)[1:]):
            output = module(input_ids=self.tensor(sequence)[None], use_cache=False)
            states.append(output.last_hidden_state[0] if self.has_linear_head else output.logits[0])
        return torch.cat(states)
