"""PPO's update. The loss's gradient is written out by hand, which is quicker than autograd."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.control.config import ControlRecipe
from etude.control.distribution import SampledActions
from etude.control.networks import MLP
from etude.control.optimizer import FlatAdam
from etude.control.passes import AutogradPass, PairedMlpPass
from etude.control.policy import Policy
from etude.control.rollout import RolloutStorage
from etude.core.errors import RunError, describe

log = logging.getLogger(__name__)


class PPO:
    """Trains a policy on one rollout at a time."""

    def __init__(self, policy: Policy, recipe: ControlRecipe) -> None:
        self.policy, self._config, self._steps = policy, recipe.algorithm, recipe.steps
        self._adapts = recipe.optimizer.schedule == "adaptive"
        trained = [p for p in policy.parameters() if p.requires_grad]
        critic = {id(p) for p in policy.critic.parameters()}
        actor_group = [p for p in trained if id(p) not in critic]
        critic_group = [p for p in trained if id(p) in critic]
        self.optimizer = FlatAdam([actor_group, critic_group], recipe.optimizer)
        self._passes: PairedMlpPass | AutogradPass = AutogradPass(policy.actor, policy.critic)
        if (
            isinstance(policy.actor, MLP)
            and isinstance(policy.critic, MLP)
            and policy.config.hidden
        ):
            self._passes = PairedMlpPass(policy.actor, policy.critic, policy.config.activation)
        self._gradients: Callable[..., tuple[Tensor, ...]] = self._loss_gradients
        self._to_compile = recipe.compile

    def differentiate(self, batch: RolloutStorage) -> list[Tensor]:
        """Set the loss's gradient. Returns each log-ratio, the entropy and each value's error."""
        critic_rows = batch.actor if batch.critic is None else batch.critic
        outputs, values, backward = self._passes(batch.actor, critic_rows)
        output_grads, value_grads, *stats = self._gradients(outputs, values.squeeze(1), batch)
        backward(output_grads, value_grads.unsqueeze(1))
        return stats

    def _loss_gradients(
        self, outputs: Tensor, values: Tensor, batch: RolloutStorage
    ) -> tuple[Tensor, ...]:
        """The loss's gradients by `outputs` and by `values`, and then `differentiate`'s results.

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
        """Make the recipe's epochs over a rollout. Returns the step's metrics."""
        with torch.inference_mode() if isinstance(self._passes, PairedMlpPass) else torch.no_grad():
            return self._update(batch, step)

    def _update(self, batch: RolloutStorage, step: int) -> dict[str, Any]:
        config, optimizer, size = self._config, self.optimizer, len(batch.actor)
        optimizer.schedule(step, self._steps)
        advantages = batch.advantages
        explained = 1 - advantages.var(correction=0) / batch.returns.var(correction=0)
        if size > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        batch = batch._replace(advantages=advantages)
        stats: list[tuple[Tensor, ...]] = []
        for _ in range(config.epochs):
            order = torch.randperm(size, device=advantages.device)
            for rows in order.tensor_split(config.minibatches):
                columns = (None if x is None else x.index_select(0, rows) for x in batch)
                minibatch = RolloutStorage(*columns)  # type: ignore[arg-type]
                if self._to_compile:
                    self._compile(minibatch)
                log_ratios, entropy, error = self.differentiate(minibatch)
                if self._adapts and stats:  # the first minibatch's KL is 0, whatever the rate
                    optimizer.adapt(_kl(log_ratios))
                stats.append((log_ratios, entropy, error, optimizer.step()))

        all_log_ratios, entropies, errors, norms = zip(*stats, strict=True)
        log_ratios = torch.cat(all_log_ratios)
        norm = torch.stack(norms).mean(0)
        metrics = {
            "entropy": torch.stack(entropies).mean(),
            "update_kl": _kl(log_ratios),
            "clipped": (log_ratios.expm1().abs() > config.clip).float().mean(),
            "value_error": torch.cat(errors).square().mean(),
            "explained_variance": explained,
            "grad_norm": norm[0],
            "value_grad_norm": norm[1],
            "lr": optimizer.rate,
        }
        if (log_std := self.policy.distribution.log_std) is not None:
            metrics["action_std"] = log_std.detach().exp().mean()
        if not optimizer.weights.sum().isfinite():
            raise RunError(
                f"The weights became NaN in step {step}, and were not saved. Lower optimizer.lr, "
                "or algorithm.reward_scale if rewards are huge."
            )
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))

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


def _kl(log_ratios: Tensor) -> Tensor:
    """Schulman's k3 estimate, from log-ratios."""
    return (log_ratios.expm1() - log_ratios).mean()
