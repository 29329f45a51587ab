"""The built-in sampler: a scheduler over a runner, and the weights that it samples with.

Any thread may submit. The engine has no thread of its own: a `Driver` calls `step`.
"""

import asyncio
import copy
import math
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from etude.core.engines import Request, Sample
from etude.core.errors import InputError, RunError
from etude.model.language_model import LanguageModel
from etude.optim import devices
from etude.sampler.backends import runner_for
from etude.sampler.config import SamplerConfig
from etude.sampler.request import RunningRequest, SampledTokens
from etude.sampler.scheduler import Scheduler

HOST_CACHE_BYTES = 0.5e9
MAX_CACHE_TOKENS = 1 << 21


class Engine:
    """Samples from a twin of `model`: call `update` when that changes.

    The twin shares the model's storage, unless `own_weights` lets it sample while the model learns.
    """

    def __init__(
        self,
        model: LanguageModel,
        config: SamplerConfig,
        max_context: int,
        decode: Callable[[Sequence[int]], str],
        own_weights: bool = False,
        shared: dict[Any, Any] | None = None,
    ) -> None:
        self.inference_model = inference_model = model.inference_model(snapshot=own_weights)
        pairs = zip(inference_model.net.parameters(), model.net.parameters(), strict=True)
        self._copies = [(ours, its) for ours, its in pairs if ours.data_ptr() != its.data_ptr()]
        self._forget_weights = inference_model.backend.prepare_decoding(
            inference_model, {} if shared is None else shared
        )
        self.device, self.dtype, self._whole = (
            inference_model.device,
            inference_model.head.weight.dtype,
            True,
        )
        trained = sorted(name for name, p in model.net.named_parameters() if p.requires_grad)
        self.trainable = {name: inference_model.net.get_parameter(name) for name in trained}
        """What an update may change, in the order that a learner sends it."""
        self.wake = threading.Event()
        """Set when there is new work."""
        self.config, self._max_context, self._decode = config, max_context, decode
        self._vocabulary = len(model.net.get_input_embeddings().weight)
        self.version = 0
        capacity = self._capacity(HOST_CACHE_BYTES)
        self.runner = runner_for(inference_model, capacity, config.max_batch, max_context)
        self._begin()

    def _begin(self) -> None:
        self.scheduler = Scheduler(self.runner, self.config.max_batch)
        self._stepping = threading.Lock()

    def sibling(self) -> "Engine":
        """A second engine with the same weights and its own KV cache."""
        other = copy.copy(self)
        other.runner = self.runner.sibling()
        other._begin()
        return other

    @property
    def cache_limits(self) -> tuple[float, float]:
        """The fewest bytes that the KV cache can work with, and the most that it would take."""
        least, most = self._capacity(0), self._capacity(math.inf)
        return least * self.inference_model.cache_bytes, most * self.inference_model.cache_bytes

    def fit_cache(self, room: float) -> None:
        """Size the KV cache, which must be empty, to this many bytes or to `cache_limits`."""
        self.runner.capacity = self._capacity(room)
        self.runner.reset()

    @property
    def tokens_computed(self) -> int:
        return self.runner.tokens_computed

    def counters(self) -> dict[str, float]:
        seen = {"images_encoded": vision.encoded} if (vision := self.inference_model.vision) else {}
        return {"tokens_sampler": self.tokens_computed, **seen}

    def submit(
        self, requests: Sequence[Request], into: Sequence[Sample] = ()
    ) -> list[Future[Sample]]:
        """A caller that watches its samples grow gives them as `into`."""
        for request in requests:
            request.check(self._max_context, self._vocabulary)
        batch = [RunningRequest(r, list(r.context), random.Random(r.seed)) for r in requests]
        for running, sample in zip(batch, into, strict=False):
            running.sample = sample
        self.scheduler.inbox.append(batch)
        self.wake.set()
        return [running.future for running in batch]

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await asyncio.gather(*map(asyncio.wrap_future, self.submit(requests)))

    def update_weights(
        self, version: int, weights: Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        """Replies under way go on, from a context that is computed again with the new weights.

        By default those are the model's. If `weights` breaks off, nothing is sampled until a whole
        update has come.
        """
        with self._stepping:
            self.drop_cache(keep_memory=True)
            self._forget_weights()
            if self.inference_model.device != self.device:
                self.inference_model.to(self.device)
            whole, self._whole = self._whole or weights is not None, False
            if weights is not None:  # from now on the model's own are out of date
                self._copies = []
            for ours, its in self._copies:
                ours.copy_(its.detach())
            for name, weight in weights or ():
                self.trainable[name].copy_(weight)
            self._whole, self.version = whole, version

    def sleep(self, with_weights: bool = False) -> None:
        """Free the KV cache. `with_weights` moves them to the host too; they must be its own."""
        with self._stepping:
            self.drop_cache()
            self._forget_weights()
            if with_weights:
                self.inference_model.cpu()
                devices.release_memory()

    def drop_cache(self, keep_memory: bool = False) -> None:
        """Replies under way go on, from a context that is computed again."""
        self.scheduler.requeue()
        self.runner.reset(keep_memory)

    @torch.inference_mode()
    def step(self) -> bool:
        """Advance every running request. False if there was nothing to do."""
        with self._stepping:
            if self._whole:
                self.scheduler.schedule()
            if not self.scheduler.running:
                return False
            for drawn in self.runner.run(self.scheduler.running):
                self._append(drawn)
            return True

    def _append(self, drawn: SampledTokens) -> None:
        owner, sample = drawn.owner, drawn.owner.sample
        stopped_at = self._find_stop(owner, drawn.tokens)
        tokens, logprobs = drawn.tokens[:stopped_at], drawn.logprobs[:stopped_at]
        if not math.isfinite(sum(logprobs)):
            raise RunError(
                "The model's output is not finite. If it was training, try a lower optimizer.lr; "
                "any checkpoint is whole."
            )
        owner.tokens += tokens
        sample.top_logprobs += drawn.top_logprobs[:stopped_at]
        sample.logprobs += logprobs
        sample.versions += [self.version] * len(tokens)
        sample.tokens += tokens
        if stopped_at is not None:
            sample.finish = "stop"
        if stopped_at is not None or not owner.remaining:
            with suppress(InvalidStateError):  # its caller has given up
                owner.future.set_result(sample)

    def _find_stop(self, owner: RunningRequest, new: list[int]) -> int | None:
        """How many of the new tokens the reply keeps, if one of them ends it."""
        sampling, end = owner.request.sampling, None
        if not sampling.stop_ids.isdisjoint(new):
            end = next(i for i, token in enumerate(new, 1) if token in sampling.stop_ids)
        if not sampling.stop:
            return end
        # A token is at least a byte. The spare ones keep a leading space from being dropped.
        before = owner.sample.tokens[-max(len(stop.encode()) for stop in sampling.stop) - 1 :]

        def stops(count: int) -> bool:
            text = self._decode(before + new[:count])
            return any(stop in text for stop in sampling.stop)

        most = end or len(new)
        if stops(most):  # one decoding is enough for a burst with no stop in it
            return next((count for count in range(1, most) if stops(count)), most)
        return end

    def _capacity(self, room: float) -> int:
        """The cache's size in tokens: always enough for one context, so the oldest can finish."""
        asked, token_bytes = self.config.cache_gb, self.inference_model.cache_bytes
        if not self.inference_model.shares:
            return 0
        if asked is None:
            return max(int(min(room / token_bytes, MAX_CACHE_TOKENS)), self._max_context)
        tokens = int(asked * 1e9 / token_bytes)
        if tokens < self._max_context:
            raise InputError(
                f"sampler.cache_gb = {asked} holds {tokens} tokens, but one context may have "
                f"{self._max_context}. Raise it, or lower rollout.max_context."
            )
        return tokens
