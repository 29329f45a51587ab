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
from etude.learner.context_parallel import ContextParallel
from etude.learner.local import LocalLearner, LocalShard
from etude.learner.mesh import Mesh, MeshShards
from etude.learner.packing import MicroBatch, PassResults, pack
from etude.learner.tensor_parallel import TensorParallelPlan, apply_tensor_parallel
from etude.model.backends import backend_for
from etude.model.language_model import BatchScores, LanguageModel, decoder_of
from etude.model.source import Source
from etude.optim.config import OptimizerConfig

IDLE = Datum([Branch([0, 0], [1])])
"""What a rank with no work left computes, to make the same collective calls as the others."""
TRIAL = [Branch([5, 1, 4, 2, 8, 7, 3, 6], range(1, 8)), Branch([5, 1, 4, 9, 9], [3, 4])]


class ShardedLearner(LocalLearner):
    """One FSDP2 rank. `model` is on the CPU, and goes to its device a layer at a time."""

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
        self._agree_on_token_budget()
        found = torch.from_numpy(self.forward([Datum(TRIAL)], 1.0).logprobs[0])
        tolerance = 1e-4 if self._local.dtype == torch.float32 else 0.1
        close = (found - expected).norm() <= tolerance * expected.norm()
        if not (close and (mesh.dims.tensor == 1 or self._replicated_gradients_agree())):
            raise InputError(
                f"Split over ranks, this {model.config.model_type} model does not give its own "
                "log-probs and gradient. Set cluster.tensor_parallel and context_parallel to 1."
            )

    def fit_memory(self, max_bytes: float) -> None:
        """Every rank must call this. Half is left for gathered weights and the estimate's error."""
        super().fit_memory(max_bytes / 2)
        self._agree_on_token_budget()

    def _agree_on_token_budget(self) -> None:
        if self._config.micro_batch_tokens is None:
            smallest = self._mesh.agree(self.token_budget, dist.ReduceOp.MIN)
            self.token_budget = smallest * self._mesh.dims.context

    def _activation_bytes(self) -> float:
        """Estimate it and do not measure, since a pass makes calls that all ranks must join."""
        return memory.activation_bytes(self.model, self._local.dtype.itemsize)

    def _replicated_gradients_agree(self) -> bool:
        """Whether tensor-parallel ranks find the same gradient for the parameters left whole.

        A plan may leave out a parameter of whose gradient each rank finds only a term.
        """
        if not any(parameter.requires_grad for parameter in self._sharded.values()):
            return True
        self.forward_backward([Datum(TRIAL)], 1.0, lambda scores, _: scores.logprobs.sum())
        group = self._mesh.tensor
        differs = False
        for name, parameter in self._sharded.items():
            planned = name in self._tp_plan.split or name in self._tp_plan.summed
            if isinstance(parameter.grad, DTensor) and not planned:
                gradient = parameter.grad.to_local()
                mean = gradient / group.size()
                dist.all_reduce(mean, group=group)
                if (gradient - mean).norm() > 0.1 * mean.norm() + 1e-6:
                    differs = True
            parameter.grad = None
        return not self._mesh.agree(int(differs), dist.ReduceOp.MAX)

    def step(self, lr: float) -> float:
        group = self._mesh.tensor
        for name, parameter in self._sharded.items():
            if isinstance(parameter.grad, DTensor):
                gradient, parameter.grad = parameter.grad.to_local(), None
                if group.size() > 1 and name not in self._tp_plan.split:
                    # Whole copies are averaged too, or a GPU's rounding would let them drift apart.
                    dist.all_reduce(gradient, group=group)
                    if name not in self._tp_plan.summed:
                        gradient /= group.size()
                self._local.parameters[name].grad = gradient
        return super().step(lr)

    def _prepare_model(self, keep_reference: bool) -> LocalShard:
        model, mesh = self.model, self._mesh
        meta_net = _meta_net(model)
        hidden_matrices = model.hidden_matrices()
        dtype = model.head.weight.dtype
        reference = model.inference_model() if keep_reference else None
        if reference is not None:
            _shard(reference, mesh)
        self._tp_plan = _shard(model, mesh)
        self._sharded = {
            k: p for k, p in model.checkpoint_parameters().items() if isinstance(p, DTensor)
        }
        parameters = model.checkpoint_parameters() | {
            name: nn.Parameter(p.to_local().detach(), p.requires_grad)
            for name, p in self._sharded.items()
        }
        shards = MeshShards(
            mesh, {k: len(p) for k, p in self._sharded.items()}, self._tp_plan.split
        )
        return LocalShard(parameters, shards, reference, meta_net, hidden_matrices, dtype)

    def _run_pass(
        self, model: LanguageModel, data: Sequence[Datum], temperature: float, loss: Loss | None
    ) -> ForwardOutput:
        root: Any = model
        has_values = model.value_head is not None
        results = PassResults(data, has_values)
        idle = PassResults([IDLE], has_values)
        # Largest first, since the ranks wait for each other in every round.
        batches = sorted(
            pack(data, self.token_budget, True, self._recompute_factor), key=lambda b: -b.tokens
        )
        rounds = self._mesh.agree(len(batches), dist.ReduceOp.MAX)
        for i in range(rounds):
            root.set_requires_all_reduce(i == rounds - 1)  # replicas need only the sum
            if i < len(batches):
                self._run_micro_batch(model, batches[i], temperature, loss, results)
            else:
                idle_loss = None if loss is None else _zero_loss
                self._run_micro_batch(model, MicroBatch([0], 1), temperature, idle_loss, idle)
        root.reshard()  # after a pass with no gradient, the root has kept its whole weights
        return results.fetch()

    def _backward(self, total: Tensor, scored: BatchScores) -> None:
        """FSDP reduces the gradients that there are, so every rank must have the same ones."""
        outputs = [scored.logprobs, *([] if scored.values is None else [scored.values])]
        (total + 0 * torch.cat(outputs).sum()).backward()


