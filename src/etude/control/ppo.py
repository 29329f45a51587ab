"""PPO's update. The loss's gradient is written out by hand, which is quicker than autograd."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.control.config import ControlRecipe
from etude.control.distribution import SampledActions, gaussian_kl
from etude.control.graphed import Graphed
from etude.control.networks import MLP
from etude.control.optimizer import FlatAdam
from etude.control.passes import AutogradPass, PairedMlpPass, WideMlpPass
from etude.control.policy import Policy
from etude.control.rollout import RolloutStorage
from etude.core.errors import RunError, describe
from etude.optim import devices

log = logging.getLogger(__name__)

METRICS: tuple[str, ...] = ("entropy", "update_kl", "clipped", "value_error", "explained_variance")
METRICS += ("grad_norm", "value_grad_norm", "lr")
MIN_STD = 1e-6
CACHED_ROWS = 768
"""Wide networks take about this many rows a thread at once, which stay in a CPU's cache."""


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
        self._passes = _passes_for(policy, recipe)
        self._gradients: Callable[..., tuple[Tensor, ...]] = self._loss_gradients
        self._to_compile = recipe.compile
        self._learn: Callable[..., Tensor] = self._epochs
        if recipe.cuda_graph and devices.has_graphs(policy.device):
            self._learn = Graphed(self._epochs, self.optimizer.tensors)

    def differentiate(self, batch: RolloutStorage) -> list[Tensor]:
        """Set the loss's gradient. Returns log-ratios, the entropy, value errors and outputs."""
        size, gradient = len(batch.actor), self.optimizer.gradient
        count = size // (CACHED_ROWS * torch.get_num_threads())
        if count < 2 or not isinstance(self._passes, WideMlpPass):
            return self._differentiate(batch)
        total, parts = torch.zeros_like(gradient), []
        split: list[Any] = [[None] * count if x is None else x.tensor_split(count) for x in batch]
        for columns in zip(*split, strict=True):
            share = len(columns[0]) / size
            log_ratios, entropy, *rest = self._differentiate(RolloutStorage(*columns))
            total.add_(gradient, alpha=share)
            parts.append((log_ratios, entropy.view(1) * share, *rest))
        gradient.copy_(total)
        log_ratios, entropies, *rest = map(torch.cat, zip(*parts, strict=True))
        return [log_ratios, entropies.sum(), *rest]

    def _differentiate(self, batch: RolloutStorage) -> list[Tensor]:
        critic_rows = batch.actor if batch.critic is None else batch.critic
        outputs, values, backward = self._passes(batch.actor, critic_rows)
        output_grads, value_grads, *stats = self._gradients(outputs, values.squeeze(1), batch)
        backward(output_grads, value_grads.unsqueeze(1))
        return [*stats, outputs]

    def _loss_gradients(
        self, outputs: Tensor, values: Tensor, batch: RolloutStorage
    ) -> tuple[Tensor, ...]:
        """The loss's gradients by `outputs` and by `values`, and then the loss's statistics.

        The loss is the mean of -min(r A, clip(r) A), plus `value_weight` times the mean of the
        larger of the clipped and unclipped squared errors, less `entropy_weight` times the entropy.
        """
        config, size = self._config, len(outputs)
        score = self.policy.distribution.score(
            outputs, batch.mask, SampledActions(batch.numbers, batch.choices)
        )
        log_ratios = score.logprobs - batch.logprobs
        gains = log_ratios.exp() * batch.advantages
        clipped = gains > torch.add(batch.advantages, batch.advantages.abs(), alpha=config.clip)
        output_grads = score.backward(
            gains.masked_fill_(clipped, 0) / -size, -config.entropy_weight
        )

        errors = active_errors = values - batch.returns
        if config.value_clip:
            moves = values - batch.values
            clipped_errors = errors - (moves - moves.clamp(-config.value_clip, config.value_clip))
            active_errors = errors.masked_fill(clipped_errors.abs() > errors.abs(), 0)
        return (
            output_grads,
            active_errors * (2 * config.value_weight / size),
            log_ratios,
            score.entropy,
            errors,
        )

    def update(self, batch: RolloutStorage, step: int) -> dict[str, Any]:
        """Make the recipe's epochs over a rollout. Returns the step's metrics, read back once."""
        size, device = len(batch.actor), batch.actor.device
        with torch.no_grad() if isinstance(self._passes, AutogradPass) else torch.inference_mode():
            self.optimizer.schedule(step, self._steps)
            orders = [torch.randperm(size, device=device) for _ in range(self._config.epochs)]
            weight_sum, *values = self._learn(torch.stack(orders), *batch).tolist()
        if not math.isfinite(weight_sum):
            raise RunError(
                f"The weights became NaN in step {step}, and were not saved. Lower optimizer.lr, "
                "or algorithm.reward_scale if rewards are huge."
            )
        return dict(zip((*METRICS, "action_std"), values, strict=False))

    def _epochs(self, orders: Tensor, *columns: Any) -> Tensor:
        """Learn from a rollout's rows in each of `orders`, never waiting for the device.

        Returns the sum of the new weights, the `METRICS`, and any Gaussian's deviation.
        """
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
                log_ratios, entropy, error, outputs = self.differentiate(minibatch)
                if self._adapts and stats:  # the first minibatch's KL is 0, whatever the rate
                    if minibatch.means is None or log_std is None:
                        optimizer.adapt(_kl(log_ratios))
                    else:  # exact, since an estimate from the very actions being fitted runs high
                        optimizer.adapt(gaussian_kl(minibatch.means, old_log_std, outputs, log_std))
                stats.append((log_ratios, entropy, error, self._step()))

        all_log_ratios, entropies, errors, norms = zip(*stats, strict=True)
        log_ratios = torch.cat(all_log_ratios)
        figures = [
            optimizer.weights.sum(),
            torch.stack(entropies).mean(),
            _kl(log_ratios),
            (log_ratios.expm1().abs() > config.clip).float().mean(),
            torch.cat(errors).square().mean(),
            explained,
            *torch.stack(norms).mean(0).unbind(),
            optimizer.rate,
        ]
        if log_std is not None:
            figures.append(log_std.detach().exp().mean())
        return torch.stack(figures)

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
        eager = self._gradients, self._passes
        try:
            self._gradients = torch.compile(self._loss_gradients, dynamic=False)
            if isinstance(self._passes, AutogradPass):
                networks: list[Any] = [self.policy.actor, self.policy.critic]
                networks = [torch.compile(network, dynamic=False) for network in networks]
                self._passes = AutogradPass(*networks)
            self.differentiate(batch)
        except Exception as error:  # no compiler, or a module that it cannot follow
            self._gradients, self._passes = eager
            log.warning("Going on without torch.compile: %s", describe(error).splitlines()[0])


def _passes_for(
    policy: Policy, recipe: ControlRecipe
) -> AutogradPass | PairedMlpPass | WideMlpPass:
    actor, critic = policy.actor, policy.critic
    if not (isinstance(actor, MLP) and isinstance(critic, MLP) and policy.config.hidden):
        return AutogradPass(actor, critic)
    rows = recipe.rollout.envs * recipe.rollout.length // recipe.algorithm.minibatches
    kind = WideMlpPass if actor.is_wide(rows) else PairedMlpPass
    return kind(actor, critic, policy.config.activation)


def _kl(log_ratios: Tensor) -> Tensor:
    """Schulman's k3 estimate, from log-ratios."""
    return (log_ratios.expm1() - log_ratios).mean()
