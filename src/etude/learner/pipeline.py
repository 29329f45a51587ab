"""Pipeline parallelism, on torch.distributed.pipelining's 1F1B schedule.

Every stage runs the model's own forward pass, in which the modules of other stages only pass their
input on. torch sends tensors of one shape, so hidden states are padded between stages. No layer
computes on the padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import pad

from etude.core.errors import InputError, RunError
from etude.core.tree import Ints
from etude.learner.mesh import Mesh
from etude.learner.packing import MicroBatch
from etude.model.language_model import BatchScores, LanguageModel, decoder_of
from etude.model.transformers_private import replace_forward

WAVE = 8
"""Micro-batches for each stage in one run of the schedule. torch keeps two buffers for each."""


def stage_layers(layers: int, stages: int) -> list[list[int]]:
    """Each stage's layers. Any spare ones go to the first stages, as the last has the head."""
    return [part.tolist() for part in np.array_split(np.arange(layers), stages)]


def module_stages(model: LanguageModel, stages: int) -> dict[nn.Module, int]:
    """The stage of each decoder layer, and of each other module that has language parameters."""
    layers = model.layers
    if stages > max(len(layers), 1):
        raise InputError(
            f"cluster.pipeline_parallel = {stages} is over the model's {len(layers)} layers."
        )
    if stages > 1 and model.size("num_kv_shared_layers"):
        raise refusal(model, "its layers read each other's keys and values")
    parts = enumerate(stage_layers(len(layers), stages))
    placed = {layers[i]: stage for stage, part in parts for i in part}
    inside = {module for layer in layers for module in layer.modules()}
    stage = 0
    for name, module in decoder_of(model.net).named_modules():
        if module in inside:
            stage = stages - 1
        elif list(module.parameters(recurse=False)):
            if stage < stages - 1 and not isinstance(module, nn.Embedding):
                raise refusal(model, f"it has {name} before its first layer")
            placed[module] = stage
    heads = filter(None, [model.net.get_output_embeddings(), model.value_head])
    return placed | dict.fromkeys(heads, stages - 1)


def refusal(model: LanguageModel, why: str) -> InputError:
    return InputError(
        f"This {model.config.model_type} model cannot be cut into pipeline stages, because {why}. "
        "Set cluster.pipeline_parallel = 1."
    )


def pack_for_stages(
    pack: Callable[[int, float], list[MicroBatch]],
    budget: int,
    recompute_factor: float,
    stages: int,
) -> list[MicroBatch]:
    """Smaller micro-batches leave the stages less idle, and repeat more prefixes. Weigh the two."""
    packings = [pack(budget, recompute_factor)]
    if stages > 1 and 0 < len(packings[0]) < WAVE * stages:
        total = sum(batch.tokens for batch in packings[0])
        sizes = [total // (stages * each) + 1 for each in (1, 2, 4)]
        packings += [pack(size, 1.0) for size in sizes if size < budget]

    def duration(batches: list[MicroBatch]) -> int:
        tokens = [batch.tokens for batch in batches]
        return sum(tokens) + (stages - 1) * max(tokens, default=0)

    return min(packings, key=duration)


class Pipeline:
    """Turns `model` into this rank's stage of it. Other stages' weights are never read."""

    def __init__(self, model: LanguageModel, mesh: Mesh, dtype: torch.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._width = model.net.get_input_embeddings().weight.shape[1]
        self._received: Tensor | None = None
        self._sent: Tensor | None = None
        self.is_last = mesh.stage == mesh.dims.pipeline - 1
        layers = set(model.layers)
        for module, stage in module_stages(model, mesh.dims.pipeline).items():
            if stage == mesh.stage:
                continue
            if module in layers:
                replace_forward(module, self._receive if stage < mesh.stage else self._send)
            elif isinstance(module, nn.Embedding):
                replace_forward(module, self._embed_nothing)
            else:
                replace_forward(module, lambda x: x)
        if not self.is_last:
            vars(model)["score_targets"] = partial(_no_scores, mesh.device)

    def run(
        self, forward: Callable[[int], Tensor | None], tokens: Sequence[int], backward: bool
    ) -> None:
        """`forward(i)` runs micro-batch `i`, which has at most `tokens[i]` on this rank.

        It returns the loss, if there is a backward pass. Every stage must be given the same sizes.
        """
        for wave in np.array_split(
            np.arange(len(tokens)), -(-len(tokens) // (WAVE * self._mesh.dims.pipeline)) or 1
        ):
            if len(wave):
                self._run_wave(forward, wave, max(tokens[i] for i in wave), backward)

    def _run_wave(
        self, forward: Callable[[int], Tensor | None], wave: Ints, tokens: int, backward: bool
    ) -> None:
        mesh, stages = self._mesh, self._mesh.dims.pipeline
        like = partial(torch.empty, device="meta", requires_grad=backward)
        hidden, numbers = like((1, tokens, self._width), dtype=self._dtype), torch.tensor(wave)
        stage = PipelineStage(
            _Stage(partial(self._forward, forward, tokens)),
            mesh.stage,
            stages,
            mesh.device,
            input_args=hidden if mesh.stage else numbers[:1],
            output_args=like(1) if self.is_last else hidden,
            group=mesh.pipeline,
        )
        kind = Schedule1F1B if backward and len(wave) >= stages else ScheduleGPipe
        loss = (lambda total, _: total) if backward else None
        inputs = () if mesh.stage else (numbers,)
        try:
            kind(stage, len(wave), loss, scale_grads=False).step(
                *inputs, number=numbers, target=numbers, return_outputs=False
            )
        except RuntimeError as error:  # torch wraps any error, such as that of a user's loss
            raise error.__cause__ or error from None

    def _forward(
        self, forward: Callable[[int], Tensor | None], tokens: int, received: Tensor, number: int
    ) -> Tensor:
        self._received = received
        total = forward(number)
        sent, self._received, self._sent = self._sent, None, None
        if sent is None:
            return (
                torch.zeros(1, device=self._mesh.device) if total is None else total.float()[None]
            )
        if sent.shape[1] > tokens:
            raise RunError(f"A micro-batch that was packed as {tokens} tokens has {sent.shape[1]}.")
        return pad(sent.to(self._dtype), (0, 0, 0, tokens - sent.shape[1]))

    def _receive(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        assert self._received is not None
        return self._received[:, : hidden_states.shape[1]]

    def _send(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        self._sent = hidden_states
        return hidden_states

    def _embed_nothing(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self._width, dtype=self._dtype, device=ids.device)


class _Stage(nn.Module):
    """torch would keep a stage gathered, with whole gradients, if it saw that FSDP shards it."""

    def __init__(self, run: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self._run(received, int(number))


def _no_scores(
    device: torch.device,
    states: Tensor,
    nodes: Ints,
    targets: Ints,
    temperature: float,
    computed: int,
    *_: object,
) -> BatchScores:
    zeros = torch.zeros(len(targets), device=device)
    return BatchScores(zeros, zeros, computed, None)
