"""The update."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.control.config import ControlRecipe
from etude.control.distribution import SampledActions
from etude.control.networks import MLP
from etude.control.optimizer import FlatAdam
from etude.control.passes import Autograd, Twins
from etude.control.policy import Policy
from etude.control.rollout import RolloutStorage
from etude.core.errors import RunError, describe

log = logging.getLogger(__name__)


class PPO:
    def __init__(self, policy: Policy, recipe: ControlRecipe) -> None:
        self.policy, self._config, self._steps = policy, recipe.algorithm, recipe.steps
        self._adapts = recipe.optimizer.schedule == "adaptive"
        trained = [p for p in policy.parameters() if p.requires_grad]
        critic = {id(p) for p in policy.critic.parameters()}
        groups = [[p for p in trained if (id(p) in critic) == side] for side in (False, True)]
        self.optimizer = FlatAdam(groups, recipe.optimizer)
        self._passes: Twins | Autograd = Autograd(policy.actor, policy.critic)
        if (
            isinstance(policy.actor, MLP)
            and isinstance(policy.critic, MLP)
            and policy.config.hidden
        ):
            self._passes = Twins(policy.actor, policy.critic, policy.config.activation)
        self._slopes: Callable[..., tuple[Tensor, ...]] = self._loss_slopes
        self._to_compile = recipe.compile

    def differentiate(self, batch: RolloutStorage) -> list[Tensor]:
        """Set the loss's gradient. Returns each log-ratio, the entropy and each value's error."""
        known = batch.actor if batch.critic is None else batch.critic
        outputs, values, back = self._passes(batch.actor, known)
        of_outputs, of_values, *seen = self._slopes(outputs, values.squeeze(1), batch)
        back(of_outputs, of_values.unsqueeze(1))
        return seen

    def _loss_slopes(
        self, outputs: Tensor, values: Tensor, batch: RolloutStorage
    ) -> tuple[Tensor, ...]:
        """Of the mean of -min(r A, clip(r) A), plus `value_weight` times the mean of the larger of
        the clipped and unclipped squared errors, less `entropy_weight` times the entropy."""
        config, size = self._config, len(outputs)
        score = self.policy.distribution.score(
            outputs, batch.mask, SampledActions(batch.numbers, batch.choices)
        )
        moved = score.logprobs - batch.logprobs
        gains = moved.exp() * batch.advantages
        clipped = gains > torch.add(batch.advantages, batch.advantages.abs(), alpha=config.clip)
        of_outputs = score.back(gains.masked_fill_(clipped, 0) / -size, -config.entropy_weight)

        errors = pull = values - batch.returns
        if config.value_clip:
            moves = values - batch.values
            held = errors - (moves - moves.clamp(-config.value_clip, config.value_clip))
            pull = errors.masked_fill(held.abs() > errors.abs(), 0)
        return of_outputs, pull * (2 * config.value_weight / size), moved, score.entropy, errors

    def update(self, batch: RolloutStorage, step: int) -> dict[str, Any]:
        with torch.inference_mode() if isinstance(self._passes, Twins) else torch.no_grad():
            return self._update(batch, step)

    def _update(self, batch: RolloutStorage, step: int) -> dict[str, Any]:
        config, optimizer, size = self._config, self.optimizer, len(batch.actor)
        optimizer.schedule(step, self._steps)
        advantages = batch.advantages
        explained = 1 - advantages.var(correction=0) / batch.returns.var(correction=0)
        if size > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        batch = batch._replace(advantages=advantages)
        seen: list[tuple[Tensor, ...]] = []
        for _ in range(config.epochs):
            for rows in torch.randperm(size, device=advantages.device).tensor_split(
                config.minibatches
            ):
                columns = (None if x is None else x.index_select(0, rows) for x in batch)
                part = RolloutStorage(*columns)  # type: ignore[arg-type]
                if self._to_compile:
                    self._compile(part)
                moved, entropy, error = self.differentiate(part)
                if self._adapts and seen:  # the first minibatch's KL is 0, whatever the rate
                    optimizer.adapt(_kl(moved))
                seen.append((moved, entropy, error, optimizer.step()))

        moves, entropies, errors, norms = zip(*seen, strict=True)
        moved, norm = torch.cat(moves), torch.stack(norms).mean(0)
        figures = {
            "entropy": torch.stack(entropies).mean(),
            "update_kl": _kl(moved),
            "clipped": (moved.expm1().abs() > config.clip).float().mean(),
            "value_error": torch.cat(errors).square().mean(),
            "explained_variance": explained,
            "grad_norm": norm[0],
            "value_grad_norm": norm[1],
            "lr": optimizer.rate,
        }
        if (log_std := self.policy.distribution.log_std) is not None:
            figures["action_std"] = log_std.detach().exp().mean()
        if not optimizer.weights.sum().isfinite():
            raise RunError(
                f"The weights became NaN in step {step}, and were not saved. Lower optimizer.lr, "
                "or algorithm.reward_scale if rewards are huge."
            )
        return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))

    def _compile(self, batch: RolloutStorage) -> None:
        """The loss, and a user's own networks. An MLP gains nothing by it."""
        self._to_compile, eager = False, (self._slopes, self._passes)
        try:
            self._slopes = torch.compile(self._loss_slopes, dynamic=False)
            if isinstance(self._passes, Autograd):
                networks: list[Any] = [self.policy.actor, self.policy.critic]
                networks = [torch.compile(own, dynamic=False) for own in networks]
                self._passes = Autograd(*networks)
            self.differentiate(batch)
        except Exception as error:  # no compiler, or a module that it cannot follow
            self._slopes, self._passes = eager
            log.warning("Going on without torch.compile: %s", describe(error).splitlines()[0])


def _kl(moved: Tensor) -> Tensor:
    """Schulman's k3 estimate, from log-ratios."""
    return (moved.expm1() - moved).mean()
