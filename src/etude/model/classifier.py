"""A stock sequence classifier, loaded to score batches of token ids. Nothing here is trained.

A decoder's sequences go through the token tree, so what they share is computed once. Any other
model's are padded. Either way a sequence gets the logits that transformers gives it alone.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from etude.core.errors import describe
from etude.core.tree import Ints, TokenTree, common_prefix, prefix_order, without_padding
from etude.model import lora, parity, weights
from etude.model.backends import backend_for
from etude.model.classifier_weights import downloaded, load_classifier
from etude.model.language_model import LanguageModel
from etude.model.source import Source
from etude.optim import devices

log = logging.getLogger(__name__)

PASS_TOKENS = 8192
"""What one pass computes, unless a single sequence is longer."""
FEWEST_PASS_TOKENS = 256
PADDING = 1.25
"""The most that padding may multiply a pass's tokens by, on a CPU. A GPU prefers fewer passes."""


class Encoding(NamedTuple):
    """One sequence. `types` tells a pair's two texts apart, for the models that take that."""

    tokens: tuple[int, ...]
    types: tuple[int, ...] | None = None


class Classifier:
    """A model that `AutoModelForSequenceClassification` loads, or a LoRA adapter for one."""

    @torch.no_grad()
    def __init__(self, source: Source, device: str = "auto", dtype: str = "auto") -> None:
        source = downloaded(source)
        self.device, self._dtype = devices.choose(device, dtype)
        self._net = load_classifier(source, self.device, self._dtype)
        self.tokenizer = weights.load_tokenizer(source)
        self.config = self._net.config
        self.pad_id: int | None = getattr(self.config.get_text_config(), "pad_token_id", None)
        self.vocabulary: int = len(self._net.get_input_embeddings().weight)
        self.is_decoder = isinstance(getattr(self._net, "score", None), nn.Linear | lora.LoRA)
        """Whether it reads its head at the last token that is not padding."""
        self.computed = 0
        """How many tokens have gone through the model, padding included."""
        self._pass_tokens = PASS_TOKENS
        self._uses_threads = backend_for(self.device, compiles=False).uses_threads
        self._tree: LanguageModel | None = None
        if self.is_decoder:
            try:
                with devices.made_current(self.device):
                    self._tree = self._on_the_tree()
            except Exception as error:  # a model that was not written for this can fail in any way
                log.info("%s is scored without the tree: %s.", source.name, describe(error))
                self._net = None  # which frees its memory first
                self._net = load_classifier(source, self.device, self._dtype)

    @property
    def limit(self) -> int | None:
        """The longest sequence that it can read, if it has a limit."""
        if self._tree:
            return self._tree.context_limit
        limits = [getattr(self.config.get_text_config(), "max_position_embeddings", None)]
        if not self.is_decoder:  # RoBERTa has two positions that no token takes
            limits.append(self.tokenizer.model_max_length)
        return min((n for n in limits if n and 0 < n < 10**9), default=None)

    @torch.no_grad()
    def logits(self, encodings: Sequence[Encoding]) -> Any:
        """A numpy array [sequences, labels]. Equal sequences get exactly equal logits."""
        distinct = list(dict.fromkeys(encodings))
        passes = self._passes(distinct)
        # The device is waited for once, after every pass has been sent to it.
        found = torch.cat([logits for _, logits in passes]).float().cpu().numpy()
        rows = {distinct[i]: row for row, i in enumerate(i for held, _ in passes for i in held)}
        return found[[rows[encoding] for encoding in encodings]]

    def _passes(self, encodings: Sequence[Encoding]) -> list[tuple[list[int], Tensor]]:
        """Each pass's sequences and logits. The policy may have left little of a shared card."""
        while True:
            try:
                with devices.made_current(self.device):
                    return [*(self._tree_passes if self._tree else self._padded_passes)(encodings)]
            except torch.OutOfMemoryError:
                if self._pass_tokens <= FEWEST_PASS_TOKENS:
                    raise
                self._pass_tokens //= 2

    def _tree_passes(self, encodings: Sequence[Encoding]) -> Iterator[tuple[list[int], Tensor]]:
        assert self._tree
        sequences = [self._scored_part(encoding.tokens) for encoding in encodings]
        for held in _tree_batches(sequences, self._pass_tokens):
            yield held, self._tree_logits(self._tree, [sequences[i] for i in held])

    def _tree_logits(self, model: LanguageModel, sequences: Sequence[Ints]) -> Tensor:
        tree = TokenTree.of(sequences)
        self.computed += len(tree)
        last = model.tensor([path[-1] for path in tree.paths])
        logits: Tensor = self._net.score(model.tree_states(tree)[last])
        return logits

    def _scored_part(self, tokens: Sequence[int]) -> Ints:
        return np.asarray(without_padding(tokens, self.pad_id), dtype=np.int64)

    def _padded_passes(self, encodings: Sequence[Encoding]) -> Iterator[tuple[list[int], Tensor]]:
        lengths = [len(encoding.tokens) for encoding in encodings]
        # With no padding token a decoder takes one sequence, and some models read the last place.
        pads = self.pad_id is not None and self.config.model_type not in ("xlnet", "fnet")
        padding = PADDING if self._uses_threads else math.inf
        for held in _padded_batches(lengths, self._pass_tokens if pads else 0, padding):
            ids = np.full((len(held), lengths[held[0]]), self.pad_id or 0)
            mask, types = np.zeros_like(ids), np.zeros_like(ids)
            for row, i in enumerate(held):
                ids[row, : lengths[i]] = encodings[i].tokens
                mask[row, : lengths[i]] = 1
                types[row, : lengths[i]] = encodings[i].types or 0
            arrays = {"input_ids": ids, "attention_mask": mask}
            if any(encodings[i].types for i in held):
                arrays["token_type_ids"] = types
            self.computed += ids.size
            inputs = {name: devices.upload(array, self.device) for name, array in arrays.items()}
            yield held, self._net(**inputs).logits

    def _on_the_tree(self) -> LanguageModel:
        """The same layers as a language model, which the start-up check knows how to try."""
        net = self._net
        trial = np.random.default_rng(0).integers(0, self.vocabulary, (8, 12))
        trial[1:, :5] = trial[0, :5]
        inputs = devices.upload(trial, self.device)
        expected = torch.cat([net(input_ids=row[None]).logits for row in inputs]).float()
        with torch.device("meta"):
            language = AutoModelForCausalLM.from_config(net.config, trust_remote_code=False)
        language.config = net.config
        setattr(language, language.base_model_prefix, net.base_model)
        head = language.get_output_embeddings()
        head.weight, head.bias = net.get_input_embeddings().weight, None
        model = LanguageModel(language, backend_for(self.device, compiles=False))
        parity.enable_sharing(model)
        if not model.shares_prefixes:
            raise ValueError("it cannot share prefixes")
        model.has_linear_head = False  # the stand-in head needs no kernels
        model.backend.prepare(model, False)
        found = self._tree_logits(model, [self._scored_part(row.tolist()) for row in trial]).float()
        self.computed = 0
        tolerance = 1e-3 if self._dtype == torch.float32 else 0.2
        if not (found - expected).norm() <= tolerance * expected.norm():
            raise ValueError("its scores on a tree differ from its own")
        return model


def _tree_batches(sequences: Sequence[Ints], budget: int) -> Iterator[list[int]]:
    """Neighbours in the tree, as many as fit a pass. A long prompt is not computed for each."""
    held: list[int] = []
    size = first = 0
    for i in prefix_order(sequences):
        shared = common_prefix(sequences[held[-1]], sequences[i]) if held else 0
        new = len(sequences[i]) - shared
        if held and size + new > budget + min(shared, first):
            yield held
            held, size, new = [], 0, len(sequences[i])
        if not held:
            first = new
        held.append(i)
        size += new
    yield held


def _padded_batches(lengths: Sequence[int], budget: int, padding: float) -> Iterator[list[int]]:
    """Sequences of like length, the longest of each batch first."""
    held: list[int] = []
    total = 0
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        padded = (len(held) + 1) * lengths[held[0]] if held else 0
        if held and padded > min(budget, padding * (total + lengths[i])):
            yield held
            held, total = [], 0
        held.append(i)
        total += lengths[i]
    yield held
