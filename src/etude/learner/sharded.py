"""One rank of a learner that FSDP2 shards. Each is given its own share of a batch, or none."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from etude.core.engines import Branch, Datum, ForwardOutput, Loss
from etude.core.errors import InputError
from etude.learner import memory
from etude.learner.config import LearnerConfig
from etude.learner.context_parallel import ContextSplit
from etude.learner.local import LocalLearner, LocalShard
from etude.learner.mesh import Mesh, MeshShards
from etude.learner.packing import MicroBatch, pack
from etude.learner.tensor_parallel import TensorParallelPlan, cut_tensors
from etude.learner.transfers import PassResults
from etude.model.backends import backend_for
from etude.model.language_model import LanguageModel, Scored, body_of
from etude.model.source import Source
from etude.optim.config import OptimizerConfig

IDLE = Datum([Branch([0, 0], [1])])
"""What a rank with no work left computes, to make the same collective calls as the others."""
TRIAL = [Branch([5, 1, 4, 2, 8, 7, 3, 6], range(1, 8)), Branch([5, 1, 4, 9, 9], [3, 4])]


class ShardedLearner(LocalLearner):
    """`model` is on the CPU, and goes to the mesh's device a layer at a time."""

    def __init__(
        self,
        model: LanguageModel,
        source: Source,
        config: LearnerConfig,
        optimizer: OptimizerConfig,
        keep_reference: bool,
        mesh: Mesh,
    ) -> None:
        _check(model, mesh)
        self._mesh = mesh
        with torch.no_grad():
            expected = model(TRIAL, 1.0).logprobs
        super().__init__(model, source, config, optimizer, keep_reference)
        self._agree_on_budget()
        found = torch.from_numpy(self.forward([Datum(TRIAL)], 1.0).logprobs[0])
        tolerance = 1e-4 if self._held.dtype == torch.float32 else 0.1
        close = (found - expected).norm() <= tolerance * expected.norm()
        if not (close and (mesh.layout.tensor == 1 or self._copies_agree())):
            raise InputError(
                f"Split over ranks, this {model.config.model_type} model does not give its own "
                "log-probs and gradient. Set cluster.tensor_parallel and context_parallel to 1."
            )

    def fit_memory(self, room: float) -> None:
        """Every rank must call it. Half is left to gathered weights and the estimate's error."""
        super().fit_memory(room / 2)
        self._agree_on_budget()

    def _agree_on_budget(self) -> None:
        if self._config.micro_batch_tokens is None:
            least = self._mesh.agree(self.budget, dist.ReduceOp.MIN)
            self.budget = least * self._mesh.layout.context

    def _find_token_bytes(self) -> float:
        """It is not measured, since a pass makes calls that all ranks must join."""
        return memory.estimate_token_bytes(self.model, self._held.dtype)

    def _copies_agree(self) -> bool:
        """A plan may leave out a parameter of whose gradient each rank finds only a term."""
        if not any(parameter.requires_grad for parameter in self._sharded.values()):
            return True
        self.forward_backward([Datum(TRIAL)], 1.0, lambda scores, _: scores.logprobs.sum())
        group, differs = self._mesh.tensor, False
        for name, parameter in self._sharded.items():
            planned = name in self._cuts.split or name in self._cuts.summed
            if isinstance(parameter.grad, DTensor) and not planned:
                own = parameter.grad.to_local()
                dist.all_reduce(mean := own / group.size(), group=group)
                differs |= bool((own - mean).norm() > 0.1 * mean.norm() + 1e-6)
            parameter.grad = None
        return not self._mesh.agree(int(differs), dist.ReduceOp.MAX)

    def step(self, lr: float) -> float:
        group = self._mesh.tensor
        for name, parameter in self._sharded.items():
            if isinstance(parameter.grad, DTensor):
                gradient, parameter.grad = parameter.grad.to_local(), None
                if group.size() > 1 and name not in self._cuts.split:
                    # Whole copies are averaged too, or a GPU's rounding would let them drift apart.
                    dist.all_reduce(gradient, group=group)
                    gradient /= 1 if name in self._cuts.summed else group.size()
                self._held.parts[name].grad = gradient
        return super().step(lr)

    def _hold(self, keep_reference: bool) -> LocalShard:
        model, mesh = self.model, self._mesh
        meta_model, hidden, dtype = (
            _outline(model),
            model.hidden_matrices(),
            model.head.weight.dtype,
        )
        reference = model.inference_model() if keep_reference else None
        if reference is not None:
            _shard(reference, mesh)
        self._cuts = _shard(model, mesh)
        self._sharded = {k: p for k, p in model.named().items() if isinstance(p, DTensor)}
        parts = model.named() | {
            name: nn.Parameter(p.to_local().detach(), p.requires_grad)
            for name, p in self._sharded.items()
        }
        shards = MeshShards(mesh, {k: len(p) for k, p in self._sharded.items()}, self._cuts.split)
        return LocalShard(parts, shards, reference, meta_model, hidden, dtype)

    def _pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> ForwardOutput:
        root: Any = model
        results, idle = (PassResults(own, model.value_head is not None) for own in (data, [IDLE]))
        # Largest first, since the ranks wait for each other in every round.
        batches = sorted(
            pack(data, self.budget, True, self._recompute_factor), key=lambda b: -b.tokens
        )
        rounds = self._mesh.agree(len(batches), dist.ReduceOp.MAX)
        for i in range(rounds):
            root.set_requires_all_reduce(i == rounds - 1)  # replicas need only the sum
            if i < len(batches):
                self._micro_batch(model, batches[i], temperature, loss, results)
            else:
                nothing = None if loss is None else _nothing
                self._micro_batch(model, MicroBatch([0], 1), temperature, nothing, idle)
        root.reshard()  # after a pass with no gradient, the root has kept its whole weights
        return results.fetch()

    def _backward(self, total: Tensor, scored: Scored) -> None:
        """FSDP reduces the gradients that there are, so every rank must have the same ones."""
        outputs = [scored.logprobs, *([] if scored.values is None else [scored.values])]
        (total + 0 * torch.cat(outputs).sum()).backward()


