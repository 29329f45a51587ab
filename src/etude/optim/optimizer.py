"""AdamW and Muon over fp32 master weights, with clipping and a guard for non-finite gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from etude.core.errors import RunError
from etude.optim import devices, torch_private
from etude.optim.config import OptimizerConfig

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_ROUNDS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's: five rounds bring each singular value to between 0.7 and 1.2."""
ADAMW_RMS = 0.2
"""Muon's updates are scaled to the size of AdamW's (Liu et al., 2025), so one `lr` serves both."""


class Shards:
    """What an optimiser needs to know of whole parameters, when it may hold only shards of them.

    In this base class the process holds everything. Over several ranks, all of them must make
    each call together.
    """

    def transform(self, function: Callable[[Tensor], Tensor], shards: Mapping[str, Tensor]) -> None:
        """Replace each shard with its part of `function(whole)`, which maps stacks of matrices."""
        for shard in shards.values():
            shard.copy_(function(shard))

    def sum(self, values: Mapping[str, Tensor]) -> float:
        """The sum, over all ranks, of one scalar for each shard of each parameter."""
        return torch.stack(list(values.values())).sum().item() if values else 0.0


class Optimizer:
    """Updates named parameters by AdamW, and with `name = "muon"` the hidden matrices by Muon.

    An fp32 parameter is its own master. Any other has an fp32 copy that accumulates its gradient.
    `lr_scales` multiplies the learning rate of the parameters that it names.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: OptimizerConfig,
        hidden_matrices: Collection[str] = (),
        lr_scales: Mapping[str, float] | None = None,
        shards: Shards | None = None,
    ) -> None:
        self.config = config
        """May be replaced between steps, except for its `name`."""
        self._parameters = dict(parameters)
        self._lr_scales = lr_scales or {}
        self._shards = shards or Shards()
        self._muon_names = set(hidden_matrices) if config.name == "muon" else set()
        self.masters: dict[str, Tensor] = dict(parameters)
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self.masters[name] = master = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_accumulate, master))
        # Made now and not in the first step, where they would settle in the gaps that activations
        # leave, and make the heap grow again in the second.
        self._state = {name: self._initial_state(name) for name in self.masters}

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply and clear the gradient. Returns its norm before clipping."""
        # An embedding's gradient is sparse, if no output head has added to it.
        gradients = {k: m.grad.to_dense() for k, m in self.masters.items() if m.grad is not None}
        squares = devices.squared_norms(list(gradients.values()))
        norm = math.sqrt(self._shards.sum(dict(zip(gradients, squares, strict=True))))
        if not math.isfinite(norm):
            self._zero_grad()
            raise RunError(
                "The gradient is not finite. It was not applied, and any checkpoint is whole. "
                "Try a lower optimizer.lr, smaller rewards or model.dtype = 'float32'."
            )
        if gradients and 0 < self.config.max_grad_norm < norm:  # a pipeline stage may train nothing
            torch_private.foreach_scale(list(gradients.values()), self.config.max_grad_norm / norm)
        self.wake()
        self._adamw_step({k: g for k, g in gradients.items() if k not in self._muon_names}, lr)
        self._muon_step({k: g for k, g in gradients.items() if k in self._muon_names}, lr)
        self._zero_grad()
        self._copy_masters_to_parameters()
        return norm

    def state(self) -> dict[str, Tensor]:
        """This process's moments and step counts, as `PARAMETER/FIELD`."""
        return {
            f"{name}/{field}": value
            for name, fields in self._state.items()
            for field, value in fields.items()
        }

    @torch.no_grad()
    def load_weights(self, read: Callable[[str], Tensor]) -> None:
        """Set each parameter, and its master, to what `read` gives for its name."""
        for name, master in self.masters.items():
            master.copy_(read(name))
        self._copy_masters_to_parameters()

    def restore(self, weights: Mapping[str, Tensor], state: Iterable[tuple[str, Tensor]]) -> None:
        """Load the weights and the optimiser's state."""
        self.load_weights(weights.__getitem__)
        missing = self.state()
        for key, value in state:
            missing.pop(key).copy_(value)
        if missing:
            first = next(iter(missing))
            raise RunError(f"The checkpoint is damaged: its optimiser has no {first}.")

    def sleep(self) -> None:
        """Offload the moments to the host's memory until the next step."""
        self._move_state(torch.device("cpu"))
        devices.release_memory()

    def wake(self) -> None:
        self._move_state()

    def _initial_state(self, name: str) -> dict[str, Tensor]:
        master = self.masters[name]
        if name in self._muon_names:
            return {"momentum": torch.zeros_like(master)}
        return {
            "step": master.new_zeros(()),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }

    def _adamw_step(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        config = self.config
        groups = defaultdict(list)
        for name in gradients:
            weight_decay = config.weight_decay if self.masters[name].ndim > 1 else 0.0
            groups[weight_decay, self._lr_scales.get(name, 1.0)].append(name)
        for (weight_decay, lr_scale), names in groups.items():
            adamw(
                params=[self.masters[name] for name in names],
                grads=[gradients[name] for name in names],
                exp_avgs=[self._state[name]["exp_avg"] for name in names],
                exp_avg_sqs=[self._state[name]["exp_avg_sq"] for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._state[name]["step"] for name in names],
                fused=True,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr * lr_scale,
                weight_decay=weight_decay,
                eps=config.eps,
                maximize=False,
            )

    def _muon_step(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        """Muon: Nesterov momentum, made orthogonal before it is applied.

        torch's takes only 2-D weights and iterates in bfloat16, which most CPUs emulate slowly.
        """
        for name, gradient in gradients.items():
            momentum = self._state[name]["momentum"].lerp_(gradient, 1 - MUON_MOMENTUM)
            gradient.lerp_(momentum, MUON_MOMENTUM)
        self._shards.transform(_muon_update, gradients)
        for name, update in gradients.items():
            self.masters[name].mul_(1 - lr * self.config.weight_decay).sub_(update, alpha=lr)

    def _move_state(self, device: torch.device | None = None) -> None:
        """Move the state to `device`, or by default to where each master is."""
        for name, fields in self._state.items():
            for field, value in fields.items():
                fields[field] = value.to(device or self.masters[name].device)

    def _zero_grad(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def _copy_masters_to_parameters(self) -> None:
        copies = {k: p for k, p in self._parameters.items() if p is not self.masters[k]}
        if copies:
            torch_private.foreach_copy(list(copies.values()), [self.masters[k] for k in copies])


def _muon_update(direction: Tensor) -> Tensor:
    return orthogonalised(direction).mul_(ADAMW_RMS * math.sqrt(max(direction.shape[-2:])))


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix of a stack, made nearly orthogonal by Newton-Schulz iteration."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    x = x.reshape(-1, *x.shape[-2:]).to(devices.fast_dtype(x))
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(matrices.shape).to(matrices.dtype)


def _accumulate(master: Tensor, parameter: Tensor) -> None:
    """Move a micro-batch's gradient to the master, so that the sum is taken in fp32."""
    if parameter.grad is not None:
        gradient = parameter.grad
        parameter.grad = None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
