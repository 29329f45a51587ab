"""AdamW and Muon over fp32 master weights, with clipping and a guard for non-finite gradients."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from etude.core.errors import RunError
from etude.optim import devices
from etude.optim.config import OptimizerConfig
from etude.optim.muon import Muon
from etude.optim.shards import Shards


class Optimizer:
    """An fp32 parameter is its own master. Any other has an fp32 copy that gathers its gradient."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: OptimizerConfig,
        hidden: Collection[str] = (),
        scales: Mapping[str, float] | None = None,
        shards: Shards | None = None,
    ) -> None:
        """`hidden` names the matrices that Muon may take. `scales` multiplies some rates."""
        self._parameters = dict(parameters)
        self._max_norm, self._shards = config.max_grad_norm, shards or Shards()
        self.masters: dict[str, Tensor] = dict(parameters)
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self.masters[name] = master = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_gather, master))
        hidden = hidden if config.name == "muon" else ()
        self._muon = Muon({k: self.masters[k] for k in hidden}, config.weight_decay, shards)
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

    def tune(self, config: OptimizerConfig) -> None:
        """New settings for AdamW, where every parameter is a matrix."""
        self._max_norm = config.max_grad_norm
        for group in self._adamw.param_groups:
            group["betas"], group["eps"] = (config.beta1, config.beta2), config.eps
            group["weight_decay"] = config.weight_decay

    def step(self, lr: float) -> float:
        """Apply and clear the gradient. Returns its norm before clipping."""
        gradients = {name: m.grad for name, m in self.masters.items() if m.grad is not None}
        squares = devices.squared_norms(list(gradients.values()))
        norm = math.sqrt(self._shards.total(dict(zip(gradients, squares, strict=True))))
        if not math.isfinite(norm):
            self._clear()
            raise RunError(
                "The gradient is not finite. It was not applied, and any checkpoint is whole. "
                "Try a lower optimizer.lr, smaller rewards or model.dtype = 'float32'."
            )
        if 0 < self._max_norm < norm:
            torch._foreach_mul_(list(gradients.values()), self._max_norm / norm)
        for group in self._adamw.param_groups:
            group["lr"] = lr * group["scale"]
        self._move_state(lambda master: master.device)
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

    def whole_state(self) -> Iterator[tuple[str, Tensor]]:
        for key, value in self.state().items():
            yield key, self._shards.whole(key.rpartition("/")[0], value) if value.ndim else value

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor], state: Iterable[tuple[str, Tensor]]) -> None:
        """From whole tensors."""
        for name, master in self.masters.items():
            master.copy_(self._shards.part(name, weights[name]))
        self._publish()
        own = self.state()
        for key, value in state:
            own.pop(key).copy_(
                self._shards.part(key.rpartition("/")[0], value) if value.ndim else value
            )
        for key in own:
            raise RunError(f"The checkpoint is damaged: its optimiser has no {key}.")

    def sleep(self) -> None:
        """Keep the moments in the host's memory until the next step."""
        self._move_state(lambda _: torch.device("cpu"))
        devices.release_memory()

    def _move_state(self, place: Callable[[Tensor], torch.device]) -> None:
        for master, state in (*self._adamw.state.items(), *self._muon.state.items()):
            state.update({field: value.to(place(master)) for field, value in state.items()})

    def _clear(self) -> None:
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def _publish(self) -> None:
        narrow = {k: p for k, p in self._parameters.items() if p is not self.masters[k]}
        if narrow:
            torch._foreach_copy_(list(narrow.values()), [self.masters[name] for name in narrow])


def _gather(master: Tensor, parameter: Tensor) -> None:
    """Move a micro-batch's gradient to the master, so that the sum is taken in fp32."""
    if parameter.grad is not None:
        gradient, parameter.grad = parameter.grad, None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