def _nothing(scores: Any, inputs: Any) -> Tensor:
    nothing: Tensor = 0 * scores.logprobs.sum()
    return nothing


def _check(model: LanguageModel, mesh: Mesh) -> None:
    layout, heads = mesh.layout, getattr(model.config, "num_attention_heads", 0)
    if not model.shares and layout.ranks > 1:
        raise InputError(
            f"This {model.config.model_type} model runs unshared, one sequence at a time, so ranks "
            "could not keep in step. Set cluster.learners = 1."
        )
    if layout.context * layout.tensor > heads:
        raise InputError(
            f"cluster.context_parallel x tensor_parallel is over the model's {heads} heads."
        )


def _language(model: LanguageModel) -> set[nn.Parameter]:
    """Not an image encoder's: it is frozen, and runs only on the ranks that have an image."""
    modules = [body_of(model.net), model.net.get_output_embeddings(), model.value_head]
    return {p for module in modules if module is not None for p in module.parameters()}


def _outline(model: LanguageModel) -> Any:
    """The unsharded network without its weights, which transformers can save."""
    language = _language(model)
    memo = {
        id(p): nn.Parameter(p.to("meta"), False) if p in language else p for p in model.parameters()
    }
    return copy.deepcopy(model.net, memo)


def _shard(model: LanguageModel, mesh: Mesh) -> TensorParallelPlan:
    dtype, cuts, language = (
        model.head.weight.dtype,
        cut_tensors(model, mesh.tensor),
        _language(model),
    )
    if model.backend.device != mesh.device:
        model.backend = backend_for(mesh.device, compiles=False)
        model.backend.choose_kernels(model, dtype)
    if mesh.layout.context > 1:
        model.split = ContextSplit(mesh.context)
    # Casting inputs would round rotary tables and the like, which the sampler keeps exact.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    others = set(model.parameters()) - language
    for unit in (*model.layers, model):
        for p in unit.parameters():
            if not isinstance(p, DTensor):  # what is trained is its own fp32 master
                kept = torch.float32 if p.requires_grad else dtype
                p.data = p.data.to(
                    mesh.device, kept, copy=True, memory_format=torch.contiguous_format
                )
        fully_shard(unit, mesh=mesh.fsdp, mp_policy=precision, ignored_params=others)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # a batch's loss is a sum, and not a mean
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return cuts
