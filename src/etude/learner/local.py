"""The learner that runs in this process. It knows no algorithm: losses are handed to it."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core.engines import Datum, ForwardOutput, Loss
from etude.learner import checkpoint, memory
from etude.learner.config import LearnerConfig
from etude.learner.offload import offloading
from etude.learner.packing import MicroBatch, pack
from etude.learner.transfers import PassResults, split_scores, upload_inputs
from etude.model import experts, lora, processor_files, weights
from etude.model.head import VALUE_PREFIX
from etude.model.language_model import LanguageModel, Scored
from etude.model.source import VALUE_FILE, Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer
from etude.optim.shards import Shards

log = logging.getLogger(__name__)

SHRINK = 0.7
"""What is left of a micro-batch's size after it has run out of memory."""


@dataclass(frozen=True)
class LocalShard:
    """What this process has of a model."""

    parts: Mapping[str, nn.Parameter]
    shards: Shards
    reference: LanguageModel | None
    meta_model: Any
    """A network of the whole one's shape, for saving."""
    hidden: Collection[str]
    dtype: torch.dtype
    """What the model computes in."""


class LocalLearner:
    """Over a frozen model it only scores."""

    def __init__(
        self,
        model: LanguageModel,
        source: Source,
        config: LearnerConfig,
        optimizer: OptimizerConfig,
        keep_reference: bool = False,
    ) -> None:
        self.model, self._source, self._config = model, source, config
        self._adapted = bool(lora.layers_of(model.net))
        self._held = held = self._hold(keep_reference)
        trained = {name: part for name, part in held.parts.items() if part.requires_grad}
        self._value_names = [name for name in trained if name.startswith(VALUE_PREFIX)]
        faster = dict.fromkeys(
            self._value_names, optimizer.value_lr / optimizer.peak(self._adapted)
        )
        self._optimizer = Optimizer(trained, optimizer, held.hidden, faster, held.shards)
        self._offloads_from = 0 if config.activation_offload else math.inf
        """The fewest tokens in a micro-batch whose activations are offloaded."""
        self._gradient_bytes = _gradient_bytes(trained.values())
        self._token_bytes = self._find_token_bytes()
        fixed = config.micro_batch_tokens or config.activation_checkpointing is False
        self._recompute_factor = 1.0 if fixed else memory.recompute_factor(model)
        self.budget = config.micro_batch_tokens or memory.tokens_in(
            memory.HOST_ACTIVATION_BYTES, self._token_bytes, memory.MAX_TOKENS
        )
        """The most tokens in a micro-batch whose layers are not recomputed."""
        self.changes = 0
        """How often the weights have changed since they were loaded from `source`."""

    @property
    def is_rank0(self) -> bool:
        return self._held.shards.is_rank0

    @property
    def memory_limits(self) -> tuple[float, float]:
        """The fewest bytes that a pass can work with, and the most that it would take."""
        fixed, asked = self._fixed_bytes, self._config.micro_batch_tokens
        least, most = asked or memory.MIN_TOKENS, asked or memory.MAX_DEVICE_TOKENS
        return fixed + least * self._token_bytes, fixed + most * self._token_bytes

    def fit_memory(self, room: float) -> None:
        """Size the micro-batches so that a pass, with its gradients, takes this many bytes."""
        if not self._config.micro_batch_tokens:
            room -= self._fixed_bytes
            self.budget = memory.tokens_in(room, self._token_bytes, memory.MAX_DEVICE_TOKENS)

    @property
    def _fixed_bytes(self) -> float:
        return self._gradient_bytes + self.model.backend.workspace_bytes

    @torch.no_grad()
    def forward(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardOutput:
        model = self._held.reference if reference else self.model
        if model is None:
            raise ValueError("this learner was built without keep_reference")
        return self._pass(model, data, temperature, None)

    @torch.enable_grad()
    def forward_backward(
        self, data: Sequence[Datum], temperature: float, loss: Loss
    ) -> ForwardOutput:
        return self._pass(self.model, data, temperature, loss)

    def step(self, lr: float) -> float:
        norm = self._optimizer.step(lr)
        self.changes += 1
        return norm

    def sleep(self) -> None:
        """Leave a GPU's memory to a sampler in turn, until the next step."""
        self._optimizer.sleep()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor that a sampler needs of what is trained. With LoRA, the adapter."""
        for name, part in sorted(self._held.parts.items()):
            if part.requires_grad and name not in self._value_names:
                yield name, self._held.shards.whole(name, part.detach().to(self._held.dtype))

    def export(self, folder: Path, untied: bool = False) -> None:
        """Write the model, or its adapter, as a sampler in another process loads it."""
        held = self._held
        parts: dict[str, Tensor] = {
            k: p for k, p in held.parts.items() if k not in self._value_names
        }
        if self._adapted:
            wanted = ((k, p) for k, p in parts.items() if k.endswith((".lora_A", ".lora_B")))
        else:
            wanted = ((k, p.detach().to(held.dtype)) for k, p in parts.items())
        whole = self._write(folder, wanted)
        names = {id(p): name for name, p in held.meta_model.named_parameters()}
        head = held.meta_model.get_output_embeddings()
        own = next(f"{k}.weight" for k, module in held.meta_model.named_modules() if module is head)
        if untied and whole and not self._adapted and names[id(head.weight)] != own:
            checkpoint.untie(folder, own, whole[names[id(head.weight)]])

    def save(self, folder: Path) -> None:
        whole = self._write(folder, self._optimizer.masters.items())
        state = self._optimizer.whole_state()
        if not self._held.shards.is_rank0:
            for _ in state:
                pass
            return
        if self._value_names:
            save_file({name: whole[name] for name in self._value_names}, folder / VALUE_FILE)
        checkpoint.write_state(state, folder)

    def load(self, folder: Path) -> None:
        values = load_file(folder / VALUE_FILE) if self._value_names else {}
        self._optimizer.restore(
            weights.read_trained(folder) | values, checkpoint.read_state(folder)
        )
        self.changes += 1

    def _hold(self, keep_reference: bool) -> LocalShard:
        model = self.model
        if model.trainable():
            model.backend.prepare_training(model)
        reference = model.reference() if keep_reference else None
        hidden, dtype = model.hidden_matrices(), model.head.weight.dtype
        return LocalShard(model.named(), Shards(), reference, model.net, hidden, dtype)

    def _find_token_bytes(self) -> float:
        """What a backward pass takes for each token."""
        if self._gradient_bytes and self.model.backend.free_memory() is not None:
            return memory.measure_token_bytes(self.model)
        return memory.estimate_token_bytes(self.model, self._held.dtype)

    def _write(self, folder: Path, parts: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the whole tensors, on the rank that wrote them."""
        held = self._held
        gathered = ((name, held.shards.whole(name, part.detach())) for name, part in parts)
        whole = {name: tensor.cpu() for name, tensor in gathered if held.shards.is_rank0}
        if held.shards.is_rank0:
            folder.mkdir(parents=True, exist_ok=True)
            own = {name: value for name, value in whole.items() if name not in self._value_names}
            if self._adapted:
                lora.save(held.meta_model, self._source.base, folder, own)
            else:
                weights.save_net(held.meta_model, folder, own)
                processor_files.write(self.model.processor_files, folder)
        return whole

    def _pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> ForwardOutput:
        """Out of memory, the pass begins again in smaller pieces.

        The whole of it does, since a backward pass that broke off has added part of its gradient.
        """
        holders = {*self._optimizer.masters.values(), *model.parameters()} if loss else set()
        earlier = {holder: holder.grad for holder in holders if holder.grad is not None}
        sizes = self.budget, self._offloads_from
        try:
            while True:
                for holder in holders:
                    holder.grad = None
                results = PassResults(data, model.value_head is not None)
                for batch in pack(data, self.budget, model.shares, self._recompute_factor):
                    try:
                        self._micro_batch(model, batch, temperature, loss, results)
                    except torch.OutOfMemoryError:
                        if not self._shrink(batch, learns=loss is not None):
                            self.budget, self._offloads_from = sizes  # they were not the cause
                            raise
                        break
                else:
                    return results.fetch()
        finally:
            for holder, gradient in earlier.items():
                holder.grad = gradient if holder.grad is None else gradient.add_(holder.grad)

    def _shrink(self, failed: MicroBatch, learns: bool) -> bool:
        """Make passes smaller than the one that ran out of memory. False if they cannot be."""
        may_recompute = learns and self._config.activation_checkpointing is not False
        helps = len(failed.members) > 1 or (may_recompute and not self._recomputes(failed.tokens))
        if helps and self.budget > 1:
            self.budget = max(int(SHRINK * min(self.budget, failed.tokens)), 1)
            change = f"micro-batches of {self.budget:,} tokens"
        elif may_recompute and failed.tokens < self._offloads_from:
            self._offloads_from = failed.tokens
            change = f"the activations of {failed.tokens:,} tokens or more offloaded"
        else:
            return False
        log.warning("The learner ran out of memory, and goes on with %s.", change)
        return True

    def _micro_batch(
        self,
        model: LanguageModel,
        batch: MicroBatch,
        temperature: float,
        loss: Loss | None,
        results: PassResults,
    ) -> None:
        members, total = [results.data[i] for i in batch.members], None
        with ExitStack() as stack:
            if loss is not None and self._recomputes(batch.tokens):
                offloads = batch.tokens >= self._offloads_from
                stack.enter_context(memory.checkpointing(model, keep_attention=not offloads))
                if offloads:
                    stack.enter_context(offloading(model.backend))
            counts = stack.enter_context(experts.counting(model))
            scored = model([b for datum in members for b in datum.branches], temperature)
        if loss is not None:
            scores, inputs = split_scores(scored, members), upload_inputs(members, model.device)
            total = torch.stack(list(map(loss, scores, inputs))).sum()
            self._backward(total, scored)
        results.add(batch.members, scored, total, counts)

    def _backward(self, total: Tensor, scored: Scored) -> None:
        total.backward()

    def _recomputes(self, tokens: int) -> bool:
        asked = self._config.activation_checkpointing
        wanted = tokens > self.budget if asked is None else asked
        return wanted or tokens >= self._offloads_from


def _gradient_bytes(trained: Collection[Tensor]) -> int:
    """They are summed in float32. The largest also exists twice more, on its way there."""
    sizes = [parameter.numel() for parameter in trained]
    return 4 * (sum(sizes) + 2 * max(sizes, default=0))
