"""Collecting rollouts, and computing their advantages.

Storage is allocated once, and nothing is read back to the host until a rollout ends.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from etude.control.config import PPOConfig
from etude.control.distribution import SampledActions
from etude.control.env import BatchEnv, Observation, Transition
from etude.control.networks import Normaliser, for_acting
from etude.control.observations import SplitObservation, has_non_flags, refuse_non_flags, shaped
from etude.control.policy import Policy, faults_in, first_fault, not_finite
from etude.core.errors import EtudeError, InputError, RunError, locate

T = TypeVar("T")
ROWS_AT_ONCE = 1024
"""On a CPU, for its cache. Elsewhere a part costs launches, so it is as large as a minibatch."""
NOISE_AT_ONCE = 1 << 18


class RolloutStorage(NamedTuple):
    """A rollout as PPO takes it, with one row an action. The inputs are normalised."""

    actor: Tensor
    critic: Tensor | None
    mask: Tensor | None
    numbers: Tensor | None
    choices: Tensor | None
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    means: Tensor | None
    """The Gaussian's, if that is the whole distribution."""

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        """The actor's rows and the critic's."""
        return self.actor, self.actor if self.critic is None else self.critic


def call_env(function: Callable[..., T], *arguments: Any) -> T:
    """Call the environment's code, and turn what it raises into a RunError."""
    try:
        return function(*arguments)
    except EtudeError:
        raise
    except Exception as error:
        raise RunError(f"The environment failed: {locate(error)}") from error


def checked_transition(transition: Any, count: int) -> Transition:
    """The transition, once its type and its shapes have been checked."""
    if not isinstance(transition, Transition):
        found = type(transition).__name__
        raise InputError(f"The environment's step gave a {found}, not an etude.control.Transition.")
    observation, reward, terminated, truncated, final, metrics = transition
    if not metrics and all(
        type(x) is Tensor and x.shape == (count,) for x in (reward, terminated, truncated)
    ):
        return transition
    return Transition(
        observation,
        shaped(reward, "reward", count),
        shaped(terminated, "terminated", count),
        None if truncated is None else shaped(truncated, "truncated", count),
        final,
        {key: shaped(value, f"metric {key!r}", count) for key, value in (metrics or {}).items()},
    )


def accumulate(terms: Tensor, factors: Tensor) -> Tensor:
    """Along time, each sum is its term plus its factor times the sum before. In log(T) passes."""
    sums, factors, reach = terms.clone(), factors.clone(), 1
    while reach < len(sums):
        sums[reach:] += factors[reach:] * sums[:-reach]
        factors[reach:] = factors[reach:] * factors[:-reach]
        reach *= 2
    return sums


