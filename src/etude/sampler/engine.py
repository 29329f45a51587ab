"""The built-in sampler: a scheduler over a runner, and the weights that it samples with.

Any thread may submit requests, update the weights or put the engine to sleep. The engine has no
thread of its own: an `EngineLoop` calls `step`.
"""

import asyncio
import math
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import Request, Sample
from etude.core.errors import InputError, RunError
from etude.model.language_model import LanguageModel
from etude.model.lora_batch import AdapterFactors
from etude.optim import devices
from etude.sampler.config import SamplerConfig
from etude.sampler.cpu import CpuRunner
from etude.sampler.guide import Grammars
from etude.sampler.paged.startup import start_paged_runner
from etude.sampler.runners import TreeRunner, UnsharedRunner
from etude.sampler.scheduler import NO_ADAPTER, Runner, RunningRequest, SampledTokens, Scheduler
from etude.sampler.states import CacheBudget

HOST_CACHE_BYTES = 0.5e9
HOST_STATE_BYTES = 1.5e9
"""What a hybrid gets on top of that, since every running request has states."""
MAX_CACHE_TOKENS = 1 << 21


class Engine:
    """Samples from an inference copy of `model`. Call `update_weights` when the model changes.

    The copy shares the model's storage, unless `copy_weights` lets it sample while the model
    trains. Engines over one storage pass the same `packed_layers`, so that it is packed once.
    Output formats need `tokenizer_json`, which is called when the first one comes.
    """

    def __init__(
        self,
        model: LanguageModel,
        config: SamplerConfig,
        max_context: int,
        decode: Callable[[Sequence[int]], str],
        copy_weights: bool = False,
        packed_layers: dict[Any, Any] | None = None,
        tokenizer_json: Callable[[], str] | None = None,
    ) -> None:
        self.config = config
        self.version = 0
        self.wake = threading.Event()
        """Set when there is new work."""
        self._max_context = max_context
        self._decode = decode
        self._vocabulary = len(model.net.get_input_embeddings().weight)
        self.grammars = Grammars(tokenizer_json, len(model.head.weight), decode)

        self.inference_model = model.inference_model(copy_weights)
        self.device = self.inference_model.device
        self.dtype = self.inference_model.head.weight.dtype
        net = self.inference_model.net
        self._copied_weights = [
            (duplicate, original)
            for duplicate, original in zip(net.parameters(), model.net.parameters(), strict=True)
            if duplicate.data_ptr() != original.data_ptr()
        ]
        self._weights_complete = True
        self._on_weights_changed = self.inference_model.backend.prepare_decoding(
            self.inference_model, {} if packed_layers is None else packed_layers
        )
        trained = sorted(name for name, p in model.net.named_parameters() if p.requires_grad)
        self.trainable = {name: net.get_parameter(name) for name in trained}
        """The weights that an update may change, in the order that a learner sends them."""
        self._budget = CacheBudget(
            model.kv_bytes_per_token, model.state_bytes, max_context, config.max_batch
        )
        self.runner = self._choose_runner()
        self.scheduler = Scheduler(self.runner, config.max_batch)
        self._lock = threading.Lock()

    @property
    def cache_limits(self) -> tuple[float, float]:
        """The fewest bytes that the KV cache can work with, and the most that it would take."""
        return self._budget.bytes(self._capacity(0)), self._budget.bytes(self._capacity(math.inf))

    def fit_cache(self, max_bytes: float) -> None:
        """Size the KV cache, which must be empty, to this many bytes or to `cache_limits`."""
        self.runner.capacity = self._capacity(max_bytes)
        self.runner.reset()

    @property
    def tokens_computed(self) -> int:
        return self.runner.tokens_computed

    def counters(self) -> dict[str, float]:
        counters: dict[str, float] = {"tokens_sampler": self.tokens_computed}
        if self.inference_model.vision:
            counters["images_encoded"] = self.inference_model.vision.encoded
        return counters

    def submit(
        self,
        requests: Sequence[Request],
        into: Sequence[Sample] = (),
        adapter: AdapterFactors = NO_ADAPTER,
    ) -> list[Future[Sample]]:
        """Queue the requests. To stream the replies, pass as `into` the samples to be filled."""
        for request in requests:
            request.check(self._max_context, self._vocabulary)
        batch = [
            RunningRequest(r, list(r.context), random.Random(r.seed), adapter=adapter)
            for r in requests
        ]
        for running in batch:
            running.guide = self.grammars.guide(running.request.sampling)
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
        """Wake up and take `weights`, or by default the model's current ones.

        Running requests are preempted, and go on after a prefill with the new weights. If `weights`
        breaks off, nothing is sampled until a complete update has come.
        """
        with self._lock:
            self.drop_cache(keep_memory=True)
            self._on_weights_changed()
            if self.inference_model.device != self.device:
                self.inference_model.to(self.device)
            if weights is None:
                was_complete = self._weights_complete
                self._weights_complete = False
                for duplicate, original in self._copied_weights:
                    duplicate.copy_(original.detach())
                self._weights_complete = was_complete
            else:
                self._weights_complete = False
                self._copied_weights = []  # from now on the model's weights are out of date
                for name, weight in weights:
                    self.trainable[name].copy_(weight)
                self._weights_complete = True
            self.version = version

    def sleep(self, with_weights: bool = False) -> None:
        """Free the KV cache. `with_weights` also offloads the weights, which none may share."""
        with self._lock:
            self.drop_cache()
            self._on_weights_changed()
            if with_weights:
                self.inference_model.cpu()
                devices.release_memory()

    def drop_cache(self, keep_memory: bool = False) -> None:
        """Empty the KV cache. Running requests are preempted, and later prefilled again."""
        self.scheduler.preempt_all()
        self.runner.reset(keep_memory)

    @torch.inference_mode()
    def step(self) -> bool:
        """Advance every running request. Returns False if there was nothing to do."""
        with self._lock:
            if self._weights_complete:
                self.scheduler.schedule()
            if not self.scheduler.running:
                return False
            for sampled in self.runner.run(self.scheduler.running):
                self._append(sampled)
            return True

    def _choose_runner(self) -> Runner:
        model = self.inference_model
        if not model.shares_prefixes:
            return UnsharedRunner(model)
        for_states = min(HOST_STATE_BYTES, self._budget.most_state_bytes)
        capacity = self._capacity(HOST_CACHE_BYTES + for_states)
        if model.backend.name == "cpu":
            return CpuRunner(model, capacity, self._budget)
        if model.backend.name == "cuda":
            paged = start_paged_runner(model, capacity, self._budget)
            if paged is not None:
                return paged
        return TreeRunner(model, capacity, self._budget)

    def _append(self, sampled: SampledTokens) -> None:
        """Add new tokens to their reply, and finish the request if they end it."""
        running = sampled.running
        sample = running.sample
        stopped_at = self._find_stop(running, sampled.tokens)
        tokens, logprobs = sampled.tokens[:stopped_at], sampled.logprobs[:stopped_at]
        if not math.isfinite(sum(logprobs)):
            error = RunError(
                "The model's output is not finite. If it was training, try a lower optimizer.lr; "
                "any checkpoint is whole."
            )
            if running.adapter is NO_ADAPTER:
                raise error
            with suppress(InvalidStateError):  # the batch's other adapters go on
                running.future.set_exception(error)
            return
        request, guide = running.request, running.guide
        if guide:
            guide.catch_up(tokens, len(sample.tokens))
            if guide.error:
                with suppress(InvalidStateError):
                    running.future.set_exception(guide.error)
                return
            guide.report(sample, len(tokens))
        if request.sampling.reports_routes and self.inference_model.route_shape:
            start = len(running.tokens) - 1 if sample.tokens else request.routes_from
            end = len(running.tokens) - 1 + len(tokens)
            running.routes.append(self.runner.routes(running, start, end))
        running.tokens += tokens
        sample.candidates += sampled.candidates[:stopped_at]
        sample.top_logprobs += sampled.top_logprobs[:stopped_at]
        sample.logprobs += logprobs
        sample.versions += [self.version] * len(tokens)
        sample.tokens += tokens
        has_stopped = stopped_at is not None
        if has_stopped and not self.grammars.is_broken_off(request.sampling, sample.tokens):
            sample.finish = "stop"
        if has_stopped or not running.remaining:
            if running.routes:
                sample.routes = np.concatenate(running.routes)
            with suppress(InvalidStateError):  # its caller has cancelled it
                running.future.set_result(sample)

    def _find_stop(self, running: RunningRequest, new: list[int]) -> int | None:
        """How many of the new tokens the reply keeps, if one of them ends it."""
        sampling = running.request.sampling
        end = None
        if not sampling.stop_ids.isdisjoint(new):
            end = next(i for i, token in enumerate(new, 1) if token in sampling.stop_ids)
        if not sampling.stop:
            return end
        # A token is at least a byte. The spare ones keep a leading space from being dropped.
        before = running.sample.tokens[-max(len(stop.encode()) for stop in sampling.stop) - 1 :]

        def has_stop_string(count: int) -> bool:
            text = self._decode(before + new[:count])
            return any(stop in text for stop in sampling.stop)

        last = end or len(new)
        if has_stop_string(last):  # one decoding is enough for a burst with no stop in it
            return next((count for count in range(1, last) if has_stop_string(count)), last)
        return end

    def _capacity(self, max_bytes: float) -> int:
        """The KV cache's size in tokens: at least one context, so the oldest request can finish."""
        if not self.inference_model.shares_prefixes:
            return 0
        cache_gb = self.config.cache_gb
        if cache_gb is None:
            tokens = int(min(self._budget.tokens(max_bytes), MAX_CACHE_TOKENS))
            return max(tokens, self._max_context)
        tokens = int(self._budget.tokens(cache_gb * 1e9))
        if tokens < self._max_context:
            raise InputError(
                f"sampler.cache_gb = {cache_gb} holds {tokens} tokens, but one context may have "
                f"{self._max_context}. Raise it, or lower rollout.max_context."
            )
        return tokens
