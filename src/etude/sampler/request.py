"""A request while the sampler works on it."""

import random
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from etude.core.engines import Request, Sample


@dataclass(eq=False)
class RunningRequest:
    request: Request
    tokens: list[int]
    """The context, and then the reply so far."""
    random: random.Random
    """One number is drawn from it for each token, so a reply does not depend on its batch."""
    sample: Sample = field(default_factory=Sample)
    future: Future[Sample] = field(default_factory=Future)

    @property
    def remaining(self) -> int:
        """How many more tokens it may have."""
        return self.request.sampling.max_tokens - len(self.sample.tokens)


class SampledTokens(NamedTuple):
    """A request's next tokens. Any that come after a stop are dropped."""

    owner: RunningRequest
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