class RolloutCollector:
    """Steps a batched environment with the policy, into tensors of (time, environment, ...)."""

    def __init__(self, env: BatchEnv, policy: Policy, length: int, first: Observation) -> None:
        self.env, self.policy, self.length, self.count = env, policy, length, env.num_envs
        inputs, distribution = policy.inputs, policy.distribution
        branches = distribution.branches

        def store(*shape: int, dtype: Any = torch.float32, steps: int = length) -> Tensor:
            return torch.zeros(steps, self.count, *shape, dtype=dtype, device=policy.device)

        # The extra row is what the next rollout starts from.
        self.actor = store(inputs.sizes[0], steps=length + 1)
        self.critic = None if inputs.shared else store(inputs.sizes[1], steps=length + 1)
        self.mask = store(inputs.mask, dtype=torch.bool, steps=length + 1) if inputs.mask else None
        self.numbers = store(distribution.numbers) if distribution.numbers else None
        self.means = None if branches else store(distribution.numbers)
        self.choices = store(branches.count, dtype=torch.long) if branches else None
        self.rewards, self.final = store(), store(inputs.sizes[1])
        self.terminated, self.truncated = store(dtype=torch.bool), store(dtype=torch.bool)
        stored = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        # Views are made here once, since for a few environments indexing costs more than copying.
        self._rows = [
            {name: value[t] for name, value in stored.items() if t < len(value)}
            for t in range(length + 1)
        ]
        self.env_seconds = 0.0
        self._metrics: dict[str, Tensor] = {}
        self._totals = store(2, steps=1)[0]  # each open episode's reward and length
        self._rollouts = 0
        self._non_flags = torch.zeros((), dtype=torch.bool, device=policy.device)
        self.restart(first)

    def restart(self, first: Observation) -> None:
        """Drop the open episodes, and carry on from an environment that has been reset."""
        self._totals = torch.zeros_like(self._totals)
        self._env_device = self._store_observation(self.length, first).actor.device
        refuse_non_flags(self._non_flags)

    @torch.inference_mode()
    def collect(self) -> None:
        """Take `length` actions in every environment, carrying on from the last rollout."""
        policy = self.policy
        self.env_seconds = 0.0
        for stored in (self.actor, self.critic, self.mask):
            if stored is not None:
                stored[0] = stored[-1]
        for stored in (self.final, *self._metrics.values()):
            stored.fill_(torch.nan)
        self.truncated.zero_()
        actor = for_acting(policy.actor, self.count)
        scale, mode = policy.actor_scale.forward, policy.distribution.mode
        decode, rows = policy.decoder.decode, self._rows
        for t, noise in enumerate(self._noise()):
            row = rows[t]
            numbers, choices = mode(actor(scale(row["actor"]), noise), row.get("mask"))
            if numbers is not None:
                row["numbers"].copy_(numbers)
            if choices is not None:
                row["choices"].copy_(choices)
            elif numbers is not None:  # which spares the actor a second pass
                torch.sub(numbers, noise, out=row["means"])
            actions = decode(numbers, choices, self._env_device)
            started = time.perf_counter()
            try:
                transition = call_env(self.env.step, actions)
            except RunError:
                self._check(t)  # it may have been given an action made from its own NaN
                raise
            self.env_seconds += time.perf_counter() - started
            self._store_transition(t, checked_transition(transition, self.count))
        self._check(self.length)
        self._rollouts += 1

    @torch.no_grad()
    def batch(self, config: PPOConfig) -> RolloutStorage:
        """The rollout with its advantages, by GAE. Values and log-probs are made here, in bulk."""
        policy, size = self.policy, self.length * self.count
        actor = policy.actor_scale(self.actor.flatten(0, 1))
        critic = None if self.critic is None else policy.critic_scale(self.critic.flatten(0, 1))
        at_once = ROWS_AT_ONCE if actor.is_cpu else size // config.minibatches
        values = self._values(actor if critic is None else critic, at_once).view(-1, self.count)
        next_values = values[1:] * ~self.terminated
        timed_out = self.truncated & ~self.terminated
        final = self.final[timed_out]
        if len(final):
            next_values[timed_out] = self._values(policy.critic_scale(final), at_once)
        errors = self.rewards * config.reward_scale + config.gamma * next_values - values[:-1]
        factors = ~(self.terminated | self.truncated) * (config.gamma * config.gae_lambda)
        advantages = accumulate(errors.flip(0), factors.flip(0)).flip(0).flatten()

        mask, numbers, choices, means = (
            None if stored is None else stored.flatten(0, 1)[:size]
            for stored in (self.mask, self.numbers, self.choices, self.means)
        )
        logprobs = torch.empty_like(advantages)
        for start in range(0, size, at_once):
            rows = slice(start, min(start + at_once, size))
            allowed, *taken = (None if x is None else x[rows] for x in (mask, numbers, choices))
            outputs = policy.actor(actor[rows]) if means is None else means[rows]
            scores = policy.distribution.score(outputs, allowed, SampledActions(*taken))
            logprobs[rows] = scores.logprobs
        values = values.flatten()[:size]
        inputs = actor[:size], None if critic is None else critic[:size]
        targets = logprobs, values, advantages, advantages + values
        return RolloutStorage(*inputs, mask, numbers, choices, *targets, means)

    @torch.no_grad()
    def normalise(self) -> None:
        """Update the normalisers. Call it between updates, so acting and learning agree."""
        critic = self.actor if self.critic is None else self.critic
        for scale, rows in (
            (self.policy.actor_scale, self.actor),
            (self.policy.critic_scale, critic),
        ):
            if isinstance(scale, Normaliser):
                scale.update(rows[:-1].flatten(0, 1))

    def episodes(self) -> dict[str, Any]:
        """Means over the episodes that ended in this rollout. Call it once for each rollout."""
        ended = self.terminated | self.truncated
        goes_on = (~ended).unsqueeze(2).float()
        terms = torch.stack([self.rewards, torch.ones_like(self.rewards)], 2)
        terms[0] += self._totals
        totals = accumulate(terms, goes_on.roll(1, 0))
        self._totals = totals[-1] * goes_on[-1]
        columns = {"reward": totals[..., 0], "length": totals[..., 1]}
        columns |= {f"env/{key}": stored for key, stored in self._metrics.items()}
        table = torch.stack(list(columns.values()), 2)[ended]
        means = table.nanmean(0).tolist() if len(table) else [None] * len(columns)
        return dict(zip(columns, means, strict=True)) | {"episodes": len(table)}

    def _values(self, rows: Tensor, at_once: int) -> Tensor:
        return torch.cat([self.policy.critic(part) for part in rows.split(at_once)])[:, 0]

    def _noise(self) -> Iterator[Tensor]:
        distribution = self.policy.distribution
        at_once = max(NOISE_AT_ONCE // (self.count * distribution.outputs), 1)
        for start in range(0, self.length, at_once):
            yield from distribution.noise(min(at_once, self.length - start), self.count).unbind()

    def _store_observation(self, t: int, observation: Observation) -> SplitObservation:
        row, policy = self._rows[t], self.policy
        split = policy.inputs.split(observation, policy.decoder.layout, self.count)
        row["actor"].copy_(split.actor)
        if split.critic is not None:
            row["critic"].copy_(split.critic)
        if split.mask is not None:
            row["mask"].copy_(split.mask)
            if split.mask.dtype != torch.bool:
                self._non_flags |= has_non_flags(split.mask).to(self._non_flags.device)
        return split

    def _store_transition(self, t: int, transition: Transition) -> None:
        self._store_observation(t + 1, transition.observation)
        row = self._rows[t]
        row["rewards"].copy_(transition.reward)
        row["terminated"].copy_(transition.terminated)
        if transition.truncated is not None:
            row["truncated"].copy_(transition.truncated)
        if (final := transition.final_observation) is not None:
            row["final"].copy_(self.policy.inputs.for_critic(final, self.count))
        for key, value in (transition.metrics or {}).items():
            if key not in self._metrics:
                self._metrics[key] = torch.full_like(self.rewards, torch.nan)
            self._metrics[key][t] = value

    def _check(self, actions_taken: int) -> None:
        """Raise at the first fault in what the environment gave, up to `actions_taken`.

        Row t of the table is what the t-th action brought, and row 0 what came before them.
        """

        def after(flags: Tensor) -> Tensor:
            return torch.cat([flags.new_zeros(self.count), flags[:actions_taken].flatten()])

        refuse_non_flags(self._non_flags)
        mask = None if self.mask is None else self.mask[: actions_taken + 1].flatten(0, 1)
        faults = faults_in(self.policy, self.actor[: actions_taken + 1].flatten(0, 1), mask)
        if self.critic is not None:
            critic = not_finite(self.critic[: actions_taken + 1]).flatten()
            faults["NaN or infinity in its critic's observation"] = critic
        faults["NaN or infinity as its reward"] = after(~self.rewards.isfinite())
        lacking = self.truncated & ~self.terminated & not_finite(self.final)
        faults["a truncation whose final_observation is missing or not finite"] = after(lacking)
        if fault := first_fault(faults):
            t, env = divmod(fault[1], self.count)
            raise RunError(
                f"Environment {env} of {self.count} (counted from 0) gave {fault[0]}, at its step "
                f"{self._rollouts * self.length + t}. Nothing was learned from that rollout."
            )
