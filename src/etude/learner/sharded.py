"""One rank of a sharded learner. Each is given its own share of a batch, or none.

Every rank must make each call. Only those of the last pipeline stage find scores and losses.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from etude.core.engines import Branch, Datum, ForwardOutput, Loss
from etude.core.errors import InputError
from etude.learner import checkpoint, memory, pipeline
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner, LocalShard
from etude.learner.mesh import gather_objects
from etude.learner.packing import MicroBatch, PassResults
from etude.learner.parallelize import (
    float32_modules,
    materialise,
    parallelize,
    parameter_stages,
    replace_parameters,
)
from etude.learner.shards import MeshShards
from etude.learner.streamed import StreamedModel
from etude.model import saving
from etude.model.language_model import BatchScores, LanguageModel
from etude.model.source import Source
from etude.model.stored import Box
from etude.optim.config import OptimizerConfig
from etude.optim.torch_private import like, local_box

IDLE = Datum([Branch([0, 0], [1])])
"""What a rank with no work left computes, to make the same collective calls as the others."""
TRIAL = [Branch([5, 1, 4, 2, 8, 7, 3, 6], range(1, 8)), Branch([5, 1, 4, 9, 9], [3, 4])]


class ShardedLearner(LocalLearner):
    """Splits a streamed model over its mesh, and checks that it still gives its own numbers."""

    def __init__(
        self,
        streamed: StreamedModel,
        source: Source,
        config: LearnerConfig,
        optimizer: OptimizerConfig,
        keep_reference: bool,
    ) -> None:
        self._streamed = streamed
        self._mesh = mesh = streamed.mesh
        model = streamed.model
        expected = _unsharded_trial(model, mesh.dims.pipeline > 1)
        super().__init__(model, source, config, optimizer, keep_reference)
        del self._streamed
        self._agree_on_token_budget()
        found = torch.from_numpy(self.forward([Datum(TRIAL)], 1.0).logprobs[0])
        tolerance = 1e-4 if self._local.dtype == torch.float32 else 0.1
        close = bool((found - expected).norm() <= tolerance * expected.norm())
        close = close or mesh.stage < mesh.dims.pipeline - 1
        if not (mesh.agree(int(close), dist.ReduceOp.MIN) and self._replicated_gradients_agree()):
            raise InputError(
                f"Split over ranks, this {model.config.model_type} model does not give its own "
                "log-probs and gradient. Set cluster.tensor_parallel, context_parallel, "
                "expert_parallel and pipeline_parallel to 1."
            )

    @property
    def is_rank0(self) -> bool:
        return dist.get_rank() == 0

    def fit_memory(self, max_bytes: float) -> None:
        """Half is left for gathered weights and the estimate's error."""
        super().fit_memory(max_bytes / 2)
        self._agree_on_token_budget()

    def step(self, lr: float) -> float:
        mesh = self._mesh
        has_gradients = any(p.grad is not None for p in self._sharded.values())
        for name, parameter in self._sharded.items():
            is_tied = len(self._stages[name]) > 1 and parameter.requires_grad
            if is_tied and has_gradients and parameter.grad is None:
                # The loss read no log-prob, and the first stage waits for this term all the same.
                parameter.grad = torch.zeros_like(parameter)
            if isinstance(parameter.grad, DTensor):
                gradient, parameter.grad = parameter.grad.to_local(), None
                if name in self._replicated:
                    # Whole copies are averaged too, or a GPU's rounding would let them drift apart.
                    dist.all_reduce(gradient, group=mesh.tensor.get_group())
                    if name not in self._summed:
                        gradient /= mesh.dims.tensor
                if is_tied:
                    self._add_other_stages(gradient)
                self._local.parameters[name].grad = gradient
        return super().step(lr)

    def _add_other_stages(self, gradient: Tensor) -> None:
        """The first and the last stage each find a term of a tied embedding's gradient."""
        group, other = self._mesh.pipeline, torch.empty_like(gradient)
        peer = dist.get_global_rank(group, self._mesh.dims.pipeline - 1 - self._mesh.stage)
        swap = [
            dist.P2POp(dist.isend, gradient, peer, group),
            dist.P2POp(dist.irecv, other, peer, group),
        ]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        gradient += other

    # Building.

    def _prepare_model(self, keep_reference: bool) -> LocalShard:
        model, mesh, streamed = self.model, self._mesh, self._streamed
        hidden_matrices, dtype = model.hidden_matrices(), model.head.weight.dtype
        self._stages = parameter_stages(model, mesh.dims.pipeline)
        in_float32 = float32_modules(model)
        exact = {p for name in in_float32 for p in model.get_submodule(name).parameters()}
        self._dtypes = {
            name: torch.float32 if parameter in exact else dtype
            for name, parameter in model.checkpoint_parameters().items()
        }
        """What each parameter is computed with."""
        streamed.release()

        def to_meta(target: LanguageModel, trains: bool) -> None:
            named = target.checkpoint_parameters()
            tensors = {}
            for name in self._stages:  # what is trained is its own fp32 master
                trained = trains and named[name].requires_grad
                kind = torch.float32 if trained else self._dtypes[name]
                tensors[name] = torch.empty(
                    named[name].shape, dtype=kind, device="meta", requires_grad=trained
                )
            replace_parameters(target, tensors)

        def twin() -> LanguageModel:
            return copy.deepcopy(model, {id(p): p for p in model.parameters()})

        def read(name: str, parameter: DTensor) -> Tensor:
            own = self._sharded.get(name)
            if own is not None and not own.requires_grad:  # the reference shares what is frozen
                return own.to_local().detach()
            part = streamed.read(name, local_box(parameter))
            return torch.empty_like(parameter.to_local(), device=mesh.device).copy_(part)

        to_meta(model, trains=True)
        full, reference = twin(), twin() if keep_reference else None
        self._sharded: dict[str, DTensor] = {}
        split = parallelize(model, mesh, dtype, in_float32)
        materialise(model, read)
        self._summed, self._pipelines = split.summed, {model: split.pipeline}
        self._sharded = {
            k: p for k, p in model.checkpoint_parameters().items() if isinstance(p, DTensor)
        }
        if reference is not None:
            to_meta(reference, trains=False)
            self._pipelines[reference] = parallelize(reference, mesh, dtype, in_float32).pipeline
            materialise(reference, read)

        on_fsdp_alone = (k for k, p in self._sharded.items() if p.device_mesh == mesh.fsdp)
        self._replicated = set(on_fsdp_alone if mesh.dims.tensor > 1 else ())
        """The parameters that every tensor-parallel rank holds."""
        borrowed = [name for name in self._sharded if self._stages[name][0] != mesh.stage]
        self._shards = MeshShards(mesh, self._sharded, borrowed)
        local = {
            name: nn.Parameter(p.to_local().detach(), p.requires_grad)
            for name, p in self._sharded.items()
        }
        shapes = full.checkpoint_parameters()
        return LocalShard(local, self._shards, reference, full.net, shapes, hidden_matrices, dtype)

    def _agree_on_token_budget(self) -> None:
        if self._config.micro_batch_tokens is None:
            smallest = self._mesh.agree(self.token_budget, dist.ReduceOp.MIN)
            self.token_budget = smallest * self._mesh.dims.context

    def _activation_bytes(self) -> float:
        """Estimate it and do not measure, since a pass makes calls that all ranks must join.

        A stage has a share of the layers, for as many micro-batches at once as there are stages.
        Under context parallelism a hybrid's mixers also run on the other ranks' tokens.
        """
        itemsize, stages = self._local.dtype.itemsize, self._mesh.dims.pipeline
        buffers = 2 * pipeline.WAVE * stages * self.model.config.hidden_size if stages > 1 else 0
        others = (self._mesh.dims.context - 1) * memory.mixer_values(self.model)
        return memory.activation_bytes(self.model, itemsize) + int(buffers + others) * itemsize

    def _replicated_gradients_agree(self) -> bool:
        """Whether tensor-parallel ranks find the same gradient for the parameters left whole.

        A plan may leave out a parameter of whose gradient each rank finds only a term.
        """
        trains = any(p.requires_grad for p in self._local.full_parameters.values())
        if self._mesh.dims.tensor == 1 or not trains:
            return True
        self.forward_backward([Datum(TRIAL)], 1.0, lambda scores, _: scores.logprobs.sum())
        group = self._mesh.tensor.get_group()
        differs = False
        for name, parameter in self._sharded.items():
            whole = name in self._replicated and name not in self._summed
            if isinstance(parameter.grad, DTensor) and whole:
                gradient = parameter.grad.to_local()
                mean = gradient / group.size()
                dist.all_reduce(mean, group=group)
                if (gradient - mean).norm() > 0.1 * mean.norm() + 1e-6:
                    differs = True
            parameter.grad = None
        return not self._mesh.agree(int(differs), dist.ReduceOp.MAX)

    # Passes.

    def _run_pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> ForwardOutput:
        root: Any = model
        dims, stage = self._mesh.dims, self._pipelines[model]
        has_values = model.value_head is not None
        results, idle = PassResults(data, has_values), PassResults([IDLE], has_values)
        batches = pipeline.pack_for_stages(
            partial(self._pack, data), self.token_budget, self._recompute_factor, dims.pipeline
        )
        batches.sort(key=lambda batch: -batch.tokens)  # since ranks wait for each other each round
        busy = len(batches)
        batches += [MicroBatch([0], 1)] * (self._mesh.agree(busy, dist.ReduceOp.MAX) - busy)
        # A layer that is recomputed sends its tokens to the experts again, so all decide alike.
        sizes = torch.tensor(
            [b.tokens for b in batches], dtype=torch.int64, device=self._mesh.device
        )
        dist.all_reduce(sizes, dist.ReduceOp.MAX)
        batches = [MicroBatch(b.members, n) for b, n in zip(batches, sizes.tolist(), strict=True)]

        def forward(i: int) -> Tensor | None:
            root.set_requires_all_reduce(i == len(batches) - 1)  # replicas need only the sum
            counts = i < busy and (stage is None or stage.is_last)
            own_loss = loss if counts or loss is None else _zero_loss
            into = results if i < busy else idle
            return self._forward_micro_batch(model, batches[i], temperature, own_loss, into)

        if stage:
            stage.run(forward, [-(-b.tokens // dims.context) for b in batches], loss is not None)
        else:
            for total in map(forward, range(len(batches))):
                if total is not None:
                    total.backward()
        root.reshard()  # after a pass with no gradient, the root has kept its whole weights
        return results.fetch()

    def _objective(self, total: Tensor, scored: BatchScores) -> Tensor:
        """FSDP reduces the gradients that there are, so every rank must have the same ones."""
        outputs = [scored.logprobs, *([] if scored.values is None else [scored.values])]
        return total + 0 * torch.cat(outputs).sum()

    # Whole tensors and files.

    def _whole(self, name: str, master: bool = False) -> Tensor:
        if name not in self._stages:
            return super()._whole(name)
        mesh, owner = self._mesh, self._stages[name][0]
        dtype = torch.float32 if master else self._dtypes[name]
        if mesh.stage == owner:
            shard: Any = self._sharded[name].detach().to(dtype)
            whole: Tensor = shard.full_tensor().contiguous()
        else:
            shape = self._local.full_parameters[name].shape
            whole = torch.empty(shape, dtype=dtype, device=mesh.device)
        if mesh.dims.pipeline > 1:
            dist.broadcast(whole, group=mesh.pipeline, group_src=owner)
        return whole

    def _box(self, name: str) -> Box:
        return local_box(self._sharded[name])

    def _state(self) -> dict[str, Tensor]:
        """A sleeping optimiser's shards stay in the host's memory."""
        return {
            key: like(self._sharded[key.rpartition("/")[0]], x) if x.ndim else x
            for key, x in self._optimizer.state().items()
        }

    def _write_model(self, folder: Path, untied: bool, masters: bool) -> None:
        """Each rank of the first replica writes some whole tensors, so the folder is a model."""
        net, mesh = self._local.full_net, self._mesh
        groups = saving.groups(net, untied)
        stages = [self._stages.get(next(iter(group.values())), [None])[0] for group in groups]
        own: dict[tuple[str, ...], list[saving.Group]] = {}
        for group, stage in zip(groups, stages, strict=True):
            if stage == mesh.stage and mesh.replica == 0:
                own.setdefault(tuple(group.values()), []).append(group)

        def tensors() -> Iterator[tuple[str, Tensor]]:
            shards = {name: p.detach() for name, p in self._local.parameters.items()}
            by_dtype = defaultdict(list)
            for names in own:
                by_dtype[torch.float32 if masters else self._dtypes[names[0]]].append(names)
            for dtype, alike in by_dtype.items():
                for wholes in self._shards.gather_in_turns(alike, shards, dtype):
                    for group in own[tuple(wholes)]:
                        yield from saving.as_published(net, group, wholes.__getitem__)
                    wholes.clear()
            for group, stage in zip(groups, stages, strict=True):
                if stage is None and self.is_rank0:
                    yield from saving.as_published(net, group, self._whole)

        stem = f"model-{dist.get_rank():05}"
        written = gather_objects(
            saving.write_files(tensors(), folder, stem, saving.small_file_bytes(net))
        )
        if self.is_rank0:
            places = {name: file for of_rank in written for name, file in of_rank.items()}
            saving.write_description(net, folder, places, untied, self._local.dtype)

    def _write_state(self, folder: Path) -> None:
        """torch holds each file twice in memory as it writes it, so files are kept small."""
        state, numbers, size = self._state(), {}, 0
        file_bytes = self._mesh.dims.copy_size * saving.small_file_bytes(self._local.full_net)
        for key, value in state.items():
            numbers[key] = size // file_bytes + 1
            size += value.numel() * value.element_size()
        by_stage = gather_objects(numbers, self._mesh.pipeline)
        # An empty shard may have the offset of another, and be written in its place.
        held = {key: state[key] for key, x in self._optimizer.state().items() if x.numel()}
        checkpoint.write_shards(held, folder, {k: n for own in by_stage for k, n in own.items()})


def _zero_loss(scores: Any, inputs: Any) -> Tensor:
    zero: Tensor = 0 * scores.logprobs.sum()
    return zero


@torch.no_grad()
def _unsharded_trial(model: LanguageModel, in_stages: bool) -> Tensor:
    """The trial's log-probs. A model that ranks could not run together is refused."""
    if not model.shares_prefixes:
        raise InputError(
            f"This {model.config.model_type} model runs unshared, one sequence at a time, so ranks "
            "could not keep in step. Set cluster.learners = 1."
        )
    outputs: list[type] = []
    with ExitStack() as hooks:
        for layer in model.layers:
            hooks.enter_context(layer.register_forward_hook(lambda *c: outputs.append(type(c[2]))))
        logprobs: Tensor = model(TRIAL, 1.0).logprobs.cpu()
    if in_stages and outputs != [Tensor] * len(model.layers):
        raise pipeline.refusal(model, "its layers hand on more than their hidden states")
    return logprobs
