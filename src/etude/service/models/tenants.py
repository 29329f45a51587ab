"""The adapters in training on one base model. Those that are idle, or too many, go to disk."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from etude.core.errors import InputError, RunError
from etude.learner import checkpoint
from etude.learner.local import LocalLearner
from etude.model.lora import Adapter
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer
from etude.service.models import batches
from etude.service.models.adapter_swap import AdapterSwap
from etude.service.models.requests import Trained
from etude.service.tinker import protobuf
from etude.system import files

GRADIENTS, STATE = "gradients.safetensors", "state.json"
LOST = (
    "The adapter's newest state was lost, when a process was killed or failed. Carry on from a "
    "checkpoint, with create_training_client_from_state_with_optimizer."
)


@dataclass
class Tenant:
    adapter: Adapter
    changes: int
    spoiled: bool = False
    """A request for a gradient was refused or failed. It may have been one chunk of a batch."""
    used: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.optimizer = Optimizer(self.adapter.weights, OptimizerConfig())  # type: ignore[arg-type]


@dataclass
class Tenants:
    learner: LocalLearner
    slots: AdapterSwap
    base: Source
    most: int
    limits: batches.Limits
    _held: dict[Path, Tenant] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._held)

    def create(
        self, which: Trained, settings: Mapping[str, Any], origin: Path | None, optimizer: bool
    ) -> None:
        self.put_away(self.most - 1)
        tenant = self._read(origin, optimizer) if origin else Tenant(self.slots.fresh(settings), 0)
        tenant.changes = which.changes + 1
        self._held[which.folder] = tenant

    def forward(self, which: Trained, request: bytes) -> bytes:
        tenant = self._get(which)
        try:
            batch = batches.TinkerBatch.read(request, self.limits)
        except Exception:
            tenant.spoiled |= not protobuf.Heading.FromString(request).forward_only
            raise
        self.slots.install(tenant.adapter)
        if batch.forward_only:
            return batch.output(self.learner.forward(batch.data, 1.0))
        try:
            result = self.learner.forward_backward(batch.data, 1.0, batch.loss)
        except Exception:
            tenant.spoiled = True  # the weights are whole
            raise
        tenant.changes += 1
        return batch.output(result)

    def step(self, which: Trained, lr: float, config: OptimizerConfig) -> float:
        tenant = self._get(which)
        spoiled, tenant.spoiled = tenant.spoiled, False
        if spoiled and any(weight.grad is not None for weight in tenant.adapter.weights.values()):
            for weight in tenant.adapter.weights.values():
                weight.grad = None
            raise InputError(
                "A request has failed since the last step, so the gradient may be of part of a "
                "batch. It was dropped and not applied. Send the batch again."
            )
        tenant.optimizer.config = config
        try:
            norm: float = self._change(tenant, tenant.optimizer.step, lr)
        except RunError:
            tenant.changes = which.changes
            raise InputError(
                "The gradient is not finite, so it was dropped and not applied."
            ) from None
        return norm

    def spoil(self, which: Trained) -> None:
        self._get(which).spoiled = True

    def save(self, which: Trained, folder: Path, optimizer: bool) -> None:
        tenant = self._get(which)
        with files.atomic_write(folder) as partial_path:
            self._write(tenant, partial_path, optimizer)

    def forget(self, folder: Path) -> None:
        self._held.pop(folder, None)
        self.slots.install(None)

    def put_away(self, keep: int, unused_since: float = 0.0) -> None:
        """With any gradient that it has gathered, so that its user cannot tell."""
        for folder, tenant in sorted(self._held.items(), key=lambda item: item[1].used):
            if len(self._held) > keep or tenant.used < unused_since:
                files.delete(folder)
                state = {"changes": tenant.changes, "spoiled": tenant.spoiled}
                with files.atomic_write(folder) as partial_path:
                    self._write(tenant, partial_path, optimizer=True)
                    weights = tenant.adapter.weights.items()
                    save_file(
                        {k: w.grad for k, w in weights if w.grad is not None},
                        partial_path / GRADIENTS,
                    )
                    (partial_path / STATE).write_text(json.dumps(state))
                self.forget(folder)

    def _get(self, which: Trained) -> Tenant:
        if (folder := which.folder) not in self._held and folder.exists():
            self.put_away(self.most - 1)
            self._held[folder] = found = self._read(folder, optimizer=True)
            state = json.loads((folder / STATE).read_bytes())
            found.changes, found.spoiled = state["changes"], state["spoiled"]
            for name, gradient in load_file(folder / GRADIENTS).items():
                weight = found.adapter.weights[name]
                weight.grad = gradient.to(weight.device, copy=True)
        if (tenant := self._held.get(folder)) is None or tenant.changes != which.changes:
            raise RunError(LOST)
        tenant.used = time.monotonic()
        return tenant

    def _change(self, tenant: Tenant, function: Callable[..., Any], *arguments: Any) -> Any:
        """One that fails half way leaves a count that no request will match."""
        before, tenant.changes = tenant.changes, -1
        result = function(*arguments)
        tenant.changes = before + 1
        return result

    def _read(self, folder: Path, optimizer: bool) -> Tenant:
        tenant = Tenant(self.slots.placed(stored := Adapter.read(folder), trains=True), 0)
        if optimizer:
            tenant.optimizer.restore(stored.weights, checkpoint.read_state(folder))
        return tenant

    def _write(self, tenant: Tenant, folder: Path, optimizer: bool) -> None:
        folder.mkdir()
        tenant.adapter.write(folder, self.base)
        if optimizer:
            checkpoint.write_state(tenant.optimizer.whole_state(), folder)
