"""The learner that runs in this process. It knows no algorithm: losses are handed to it."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from etude.core.engines import Datum, Loss, Pass, Scores
from etude.learner.config import LearnerConfig
from etude.learner.memory import checkpointing, default_budget
from etude.learner.offload import offloading
from etude.learner.packing import pack
from etude.model import experts, lora, value_head, weights
from etude.model.language_model import LanguageModel, Scored
from etude.model.source import OPTIMIZER_FILE, VALUE_FILE, Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer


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
        self.model = model
        self._source, self._config = source, config
        self._reference = model.twin(snapshot=True) if keep_reference else None
        self._adapted = bool(lora.layers_of(model.net))
        trained = model.trainable()
        self._value_names = [name for name in trained if name.startswith(value_head.PREFIX)]
        faster = dict.fromkeys(
            self._value_names, optimizer.value_lr / optimizer.peak(self._adapted)
        )
        self._optimizer = Optimizer(trained, optimizer, model.hidden_matrices(), faster)
        self._budget = config.micro_batch_tokens or default_budget(model)

    @torch.no_grad()
    def forward(self, data: Sequence[Datum], temperature: float, reference: bool = False) -> Pass:
        model = self._reference if reference else self.model
        if model is None:
            raise ValueError("this learner was built without keep_reference")
        return self._pass(model, data, temperature, None)

    @torch.enable_grad()
    def forward_backward(self, data: Sequence[Datum], temperature: float, loss: Loss) -> Pass:
        return self._pass(self.model, data, temperature, loss)

    def step(self, lr: float) -> float:
        return self._optimizer.step(lr)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        masters = dict(self._optimizer.masters)
        if values := {name: masters.pop(name).detach() for name in self._value_names}:
            save_file(values, folder / VALUE_FILE)
        if self._adapted:
            lora.save(self.model.net, self._source.base, folder)
        else:
            weights.save_net(self.model.net, folder, masters)
        save_file(self._optimizer.state(), folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        values = load_file(folder / VALUE_FILE) if self._value_names else {}
        trained = weights.read_trained(folder) | values
        self._optimizer.restore(trained, load_file(folder / OPTIMIZER_FILE))

    def _pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> Pass:
        empty = [np.empty(0, dtype=np.float32)] * len(data)
        result = Pass(empty, values=[] if model.value_head is None else empty.copy())
        for batch in pack(data, self._budget, model.shares):
            members = [data[i] for i in batch.members]
            with ExitStack() as stack:
                if loss is not None:
                    self._save_memory(stack, batch.tokens)
                counts = stack.enter_context(experts.counting(model))
                scored = model([b for datum in members for b in datum.branches], temperature)
            result.tokens_computed += scored.computed
            if counts:
                routed, before = torch.stack(counts).cpu().numpy(), result.expert_tokens
                result.expert_tokens = routed if before is None else before + routed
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
                total.backward()
                result.loss += total.item()
        return result

    def _save_memory(self, stack: ExitStack, tokens: int) -> None:
        offload, recompute = self._config.activation_offload, self._config.activation_checkpointing
        if offload or (tokens > self._budget if recompute is None else recompute):
            stack.enter_context(checkpointing(self.model))
        if offload:
            stack.enter_context(offloading())


def _split(scored: Scored, data: Sequence[Datum]) -> list[Scores]:
    sizes = [sum(len(branch.targets) for branch in datum.branches) for datum in data]
    values = [None] * len(sizes) if scored.values is None else scored.values.split(sizes)
    return list(map(Scores, scored.logprobs.split(sizes), scored.entropy.split(sizes), values))
