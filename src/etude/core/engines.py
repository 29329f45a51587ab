"""The protocols of the two engines, `Sampler` and `Learner`, and the values that they take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from etude.core.formats import OutputFormat, ReplyMarkup

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from etude.core.images import Image

    Floats = NDArray[np.float32]
    TokenIds = NDArray[np.int32]
    Routes = NDArray[np.int16]
    """[tokens, layers of experts, experts a token]: the experts that each token was sent to."""
else:
    Routes = Any  # for pydantic, which checks the samples and episodes of a service's client

UNKNOWN_EXPERT = -1
"""In a route that was not recorded. The learner's router then chooses."""
TokenMask = bytes
"""The tokens that a format allowed at one place: a bit for each, lowest first, compressed by zlib.

Empty allows all. Equal masks are mostly one object, so a token costs little more than a pointer."""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int = 256
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these."""
    stop_ids: frozenset[int] = frozenset()
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each place."""
    reports_candidates: bool = False
    """Whether to report the tokens that top-k and top-p left. It needs a `top_k`."""
    reports_routes: bool = False
    """Whether a mixture of experts reports which experts it chose."""
    needs_room: bool = False
    """Whether a chat is full once it lacks room for `max_tokens`, or for half of its context."""
    format: OutputFormat | None = None
    """What the reply's answer must fit. It needs `stop_ids`."""
    thinking_budget: int | None = None
    """How many tokens may be sampled before an open thought is closed by force."""
    markup: ReplyMarkup = field(default_factory=ReplyMarkup)
    """Where a format and a budget find the reply's thought."""
    reports_masks: bool = False
    """Whether to report the tokens that a format allowed."""


@dataclass(frozen=True)
class Request:
    context: Sequence[int]
    sampling: SamplingParams = SamplingParams()
    seed: int = 0
    images: Sequence[Image] = ()
    """Those whose patches are in the context."""
    priority: bool = False
    """Whether it is admitted ahead of the requests that wait."""
    prefix_key: int | None = None
    """The same for requests that share a long prefix: a group's, and their later turns'."""
    routes_from: int = 0
    """The first position whose route is reported. An earlier turn has reported those before it."""

    def check(self, max_context: int, vocabulary: int) -> None:
        length, more = len(self.context), self.sampling.max_tokens
        if min(length, more) < 1 or length + more > max_context:
            raise ValueError(
                f"a context of {length} tokens and a reply of {more} must both be above 0, "
                f"and together at most {max_context}"
            )
        if max(self.context) >= vocabulary:
            raise ValueError(
                f"the tokenizer gave the id {max(self.context)}, but the model has only "
                f"{vocabulary} tokens"
            )


@dataclass
class Sample:
    tokens: list[int] = field(default_factory=list)
    """The stop token, if there was one, is the last."""
    logprobs: list[float] = field(default_factory=list)
    """Under the distribution that was sampled from; at temperature 1 for greedy requests."""
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] = "length"
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    candidates: list[Sequence[int]] = field(default_factory=list)
    """For each token, those that it was drawn from, in any order. Its log-prob is among them.

    Each is an `array`, which takes a tenth of a list's memory."""
    routes: Routes | None = None
    """From `Request.routes_from` to the reply's last token but one, which is the last computed."""
    masks: list[TokenMask] = field(default_factory=list)
    """For each token, those that its format allowed. Its log-prob is among them."""
    forced: tuple[int, int] | None = None
    """Where the tokens that a thinking budget forced begin and end. Their log-probs are 0."""


class TokenGenerator(Protocol):
    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        """The requests of one call are admitted together, in order."""


class Sampler(TokenGenerator, Protocol):
    version: int

    def counters(self) -> dict[str, float]:
        """Running totals, by the name of their metric."""

    def update_weights(self, version: int) -> None:
        """Take the learner's weights, between two decode steps, and clear the KV cache."""

    def sleep(self) -> None:
        """Free memory for the learner, until the next `update_weights`."""


class TopK(NamedTuple):
    """A request for the likeliest `tokens`, among the ids below `vocabulary`.

    A teacher's table may be padded to more ids than its student has.
    """

    tokens: int
    vocabulary: int


