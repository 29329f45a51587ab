"""Checking the sampler against the learner, for when a batch has no token from today's weights."""

from collections.abc import Sequence

import numpy as np

from etude.core.engines import Branch, Datum, Request, SamplingParams
from etude.core.episode import Group
from etude.training.policies import LoadedPolicy
from etude.training.rollout_worker import RolloutWorker

EVERY = 4
TOKENS = 8


def probe_gap(
    name: str,
    policy: LoadedPolicy,
    worker: RolloutWorker,
    groups: Sequence[Group],
    temperature: float,
    samplers: int,
) -> float | None:
    """`logprob_gap` on a few new tokens, after a context from the batch. The worst sampler's."""
    turns = (
        (e, t) for group in groups for e in group for t in e.turns if t.policy == name and t.end
    )
    if (found := next(turns, None)) is None:
        return None
    episode, turn = found
    context = episode.branches[turn.branch][: turn.start]
    sampling = SamplingParams(min(TOKENS, turn.end - turn.start), temperature)
    requests = [
        Request(context, sampling, i, episode.images, priority=True) for i in range(samplers)
    ]
    samples = worker.wait(worker.submit(policy.sampler.sample(requests)))
    written = (context + sample.tokens for sample in samples)
    data = [Datum([Branch(t, range(len(context), len(t)), episode.images)]) for t in written]
    learned = zip(policy.learner.forward(data, temperature).logprobs, samples, strict=True)
    return max(float(np.abs(own - sample.logprobs).mean()) for own, sample in learned)
