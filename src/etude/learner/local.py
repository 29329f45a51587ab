"""The learner that runs in this process. It knows no algorithm: losses are handed to it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from etude.core.engines import Datum, Loss, Pass, Scores
from etude.learner.config import LearnerConfig
from etude.learner.memory import checkpointing, default_budget
from etude.learner.packing import pack
from etude.model import lora, weights
from etude.model.language_model import LanguageModel
from etude.model.source import OPTIMIZER_FILE, Source
from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer


class LocalLearner:
    def __init__(
        self,
        model: LanguageModel,
        source: Source,
        config: LearnerConfig,
        optimizer: OptimizerConfig,
        keep_reference: bool = False,
    ) -> None:
        self.model = model
        self._source = source
        self._checkpointing = config.activation_checkpointing
        self._reference = model.twin(snapshot=True) if keep_reference else None
        self._optimizer = Optimizer(model.trainable(), optimizer)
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
        if lora.layers_of(self.model.net):
            lora.save(self.model.net, self._source.base, folder)
        else:
            weights.save_net(self.model.net, folder, self._optimizer.masters)
        save_file(self._optimizer.state(), folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        self._optimizer.restore(weights.read_trained(folder), load_file(folder / OPTIMIZER_FILE))

    def _pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> Pass:
        result = Pass([np.empty(0, dtype=np.float32)] * len(data))
        for batch in pack(data, self._budget, model.shares):
            members = [data[i] for i in batch.members]
            branches = [branch for datum in members for branch in datum.branches]
            forced = self._checkpointing
            recompute = batch.tokens > self._budget if forced is None else forced
            with checkpointing(model) if recompute and loss else nullcontext():
                logprobs, entropy, computed = model(branches, temperature)
            result.tokens_computed += computed
            sizes = [sum(len(branch.targets) for branch in datum.branches) for datum in members]
            for i, values in zip(batch.members, logprobs.detach().cpu().split(sizes), strict=True):
                result.logprobs[i] = values.numpy()
            if loss is not None:
                scores = map(Scores, logprobs.split(sizes), entropy.split(sizes))
                inputs = (
                    {name: torch.as_tensor(v, device=model.device) for name, v in d.inputs.items()}
                    for d in members
                )
                total = torch.stack(list(map(loss, scores, inputs))).sum()
                total.backward()
                result.loss += total.item()
        return result