def _zero_loss(scores: Any, inputs: Any) -> Tensor:
    zero: Tensor = 0 * scores.logprobs.sum()
    return zero


def _check(model: LanguageModel, mesh: Mesh) -> None:
    dims = mesh.dims
    heads = getattr(model.config, "num_attention_heads", 0)
    if not model.shares_prefixes and dims.ranks > 1:
        raise InputError(
            f"This {model.config.model_type} model runs unshared, one sequence at a time, so ranks "
            "could not keep in step. Set cluster.learners = 1."
        )
    if dims.context * dims.tensor > heads:
        raise InputError(
            f"cluster.context_parallel x tensor_parallel is over the model's {heads} heads."
        )


def _language_parameters(model: LanguageModel) -> set[nn.Parameter]:
    """The parameters to shard. An image encoder is frozen, and runs only on some ranks."""
    modules = [decoder_of(model.net), model.net.get_output_embeddings(), model.value_head]
    return {p for module in modules if module is not None for p in module.parameters()}


def _meta_net(model: LanguageModel) -> Any:
    """The unsharded network without its weights, which transformers can save."""
    language = _language_parameters(model)
    memo = {
        id(p): nn.Parameter(p.to("meta"), False) if p in language else p for p in model.parameters()
    }
    return copy.deepcopy(model.net, memo)


def _shard(model: LanguageModel, mesh: Mesh) -> TensorParallelPlan:
    """Apply tensor and context parallelism to the model, and then FSDP."""
    dtype = model.head.weight.dtype
    tp_plan = apply_tensor_parallel(model, mesh.tensor)
    language = _language_parameters(model)
    if model.backend.device != mesh.device:
        model.backend = backend_for(mesh.device, compiles=False)
        model.backend.choose_kernels(model, dtype)
    if mesh.dims.context > 1:
        model.context_parallel = ContextParallel(mesh.context)
    # Casting inputs would round rotary tables and the like, which the sampler keeps exact.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    ignored = set(model.parameters()) - language
    for unit in (*model.layers, model):
        for p in unit.parameters():
            if not isinstance(p, DTensor):  # what is trained is its own fp32 master
                stored_dtype = torch.float32 if p.requires_grad else dtype
                p.data = p.data.to(
                    mesh.device, stored_dtype, copy=True, memory_format=torch.contiguous_format
                )
        fully_shard(unit, mesh=mesh.fsdp, mp_policy=precision, ignored_params=ignored)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # a batch's loss is a sum, and not a mean
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return tp_plan
