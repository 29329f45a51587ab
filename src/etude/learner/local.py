"""The learner that runs in this process. It knows no algorithm: losses are handed to it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core.engines import Datum, Loss, Pass, Scores
from etude.learner import storage
from etude.learner.config import LearnerConfig
from etude.learner.memory import checkpointing, default_budget, stretch
from etude.learner.offload import offloading
from etude.learner.packing import MicroBatch, pack
from etude.model import experts, lora, value_head, weights
from etude.model.language_model import LanguageModel, Scored
from etude.model.source import VALUE_FILE, Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer
from etude.optim.shards import Shards


@dataclass(frozen=True)
class Holding:
    """What this process has of a model."""

    parts: Mapping[str, nn.Parameter]
    shards: Shards
    reference: LanguageModel | None
    outline: Any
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
        self._value_names = [name for name in trained if name.startswith(value_head.PREFIX)]
        faster = dict.fromkeys(
            self._value_names, optimizer.value_lr / optimizer.peak(self._adapted)
        )
        self._optimizer = Optimizer(trained, optimizer, held.hidden, faster, held.shards)
        self._budget = config.micro_batch_tokens or default_budget(
            model, trained.values(), held.dtype
        )
        fixed = config.micro_batch_tokens or config.activation_checkpointing is False
        self._stretch = 1.0 if fixed else stretch(model)
        self.changes = 0
        """How often the weights have changed since they were loaded from `source`."""

    @property
    def leads(self) -> bool:
        return self._held.shards.leads

    @torch.no_grad()
    def forward(self, data: Sequence[Datum], temperature: float, reference: bool = False) -> Pass:
        model = self._held.reference if reference else self.model
        if model is None:
            raise ValueError("this learner was built without keep_reference")
        return self._pass(model, data, temperature, None)

    @torch.enable_grad()
    def forward_backward(self, data: Sequence[Datum], temperature: float, loss: Loss) -> Pass:
        return self._pass(self.model, data, temperature, loss)

    def step(self, lr: float) -> float:
        norm = self._optimizer.step(lr)
        self.changes += 1
        return norm

    def rest(self) -> None:
        """Leave a GPU's memory to a sampler in turn, until the next step."""
        self._optimizer.rest()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor that a sampler needs of what is trained. With LoRA, the adapter."""
        for name, part in sorted(self._held.parts.items()):
            if part.requires_grad and name not in self._value_names:
                sent = part.detach() if self._adapted else part.detach().to(self._held.dtype)
                yield name, self._held.shards.whole(name, sent)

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
        names = {id(p): name for name, p in held.outline.named_parameters()}
        head = held.outline.get_output_embeddings()
        own = next(f"{k}.weight" for k, module in held.outline.named_modules() if module is head)
        if untied and whole and not self._adapted and names[id(head.weight)] != own:
            storage.untie(folder, own, whole[names[id(head.weight)]])

    def save(self, folder: Path) -> None:
        whole = self._write(folder, self._optimizer.masters.items())
        state = self._optimizer.whole_state()
        if not self._held.shards.leads:
            for _ in state:
                pass
            return
        if self._value_names:
            save_file({name: whole[name] for name in self._value_names}, folder / VALUE_FILE)
        storage.write_state(state, folder)

    def load(self, folder: Path) -> None:
        values = load_file(folder / VALUE_FILE) if self._value_names else {}
        self._optimizer.restore(weights.read_trained(folder) | values, storage.read_state(folder))
        self.changes += 1

    def _hold(self, keep_reference: bool) -> Holding:
        model = self.model
        reference = model.twin(snapshot=True) if keep_reference else None
        hidden, dtype = model.hidden_matrices(), model.head.weight.dtype
        return Holding(model.named(), Shards(), reference, model.net, hidden, dtype)

    def _write(self, folder: Path, parts: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the whole tensors, on the rank that wrote them."""
        held = self._held
        gathered = ((name, held.shards.whole(name, part.detach())) for name, part in parts)
        whole = {name: tensor.cpu() for name, tensor in gathered if held.shards.leads}
        if held.shards.leads:
            folder.mkdir(parents=True, exist_ok=True)
            own = {name: value for name, value in whole.items() if name not in self._value_names}
            if self._adapted:
                lora.save(held.outline, self._source.base, folder, own)
            else:
                weights.save_net(held.outline, folder, own)
        return whole

    def _pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> Pass:
        result = Pass.of(len(data), model.value_head is not None)
        for batch in pack(data, self._budget, model.shares, self._stretch):
            self._micro_batch(model, data, batch, temperature, loss, result)
        return result

    def _micro_batch(
        self,
        model: LanguageModel,
        data: Sequence[Datum],
        batch: MicroBatch,
        temperature: float,
        loss: Loss | None,
        result: Pass,
    ) -> None:
        members = [data[i] for i in batch.members]
        with ExitStack() as stack:
            if loss is not None:
                self._save_memory(stack, batch.tokens)
            counts = stack.enter_context(experts.counting(model))
            scored = model([b for datum in members for b in datum.branches], temperature)
        result.tokens_computed += scored.computed
        result.count_experts(torch.stack(counts).cpu().numpy() if counts else None)
        scores = _split(scored, members)
        for i, episode in zip(batch.members, scores, strict=True):
            result.logprobs[i] = episode.logprobs.detach().cpu().numpy()
            if episode.values is not None:
                result.values[i] = episode.values.detach().cpu().numpy()
        if loss is not None:
            inputs = (
                {name: torch.tensor(v, device=model.device) for name, v in d.inputs.items()}
                for d in members
            )
            total = torch.stack(list(map(loss, scores, inputs))).sum()
            self._backward(total, scored)
            result.loss += total.item()

    def _backward(self, total: Tensor, scored: Scored) -> None:
        total.backward()

    def _save_memory(self, stack: ExitStack, tokens: int) -> None:
        offload, recompute = self._config.activation_offload, self._config.activation_checkpointing
        if offload or (tokens > self._budget if recompute is None else recompute):
            stack.enter_context(checkpointing(self.model, keep_attention=not offload))
        if offload:
            stack.enter_context(offloading())


def _split(scored: Scored, data: Sequence[Datum]) -> list[Scores]:
    sizes = [sum(len(branch.targets) for branch in datum.branches) for datum in data]
    values = [None] * len(sizes) if scored.values is None else scored.values.split(sizes)
    return list(map(Scores, scored.logprobs.split(sizes), scored.entropy.split(sizes), values))
