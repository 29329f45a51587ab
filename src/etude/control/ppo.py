"""PPO's update. The loss's gradient is written out by hand, which is quicker than autograd."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.control.config import ControlRecipe
from etude.control.distribution import SampledActions, gaussian_kl
from etude.control.graphed import Figures, Graphed
from etude.control.networks import MLP
from etude.control.optimizer import FlatAdam
from etude.control.passes import AutogradPass, Loss, PairedMlpPass, WideMlpPass
from etude.control.policy import Policy
from etude.control.rollout import RolloutStorage
from etude.core.errors import RunError, describe
from etude.optim import devices

log = logging.getLogger(__name__)

MIN_STD = 1e-6


class PPO:
    """Trains a policy on one rollout at a time."""

    def __init__(self, policy: Policy, recipe: ControlRecipe) -> None:
        self.policy, self._config, self._steps = policy, recipe.algorithm, recipe.steps
        self._adapts = recipe.optimizer.schedule == "adaptive"
        self._moves_std = recipe.optimizer.std_space == "linear"
        trained = [p for p in policy.parameters() if p.requires_grad]
        critic = {id(p) for p in policy.critic.parameters()}
        actor_group = [p for p in trained if id(p) not in critic]
        critic_group = [p for p in trained if id(p) in critic]
        self.optimizer = FlatAdam([actor_group, critic_group], recipe.optimizer)
        self._passes = _passes_for(policy, recipe, self.optimizer)
        self._losses: list[Loss] = [self._policy_loss, self._value_loss]
        self._to_compile = recipe.compile
        self._learn: Callable[..., Figures] = self._epochs
        if recipe.cuda_graph and devices.has_graphs(policy.device):
            self._learn = Graphed(self._epochs, self.optimizer.tensors)

    def differentiate(self, batch: RolloutStorage) -> list[Tensor]:
        """Set the loss's gradient. Returns log-ratios, entropies, outputs and value errors."""
        return self._passes(batch, self._losses)

    def _policy_loss(self, outputs: Tensor, batch: RolloutStorage) -> tuple[Tensor, ...]:
        """The gradient of the mean of -min(r A, clip(r) A) less `entropy_weight` x the entropy."""
        config, size = self._config, len(outputs)
        score = self.policy.distribution.score(
            outputs, batch.mask, SampledActions(batch.numbers, batch.choices)
        )
        log_ratios = score.logprobs - batch.logprobs
        gains = log_ratios.exp() * batch.advantages
        clipped = gains > torch.add(batch.advantages, batch.advantages.abs(), alpha=config.clip)
        grad = score.backward(gains.masked_fill_(clipped, 0) / -size, -config.entropy_weight)
        return grad, log_ratios, score.entropy.expand(size), outputs

    def _value_loss(self, outputs: Tensor, batch: RolloutStorage) -> tuple[Tensor, ...]:
        """The gradient of `value_weight` x the mean of the larger squared error, clipped or not."""
        config, values = self._config, outputs.squeeze(1)
        errors = active_errors = values - batch.returns
        if config.value_clip:
            moves = values - batch.values
            clipped_errors = errors - (moves - moves.clamp(-config.value_clip, config.value_clip))
            active_errors = errors.masked_fill(clipped_errors.abs() > errors.abs(), 0)
        return active_errors.unsqueeze(1) * (2 * config.value_weight / len(values)), errors

    def update(self, batch: RolloutStorage, step: int) -> dict[str, Any]:
        """Make the recipe's epochs over a rollout. Returns the step's metrics, read back once."""
        size, device = len(batch.actor), batch.actor.device
        with torch.no_grad() if isinstance(self._passes, AutogradPass) else torch.inference_mode():
            self.optimizer.schedule(step, self._steps)
            orders = [torch.randperm(size, device=device) for _ in range(self._config.epochs)]
            figures = self._learn(torch.stack(orders), *batch)
            row = dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
        if not math.isfinite(row.pop("weight_sum")):
            raise RunError(
                f"The weights became NaN in step {step}, and were not saved. Lower optimizer.lr, "
                "or algorithm.reward_scale if rewards are huge."
            )
        return row

    def _epochs(self, orders: Tensor, *columns: Any) -> Figures:
        """Learn from a rollout's rows in each of `orders`, never waiting for the device."""
        config, optimizer, batch = self._config, self.optimizer, RolloutStorage(*columns)
        advantages = batch.advantages
        explained = 1 - advantages.var(correction=0) / batch.returns.var(correction=0)
        if len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        batch = batch._replace(advantages=advantages)
        log_std = self.policy.distribution.log_std
        old_log_std: Any = None if log_std is None else log_std.clone()
        stats: list[tuple[Tensor, ...]] = []
        for order in orders.unbind():
            for rows in order.tensor_split(config.minibatches):
                picked = (None if x is None else x.index_select(0, rows) for x in batch)
                minibatch = RolloutStorage(*picked)  # type: ignore[arg-type]
                if self._to_compile:
                    self._compile(minibatch)
                log_ratios, entropy, outputs, error = self.differentiate(minibatch)
                if self._adapts and stats:  # the first minibatch's KL is 0, whatever the rate
                    if minibatch.means is None or log_std is None:
                        optimizer.adapt(_kl(log_ratios))
                    else:  # exact, since an estimate from the very actions being fitted runs high
                        optimizer.adapt(gaussian_kl(minibatch.means, old_log_std, outputs, log_std))
                stats.append((log_ratios, entropy, error, self._step()))

        all_log_ratios, entropies, errors, norms = zip(*stats, strict=True)
        log_ratios = torch.cat(all_log_ratios)
        grad_norm, value_grad_norm = torch.stack(norms).mean(0).unbind()
        figures = {
            "weight_sum": optimizer.weights.sum(),
            "entropy": torch.cat(entropies).mean(),
            "update_kl": _kl(log_ratios),
            "clipped": (log_ratios.expm1().abs() > config.clip).float().mean(),
            "value_error": torch.cat(errors).square().mean(),
            "explained_variance": explained,
            "grad_norm": grad_norm,
            "value_grad_norm": value_grad_norm,
            "lr": optimizer.rate.clone(),
        }
        if log_std is not None:
            figures["action_std"] = log_std.detach().exp().mean()
        return figures

    def _step(self) -> Tensor:
        """Adam's step. To move the deviation itself, that takes its logarithm's place meanwhile."""
        log_std = self.policy.distribution.log_std
        if not self._moves_std or log_std is None or log_std.grad is None:
            return self.optimizer.step()
        log_std.grad.div_(log_std.exp_())
        norms = self.optimizer.step()
        log_std.clamp_min_(MIN_STD).log_()
        return norms

    def _compile(self, batch: RolloutStorage) -> None:
        """Compile the loss, and a user's own networks. An MLP gains nothing by it."""
        self._to_compile = False
        eager = self._losses, self._passes
        try:
            self._losses = [torch.compile(loss, dynamic=False) for loss in self._losses]
            if isinstance(self._passes, AutogradPass):
                networks: list[Any] = [self.policy.actor, self.policy.critic]
                networks = [torch.compile(network, dynamic=False) for network in networks]
                self._passes = AutogradPass(*networks)
            self.differentiate(batch)
        except Exception as error:  # no compiler, or a module that it cannot follow
            self._losses, self._passes = eager
            log.warning("Going on without torch.compile: %s", describe(error).splitlines()[0])


def _passes_for(
    policy: Policy, recipe: ControlRecipe, optimizer: FlatAdam
) -> AutogradPass | PairedMlpPass | WideMlpPass:
    actor, critic = policy.actor, policy.critic
    if not (isinstance(actor, MLP) and isinstance(critic, MLP) and policy.config.hidden):
        return AutogradPass(actor, critic)
    rows = recipe.rollout.envs * recipe.rollout.length // recipe.algorithm.minibatches
    if actor.is_wide(rows):
        return WideMlpPass(actor, critic, policy.config.activation, optimizer.groups)
    return PairedMlpPass(actor, critic, policy.config.activation)


def _kl(log_ratios: Tensor) -> Tensor:
    """Schulman's k3 estimate, from log-ratios."""
    return (log_ratios.expm1() - log_ratios).mean()
