"""Checking the sampler against the learner, for when a batch has no token from today's weights."""

from collections.abc import Sequence

import numpy as np

from etude.core.engines import Branch, Datum, Request, Sampling
from etude.core.episode import Group
from etude.training.player import Player
from etude.training.policies import LoadedPolicy

EVERY = 4
TOKENS = 8


def probe_gap(
    name: str, policy: LoadedPolicy, player: Player, groups: Sequence[Group], temperature: float
) -> float | None:
    """`logprob_gap` on a few new tokens, after a context from the batch."""
    turns = (
        (e, t) for group in groups for e in group for t in e.turns if t.policy == name and t.end
    )
    if (found := next(turns, None)) is None:
        return None
    episode, turn = found
    context = episode.branches[turn.branch][: turn.start]
    sampling = Sampling(min(TOKENS, turn.end - turn.start), temperature)
    asking = policy.sampler.sample([Request(context, sampling, images=episode.images, urgent=True)])
    (sample,) = player.wait(player.submit(asking))
    tokens = context + sample.tokens
    branch = Branch(tokens, range(len(context), len(tokens)), episode.images)
    (learned,) = policy.learner.forward([Datum([branch])], temperature).logprobs
    return float(np.abs(learned - sample.logprobs).mean())
