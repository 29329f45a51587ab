"""The learner that runs in this process. It knows no algorithm: losses are handed to it."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core.engines import Datum, ForwardOutput, Loss
from etude.learner import checkpoint, memory
from etude.learner.config import LearnerConfig
from etude.learner.packing import MicroBatch, PassResults, pack, summed_loss
from etude.model import lora, saving, serving, weights
from etude.model.head import VALUE_PREFIX, ValueHead
from etude.model.language_model import BatchScores, LanguageModel, name_in
from etude.model.source import VALUE_FILE, Source
from etude.model.stored import Box, StoredWeights
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer, Shards

log = logging.getLogger(__name__)

OOM_SHRINK = 0.7
"""What is left of a micro-batch's size after it has run out of memory."""


@dataclass(frozen=True)
class LocalShard:
    """The part of a model that this process holds, which is all of it unless it is sharded."""

    parameters: Mapping[str, nn.Parameter]
    shards: Shards
    reference: LanguageModel | None
    full_net: Any
    """A network of the unsharded shape, for saving. It need not have weights."""
    full_parameters: Mapping[str, nn.Parameter]
    """Its parameters, and any value head's."""
    hidden_matrices: Collection[str]
    dtype: torch.dtype
    """What the model computes in."""


class LocalLearner:
    """Runs forward and backward passes in micro-batches, steps the optimiser, and saves.

    Over a frozen model it only scores.
    """

    def __init__(
        self,
        model: LanguageModel,
        source: Source,
        config: LearnerConfig,
        optimizer: OptimizerConfig,
        keep_reference: bool = False,
    ) -> None:
        self.model = model
        self.changes = 0
        """How often the weights have changed since they were loaded from `source`."""
        self._source = source
        self._config = config
        self._uses_lora = bool(lora.layers_of(model.net))
        self._local = local = self._prepare_model(keep_reference)

        trained = {name: p for name, p in local.parameters.items() if p.requires_grad}
        self._value_names = [k for k in local.full_parameters if k.startswith(VALUE_PREFIX)]
        value_lr_scale = optimizer.value_lr / optimizer.peak(self._uses_lora)
        is_critic = isinstance(model.value_head, ValueHead)  # a score head keeps the model's rate
        lr_scales = dict.fromkeys(self._value_names if is_critic else (), value_lr_scale)
        self._optimizer = Optimizer(
            trained, optimizer, local.hidden_matrices, lr_scales, local.shards
        )

        self._offloads_from = 0 if config.activation_offload else math.inf
        """The fewest tokens in a micro-batch whose activations are offloaded."""
        self._gradient_bytes = _gradient_bytes(trained.values())
        self._token_bytes = self._activation_bytes()
        self._branch_tokens = memory.branch_tokens(model)
        fixed_size = config.micro_batch_tokens or config.activation_checkpointing is False
        self._recompute_factor = 1.0 if fixed_size else memory.recompute_factor(model)
        self.token_budget = config.micro_batch_tokens or memory.tokens_in(
            memory.HOST_ACTIVATION_BYTES, self._token_bytes, memory.MAX_TOKENS
        )
        """The most tokens in a micro-batch whose layers are not recomputed."""

    @property
    def is_rank0(self) -> bool:
        """Whether this is the process that writes what no other does."""
        return True

    @property
    def memory_limits(self) -> tuple[float, float]:
        """The fewest bytes that a pass can work with, and the most that it would take."""
        min_tokens = self._config.micro_batch_tokens or memory.MIN_TOKENS
        max_tokens = self._config.micro_batch_tokens or memory.MAX_DEVICE_TOKENS
        fixed = self._fixed_bytes
        return fixed + min_tokens * self._token_bytes, fixed + max_tokens * self._token_bytes

    @property
    def moment_bytes(self) -> int:
        """What `sleep` frees."""
        return sum(value.nbytes for value in self._optimizer.state().values())

    def fit_memory(self, max_bytes: float) -> None:
        """Size the micro-batches so that a pass, with its gradients, takes this many bytes."""
        if not self._config.micro_batch_tokens:
            self.token_budget = memory.tokens_in(
                max_bytes - self._fixed_bytes, self._token_bytes, memory.MAX_DEVICE_TOKENS
            )

    @torch.no_grad()
    def forward(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardOutput:
        model = self._local.reference if reference else self.model
        if model is None:
            raise ValueError("this learner was built without keep_reference")
        return self._run_pass(model, data, temperature, None)

    @torch.enable_grad()
    def forward_backward(
        self, data: Sequence[Datum], temperature: float, loss: Loss
    ) -> ForwardOutput:
        return self._run_pass(self.model, data, temperature, loss)

    def micro_batches(self, data: Sequence[Datum]) -> list[MicroBatch]:
        """How a pass would now cut these data."""
        return self._pack(data, self.token_budget, self._recompute_factor)

    def step(self, lr: float) -> float:
        norm = self._optimizer.step(lr)
        self.changes += 1
        return norm

    def sleep(self) -> None:
        """Offload the optimiser's state until the next step, to leave the GPU to a sampler."""
        self._optimizer.sleep()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights that a sampler needs, unsharded. With LoRA, that is the adapter."""
        for name, parameter in sorted(self._local.full_parameters.items()):
            if parameter.requires_grad and name not in self._value_names:
                yield name, self._whole(name)

    def exported_weights(self, untied: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The tensors that `export` writes, layer after layer. Every rank gets each of them.

        A model's have the names of its original checkpoint. An adapter's are named as in `weights`.
        """
        net = self._local.full_net
        if self._uses_lora:
            yield from ((name, self._whole(name)) for name in self._adapter_names)
            return
        for group in saving.groups(net, untied):
            yield from saving.as_published(net, group, self._whole)

    def export(self, folder: Path, untied: bool = False) -> None:
        """Write the model, or its adapter, as a sampler in another process loads it.

        With `untied`, a tied output head is also written as a weight of its own.
        """
        self._write(folder, untied, masters=False)

    def save(self, folder: Path) -> None:
        self._write(folder, untied=False, masters=True)
        values = {name: self._whole(name, master=True).cpu() for name in self._value_names}
        if values and self.is_rank0:
            save_file(values, folder / VALUE_FILE)
        self._write_state(folder)

    def load(self, folder: Path) -> None:
        stored = weights.read_trained(folder)
        values = load_file(folder / VALUE_FILE) if self._value_names else {}

        # A run may have saved a multimodal model's language part alone, under that part's names.
        stored_as = {name_in(self._local.full_net, name): name for name in stored}

        def read(name: str) -> Tensor:
            box = self._box(name)
            if name in values:
                return values[name][box]
            if isinstance(stored, StoredWeights):
                return stored.read(stored_as[name], box)
            return stored[stored_as[name]][box]

        self._optimizer.load_weights(read)
        self._optimizer.wake()
        state = {}
        for key, value in self._state().items():
            name, _, field = key.rpartition("/")
            state[f"{stored_as.get(name, name)}/{field}"] = value
        checkpoint.load_state(state, folder)
        self.changes += 1

    @property
    def _adapter_names(self) -> list[str]:
        return [name for name in self._local.full_parameters if name.endswith(lora.FACTORS)]

    @property
    def _fixed_bytes(self) -> float:
        return self._gradient_bytes + self.model.backend.workspace_bytes

    def _prepare_model(self, keep_reference: bool) -> LocalShard:
        model = self.model
        if model.trainable():
            model.backend.prepare_training(model)
        return LocalShard(
            parameters=model.checkpoint_parameters(),
            shards=Shards(),
            reference=model.reference() if keep_reference else None,
            full_net=model.net,
            full_parameters=model.checkpoint_parameters(),
            hidden_matrices=model.hidden_matrices(),
            dtype=model.head.weight.dtype,
        )

    def _activation_bytes(self) -> float:
        """What a backward pass takes for each token."""
        if self._gradient_bytes and self.model.backend.free_memory() is not None:
            return memory.measure_activation_bytes(self.model)
        return memory.activation_bytes(self.model, self._local.dtype.itemsize)

    def _whole(self, name: str, master: bool = False) -> Tensor:
        """A whole parameter or buffer, as a sampler holds it, or else its fp32 master."""
        if master and name in self._optimizer.masters:
            return self._optimizer.masters[name].detach()
        tensor: Tensor = self._local.full_net.get_parameter_or_buffer(name).detach()
        return tensor.to(self._local.dtype) if name.endswith(lora.FACTORS) else tensor

    def _box(self, name: str) -> Box:
        """The part of a parameter that this process holds."""
        return ()

    def _state(self) -> dict[str, Tensor]:
        """The optimiser's state, as a checkpoint sees it."""
        return self._optimizer.state()

    def _write(self, folder: Path, untied: bool, masters: bool) -> None:
        """Save the weights as a model or an adapter."""
        if self._uses_lora:
            factors = {name: self._whole(name, master=True).cpu() for name in self._adapter_names}
            if self.is_rank0:
                folder.mkdir(parents=True, exist_ok=True)
                lora.save(self._local.full_net, self._source.base, folder, factors)
            return
        self._write_model(folder, untied, masters)
        if self.is_rank0:
            serving.write_files(self.model.processor_files, folder)

    def _write_model(self, folder: Path, untied: bool, masters: bool) -> None:
        saving.write_model(self.model.net, folder, partial(self._whole, master=masters), untied)

    def _write_state(self, folder: Path) -> None:
        checkpoint.write_state(self._state().items(), folder)

    def _run_pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> ForwardOutput:
        """Run a batch as micro-batches. Out of memory, begin again with smaller ones.

        The whole pass begins again, since a backward pass that broke off has added part of its
        gradient. So the gradient of earlier passes is set aside meanwhile.
        """
        parameters = self._differentiated(model) if loss else ()
        earlier_gradients = {p: p.grad for p in parameters if p.grad is not None}
        sizes = self.token_budget, self._offloads_from
        try:
            while True:
                for parameter in parameters:
                    parameter.grad = None
                results = PassResults(data, model.value_head is not None)
                for batch in self.micro_batches(data):
                    try:
                        self._run_micro_batch(model, batch, temperature, loss, results)
                    except torch.OutOfMemoryError:
                        if not self._shrink(batch, has_backward=loss is not None):
                            self.token_budget, self._offloads_from = sizes  # not the cause
                            raise
                        break
                else:
                    return results.fetch()
        finally:
            for parameter, gradient in earlier_gradients.items():
                if parameter.grad is not None:
                    gradient.add_(parameter.grad)
                parameter.grad = gradient

    def _differentiated(self, model: LanguageModel) -> Collection[Tensor]:
        """The tensors whose gradients the pass that now begins may add to."""
        return {*self._optimizer.masters.values(), *model.parameters()}

    def _pack(
        self, data: Sequence[Datum], budget: int, recompute_factor: float
    ) -> list[MicroBatch]:
        return pack(data, budget, self.model.shares_prefixes, recompute_factor, self._branch_tokens)

    def _shrink(self, failed: MicroBatch, has_backward: bool) -> bool:
        """Make micro-batches take less memory than one that failed. False if they cannot."""
        may_recompute = has_backward and self._config.activation_checkpointing is not False
        helps = len(failed.members) > 1 or (may_recompute and not self._recomputes(failed.tokens))
        if helps and self.token_budget > 1:
            self.token_budget = max(int(OOM_SHRINK * min(self.token_budget, failed.tokens)), 1)
            change = f"micro-batches of {self.token_budget:,} tokens"
        elif may_recompute and failed.tokens < self._offloads_from:
            self._offloads_from = failed.tokens
            change = f"the activations of {failed.tokens:,} tokens or more offloaded"
        else:
            return False
        log.warning("The learner ran out of memory, and goes on with %s.", change)
        return True

    def _run_micro_batch(
        self,
        model: LanguageModel,
        batch: MicroBatch,
        temperature: float,
        loss: Loss | None,
        results: PassResults,
    ) -> None:
        total = self._forward_micro_batch(model, batch, temperature, loss, results)
        if total is not None:
            total.backward()

    def _forward_micro_batch(
        self,
        model: LanguageModel,
        batch: MicroBatch,
        temperature: float,
        loss: Loss | None,
        results: PassResults,
    ) -> Tensor | None:
        """Add a micro-batch's scores to `results`. Returns what to differentiate, given a loss."""
        episodes = [results.data[i] for i in batch.members]
        with ExitStack() as stack:
            if loss is not None and self._recomputes(batch.tokens):
                offloads = batch.tokens >= self._offloads_from
                stack.enter_context(memory.checkpointing(model, keep_attention=not offloads))
                if offloads:
                    stack.enter_context(memory.offloading(model.backend))
            expert_tokens = stack.enter_context(model.counting_expert_tokens())
            scored = model([b for episode in episodes for b in episode.branches], temperature)
        total = None if loss is None else summed_loss(loss, scored, episodes)
        results.add(batch.members, scored, total, expert_tokens)
        return None if total is None else self._objective(total, scored)

    def _objective(self, total: Tensor, scored: BatchScores) -> Tensor:
        return total

    def _recomputes(self, tokens: int) -> bool:
        """Whether a micro-batch of this size uses activation checkpointing."""
        if tokens >= self._offloads_from:
            return True
        if self._config.activation_checkpointing is None:
            return tokens > self.token_budget
        return self._config.activation_checkpointing


def _gradient_bytes(trained: Collection[Tensor]) -> int:
    """Gradients are summed in float32. The largest also exists twice more, on its way there."""
    sizes = [parameter.numel() for parameter in trained]
    return 4 * (sum(sizes) + 2 * max(sizes, default=0))