@dataclass(frozen=True)
class Branch:
    tokens: Sequence[int]
    targets: Sequence[int]
    """The ascending positions, all above 0, whose tokens are scored."""
    images: Sequence[Image] = ()
    labels: Sequence[int] | None = None
    """What to score at each target, in place of the token that is there."""
    candidates: Sequence[Sequence[int]] | None = None
    """For each target, the tokens that its log-prob is normalised over. Empty means all."""
    routes: Routes | None = None
    """For router replay: the route of each token before the last target."""
    masks: Sequence[TokenMask] | None = None
    """For each target, the tokens that its log-prob and its entropy are normalised over."""
    top_ids: TokenIds | None = None
    """[targets, k]: more tokens to score at each target, as `top_logprobs`."""
    top_k: TopK | None = None
    """Asks the model for its own `top_ids`, with no gradient. All branches of a pass ask alike."""

    @property
    def top_count(self) -> int:
        """How many `top_logprobs` each target gets."""
        if self.top_k:
            return self.top_k.tokens
        return 0 if self.top_ids is None else self.top_ids.shape[1]


@dataclass(frozen=True)
class Datum:
    """One episode, as a learner sees it."""

    branches: Sequence[Branch]
    inputs: Mapping[str, Floats] = field(default_factory=dict)
    """Named arrays for the loss, with one value for each target, branch after branch."""

    def with_top_ids(self, top_ids: TokenIds) -> Datum:
        """A copy whose branches have these, which are [targets, k], branch after branch."""
        branches, start = [], 0
        for branch in self.branches:
            branches.append(replace(branch, top_ids=top_ids[start : start + len(branch.targets)]))
            start += len(branch.targets)
        return Datum(branches, self.inputs)


@dataclass(frozen=True)
class Scores:
    """What the model makes of one episode's targets."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None = None
    """The value head's estimate before each target, where there is such a head."""
    top_logprobs: Tensor | None = None
    """[targets, k]: those of the branches' `top_ids`."""


Loss = Callable[[Scores, Mapping[str, "Tensor"]], "Tensor"]
"""From one episode's scores and inputs to a scalar. A batch's loss is the sum of its episodes'."""


@dataclass
class ForwardOutput:
    """The result of one pass over a batch."""

    logprobs: list[Floats]
    loss: float = 0.0
    tokens_computed: int = 0
    values: list[Floats] = field(default_factory=list)
    expert_tokens: NDArray[np.int64] | None = None
    """For a mixture of experts, [layers, experts]: how many tokens each was given."""
    top_logprobs: dict[int, Floats] = field(default_factory=dict)
    """Of a pass with no loss: [targets, k] for each episode that asked, by its index."""
    top_ids: dict[int, TokenIds] = field(default_factory=dict)
    """The same, for those that asked by `top_k`."""

    @classmethod
    def of(cls, episodes: int, has_values: bool) -> ForwardOutput:
        """An empty output for this many episodes."""
        import numpy as np

        empty = [np.empty(0, dtype=np.float32)] * episodes
        return cls(empty, values=empty.copy() if has_values else [])

    def count_experts(self, more: NDArray[np.int64] | None) -> None:
        if more is not None:
            self.expert_tokens = more if self.expert_tokens is None else self.expert_tokens + more


class Learner(Protocol):
    changes: int
    """How often the weights have changed since the model was loaded."""

    def forward(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardOutput:
        """Score without gradients; with `reference`, under the weights that the run began with."""

    def forward_backward(
        self, data: Sequence[Datum], temperature: float, loss: Loss
    ) -> ForwardOutput:
        """Score, and add the gradient of the summed loss to what has been gathered."""

    def step(self, lr: float) -> float:
        """Apply and clear the gathered gradient. Returns its norm before clipping."""

    def save(self, folder: Path) -> None:
        """Write the model and the optimiser's state."""

    def export(self, folder: Path, untied: bool = False) -> None:
        """Write only the model, or its adapter. vLLM needs a tied output head `untied`."""

    def load(self, folder: Path) -> None: ...


def vllm_needs_half(device: str, dtype: str, lora_rank: int) -> bool:
    """Whether vLLM must sample at 16 bits from a float32 model: its LoRA kernels take no more."""
    return device.startswith("cuda") and dtype == "float32" and lora_rank > 0
