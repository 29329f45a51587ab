"""Checking a sampler against the learner, on a few tokens sampled for the purpose.

A stale batch may have no token from the current weights, and so no `logprob_gap` of its own. vLLM
is checked at every step, since it can report an update that it has not made, and once if the
weights never change.
"""

from dataclasses import dataclass, replace

import numpy as np

from etude.core.engines import Branch, Datum, Request, SamplingParams
from etude.core.errors import RunError
from etude.runs.health.language import gap_limit
from etude.training.config import Recipe
from etude.training.loop import Callback
from etude.training.policies import LoadedPolicy
from etude.training.rollout_manager import RolloutManager
from etude.training.rollout_queue import RolloutBatch

EVERY = 4
TOKENS = 8
PROMPT = "Once upon a time,"
NOISE_MARGIN = 5
"""A few tokens' gap is noisy, so it must be this many times its limit to stop a run."""


def check_frozen(recipe: Recipe, rollouts: RolloutManager) -> None:
    """Check the policies that vLLM samples and that are not trained. An evaluation's all are."""
    for policy in rollouts.policies.values():
        if policy.by_vllm and not policy.trains and policy.engines.learner:
            policy.sampler.update_weights(0)
            context = policy.tokenizer.encode(PROMPT)[: policy.max_context // 2]
            sampling = SamplingParams(min(TOKENS, policy.max_context - len(context)))
            gap = _measure(recipe, rollouts, policy, Request(context, sampling))
            _check_served(recipe, policy, gap)


@dataclass
class SamplerProbe(Callback):
    recipe: Recipe
    rollouts: RolloutManager

    def after_rollout(self, batch: RolloutBatch) -> None:
        if self.recipe.sampler.backend != "vllm" and batch.step % EVERY:
            return
        for name, policy in self.rollouts.policies.items():
            if not policy.trains:
                continue
            request = self._request(name, batch)
            gap = _measure(self.recipe, self.rollouts, policy, request) if request else None
            batch.probed_gaps[name] = gap
            if policy.by_vllm and gap is not None:
                _check_served(self.recipe, policy, gap)

    def _request(self, name: str, batch: RolloutBatch) -> Request | None:
        """For new tokens after a context from the batch."""
        episodes = (episode for group in batch.groups for episode in group)
        turns = (
            (e, turn) for e in episodes for turn in e.turns if turn.policy == name and turn.end
        )
        first = next(turns, None)
        if first is None:
            return None
        episode, turn = first
        sampling = SamplingParams(min(TOKENS, turn.end - turn.start), self.recipe.temperature)
        return Request(episode.branches[turn.branch][: turn.start], sampling, 0, episode.images)


def _measure(
    recipe: Recipe, rollouts: RolloutManager, policy: LoadedPolicy, request: Request
) -> float:
    """The worst sampler's gap."""
    seeds = range(recipe.cluster.sampler_count)
    requests = [replace(request, seed=seed, priority=True) for seed in seeds]
    samples = rollouts.run_until(rollouts.submit(policy.sampler.sample(requests)))
    data = []
    for sample in samples:
        tokens = [*request.context, *sample.tokens]
        targets = range(len(request.context), len(tokens))
        data.append(Datum([Branch(tokens, targets, request.images)]))
    scored = policy.learner.forward(data, request.sampling.temperature).logprobs
    pairs = zip(scored, samples, strict=True)
    return max(float(np.abs(logprobs - sample.logprobs).mean()) for logprobs, sample in pairs)


def _check_served(recipe: Recipe, policy: LoadedPolicy, gap: float) -> None:
    sampler = recipe.sampler
    if not gap <= NOISE_MARGIN * gap_limit(policy.facts, dict(sampler), policy.has_adapter):
        keys = "sampler.quantization" if sampler.quantization else "sampler.vllm_args"
        raise RunError(
            f"vLLM's log-probs differ from the learner's by {gap:.3g}, so it is not serving the "
            f"weights that it was given. Check its model and {keys}, or set sampler.backend = "
            "'builtin' without vLLM's keys. The same command then carries on."
        )
