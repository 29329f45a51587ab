"""Trains many users' adapters on one base model. Idle or surplus adapters are offloaded to disk.

Only the model's main thread calls this.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from etude.core.engines import Datum, ForwardOutput
from etude.core.errors import InputError, RunError
from etude.learner import checkpoint
from etude.learner.packing import pack
from etude.model.lora import Adapter
from etude.model.lora_batch import AdapterFactors
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer
from etude.service.models.adapters import AdapterLoader
from etude.service.models.batches import TinkerBatch
from etude.service.models.requests import AdapterRef, RequestLimits
from etude.service.models.shared_learner import AdapterPass, Passes, SharedLearner
from etude.service.tinker import messages_pb2 as proto
from etude.system import files

GRADIENTS_FILE = "gradients.safetensors"
STATE_FILE = "state.json"
PACKED_TOKENS, PACKED_DATA = 1 << 17, 1024
"""Packing cannot give way to other users, so it takes about this much at a time."""
CPU_PASS_TOKENS = 2048
"""Others wait for a layer or the output head, which take a CPU long in a larger pass."""
MOST_REPEATED = 1.1
STATE_LOST = (
    "The adapter's newest state was lost, when a process was killed or failed. Carry on from a "
    "checkpoint, with create_training_client_from_state_with_optimizer."
)


@dataclass
class Tenant:
    """One adapter in training, with its optimiser and its accumulated gradient."""

    adapter: Adapter
    changes: int = 0
    batch_failed: bool = False
    """Whether a backward pass, perhaps one chunk of a batch, has failed since the last step."""
    last_used: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.optimizer = Optimizer(self.adapter.weights, OptimizerConfig())  # type: ignore[arg-type]


@dataclass
class TenantTrainer:
    learner: SharedLearner
    loader: AdapterLoader
    base: Source
    max_in_memory: int
    limits: RequestLimits
    give_way: Callable[[], None]
    """Lets other users' short work run for a moment."""
    _in_memory: dict[Path, Tenant] = field(default_factory=dict)

    def create(
        self, ref: AdapterRef, settings: Mapping[str, Any], origin: Path | None, optimizer: bool
    ) -> None:
        """Starts a new adapter, or one from the checkpoint `origin`."""
        self.offload(keep=self.max_in_memory - 1)
        if origin:
            tenant = self._read(origin, optimizer)
        else:
            adapter = self.loader.create(settings)
            self.give_way()
            tenant = Tenant(adapter)
        tenant.changes = ref.changes + 1
        self._in_memory[ref.folder] = tenant

    def forward_backward(self, ref: AdapterRef, request: bytes) -> Passes[bytes]:
        """The request's gradient joins the adapter's only at the end, so it may be cut short."""
        self._get(ref)
        gradients: dict[str, Tensor] = {}
        try:
            batch = TinkerBatch.decode(request, self.limits, self.give_way)
            output = ForwardOutput.of(len(batch.data), has_values=False)
            loss = None if batch.forward_only else batch.loss
            for members, tokens in self._micro_batches(batch.data):
                adapter = AdapterFactors.of(self._get(ref).adapter, Tensor.detach)
                data = [batch.data[i] for i in members]
                part, new = yield AdapterPass(adapter, data, tokens, loss)
                for name, gradient in new.items():
                    gradients[name] = _add(gradients.get(name), gradient)
                for i, logprobs in zip(members, part.logprobs, strict=True):
                    output.logprobs[i] = logprobs
                output.tokens_computed += part.tokens_computed
            response = batch.encode_output(output, self.give_way)
        except Exception:
            if not proto.ForwardBackwardHeader.FromString(request).forward_only:
                self._get(ref).batch_failed = True  # The weights are intact.
            raise
        if not batch.forward_only:
            tenant = self._get(ref)
            for name, gradient in gradients.items():
                weight = tenant.adapter.weights[name]
                weight.grad = _add(weight.grad, gradient)
            _count_change(tenant, ref)
        return response

    def step(self, ref: AdapterRef, lr: float, config: OptimizerConfig) -> float:
        """Applies the accumulated gradient, and returns its norm."""
        tenant = self._get(ref)
        weights = tenant.adapter.weights.values()
        batch_failed = tenant.batch_failed
        tenant.batch_failed = False
        if batch_failed and any(weight.grad is not None for weight in weights):
            for weight in weights:
                weight.grad = None
            raise InputError(
                "A request has failed since the last step, so the gradient may be of part of a "
                "batch. It was dropped and not applied. Send the batch again."
            )
        tenant.optimizer.config = config
        tenant.changes = -1  # A step that fails half way leaves a count that no request matches.
        try:
            norm = tenant.optimizer.step(lr)
        except RunError:
            tenant.changes = ref.changes
            message = "The gradient is not finite, so it was dropped and not applied."
            raise InputError(message) from None
        _count_change(tenant, ref)
        return norm

    def fail_batch(self, ref: AdapterRef) -> None:
        self._get(ref).batch_failed = True

    def save(self, ref: AdapterRef, folder: Path, optimizer: bool) -> None:
        tenant = self._get(ref)
        with files.atomic_write(folder) as partial_path:
            self._write(tenant, partial_path, optimizer)

    def forget(self, folder: Path) -> None:
        self._in_memory.pop(folder, None)

    def offload(self, keep: int, unused_since: float = 0.0) -> None:
        """Moves the least recently used adapters to disk, with their gradients, unnoticeably."""
        for folder, tenant in sorted(self._in_memory.items(), key=lambda item: item[1].last_used):
            if len(self._in_memory) <= keep and tenant.last_used >= unused_since:
                continue
            weights = tenant.adapter.weights
            gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
            state = {"changes": tenant.changes, "spoiled": tenant.batch_failed}
            files.delete(folder)
            with files.atomic_write(folder) as partial_path:
                self._write(tenant, partial_path, optimizer=True)
                save_file(gradients, partial_path / GRADIENTS_FILE)
                (partial_path / STATE_FILE).write_text(json.dumps(state))
            self.forget(folder)

    def _micro_batches(self, data: Sequence[Datum]) -> Iterator[tuple[list[int], int]]:
        """Each pass's data, by their indices, and its tokens."""
        start = tokens = 0
        for end, datum in enumerate(data, 1):
            tokens += len(datum.branches[0].tokens)
            if tokens >= PACKED_TOKENS or end - start == PACKED_DATA or end == len(data):
                for batch in self.learner.micro_batches(data[start:end]):
                    yield from self._shortened(
                        data, [start + i for i in batch.members], batch.tokens
                    )
                start, tokens = end, 0

    def _shortened(
        self, data: Sequence[Datum], members: list[int], tokens: int
    ) -> list[tuple[list[int], int]]:
        """On a CPU a long pass is cut up, unless that would repeat much of a shared prefix."""
        model = self.learner.model
        if model.backend.uses_threads and tokens > CPU_PASS_TOKENS:
            parts = pack([data[i] for i in members], CPU_PASS_TOKENS, model.shares_prefixes)
            if sum(part.tokens for part in parts) <= MOST_REPEATED * tokens:
                return [([members[i] for i in part.members], part.tokens) for part in parts]
        return [(members, tokens)]

    def _get(self, ref: AdapterRef) -> Tenant:
        if ref.folder not in self._in_memory and ref.folder.exists():
            self._reload(ref.folder)
        tenant = self._in_memory.get(ref.folder)
        if tenant is None or tenant.changes != ref.changes:
            raise RunError(STATE_LOST)
        tenant.last_used = time.monotonic()
        return tenant

    def _reload(self, folder: Path) -> None:
        self.offload(keep=self.max_in_memory - 1)
        self._in_memory[folder] = tenant = self._read(folder, optimizer=True)
        state = json.loads((folder / STATE_FILE).read_bytes())
        tenant.changes = state["changes"]
        tenant.batch_failed = state["spoiled"]
        gradients = self.loader.renamed(load_file(folder / GRADIENTS_FILE).items())
        for name, gradient in gradients.items():
            weight = tenant.adapter.weights[name]
            weight.grad = gradient.to(weight.device, copy=True)

    def _read(self, folder: Path, optimizer: bool) -> Tenant:
        stored = Adapter.read(folder)
        tenant = Tenant(self.loader.trainable(stored))
        if optimizer:
            state = self.loader.renamed(checkpoint.read_state(folder))
            tenant.optimizer.restore(self.loader.renamed(stored.weights.items()), state.items())
        return tenant

    def _write(self, tenant: Tenant, folder: Path, optimizer: bool) -> None:
        folder.mkdir()
        tenant.adapter.write(folder, self.base)
        if optimizer:
            checkpoint.write_state(tenant.optimizer.state().items(), folder)


def _count_change(tenant: Tenant, ref: AdapterRef) -> None:
    """An offloaded state is now stale. If the service lost count, it would pass for the newest."""
    tenant.changes = ref.changes + 1
    files.delete(ref.folder)


def _add(total: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient if total is None else total.add_(gradient)
