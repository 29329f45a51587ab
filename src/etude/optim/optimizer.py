"""AdamW and Muon over fp32 master weights, with clipping and a guard for non-finite gradients."""

import math
from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from etude.core.errors import RunError
from etude.optim.config import OptimizerConfig
from etude.optim.muon import Muon


class Optimizer:
    """An fp32 parameter is its own master. Any other has an fp32 copy that gathers its gradient."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: OptimizerConfig,
        hidden: Collection[str] = (),
        scales: Mapping[str, float] | None = None,
    ) -> None:
        """`hidden` names the matrices that Muon may take. `scales` multiplies some rates."""
        self._parameters = dict(parameters)
        self._max_norm = config.max_grad_norm
        self.masters: dict[str, Tensor] = dict(parameters)
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self.masters[name] = master = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_gather, master))
        hidden = hidden if config.name == "muon" else ()
        self._muon = Muon((self.masters[name] for name in hidden), config.weight_decay)
        groups: dict[tuple[float, float], list[Tensor]] = {(0.0, 1.0): []}
        for name, master in self.masters.items():
            if master not in self._muon.state:
                decay = config.weight_decay if master.ndim > 1 else 0.0
                groups.setdefault((decay, (scales or {}).get(name, 1.0)), []).append(master)
        self._adamw = torch.optim.AdamW(
            [{"params": v, "weight_decay": d, "scale": scale} for (d, scale), v in groups.items()],
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            fused=True,
        )
        # Made now, not in the first step, where they would settle in the gaps that activations
        # leave and make the heap grow again in the second.
        for master in (master for group in groups.values() for master in group):
            self._adamw.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    def step(self, lr: float) -> float:
        """Apply and clear the gradient. Returns its norm before clipping."""
        gradients = [m.grad for m in self.masters.values() if m.grad is not None]
        norm = _norm(gradients)
        if not math.isfinite(norm):
            self._clear()
            raise RunError(
                "The gradient is not finite. It was not applied, and any checkpoint is whole. "
                "Try a lower optimizer.lr, smaller rewards or model.dtype = 'float32'."
            )
        if 0 < self._max_norm < norm:
            for gradient in gradients:
                gradient.mul_(self._max_norm / norm)
        for group in self._adamw.param_groups:
            group["lr"] = lr * group["scale"]
        self._adamw.step()
        self._muon.step(lr)
        self._clear()
        self._publish()
        return norm

    def state(self) -> dict[str, Tensor]:
        """The moments and step counts, as `PARAMETER/FIELD`."""
        return {
            f"{name}/{field}": value
            for name, master in self.masters.items()
            for field, value in (self._muon.state.get(master) or self._adamw.state[master]).items()
        }

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self._publish()
        for key, value in self.state().items():
            value.copy_(state[key])

    def _clear(self) -> None:
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def _publish(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])


def _gather(master: Tensor, parameter: Tensor) -> None:
    """Move a micro-batch's gradient to the master, so that the sum is taken in fp32."""
    if parameter.grad is not None:
        gradient, parameter.grad = parameter.grad, None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)


def _norm(gradients: list[Tensor]) -> float:
    # A dot product is several times faster than `vector_norm` on a CPU.
    squares = [torch.dot(flat, flat) for flat in (g.reshape(-1) for g in gradients)]
    return math.sqrt(torch.stack(squares).sum().item()) if squares else 0.0
