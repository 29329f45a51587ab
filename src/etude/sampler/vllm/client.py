"""vLLM as a sampler, through its HTTP API.

An update aborts the running requests, and each is then continued from the tokens that it has. So
every token's version is known, which it would not be if the server kept them. A reply with an
output format cannot be continued, so an update waits for it.

Any thread may sample, and one at a time may update. The private coroutines belong to an event loop
on the sampler's own thread. A stream of weights is read on the thread that gave it.
"""

import asyncio
import shutil
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx

from etude.core.engines import Request, Sample
from etude.core.errors import InputError
from etude.model.lora import Adapter
from etude.model.source import Source
from etude.optim import devices
from etude.sampler.buckets import Weights, pack_buckets
from etude.sampler.vllm import completions, dev_api, transfer
from etude.sampler.vllm.control import SILENT_SECONDS, ServerControl
from etude.sampler.vllm.formats import ServerFormats
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.transfer import Channel, NcclChannel, SharedBuffer, TransferUnavailable
from etude.system.files import writing
from etude.system.scratch import Scratch

T = TypeVar("T")

MEMORY_FOLDER = "/dev/shm"


class VllmSampler:
    """Samples from a vLLM server, updates its weights, and restarts a managed one that fails."""

    def __init__(
        self,
        server: VllmServer,
        decode: Callable[[Sequence[int]], str],
        tokenizer_json: Callable[[], str] | None = None,
    ) -> None:
        self._server, self._decode = server, decode
        self._formats = ServerFormats(tokenizer_json, server.spec.vocabulary, decode)
        self.device = server.spec.device
        self.wake = threading.Event()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="etude-vllm", daemon=True).start()
        self._request_slots = asyncio.Semaphore(2 * server.config.max_batch)
        channel = SharedBuffer if server.is_managed else NcclChannel
        self._channel: Channel = channel(server, self._post_in_time)
        self._control = ServerControl(server, self._channel, lambda: self.wake.set())
        self._has_streamed = False
        self._due = 0.0
        """When the server must have done its present part of a stream."""
        self._adapter_scratch: Scratch | None = None
        self._health_task = self._submit(self._control.watch_health())

    @property
    def version(self) -> int:
        return self._control.version

    @property
    def is_managed(self) -> bool:
        """Whether Etude starts the server. An existing one has already taken its memory."""
        return self._server.is_managed

    @property
    def reports_routes(self) -> bool:
        return self._server.reports_routes

    @property
    def needs_weights(self) -> bool:
        """Whether the server has lost streamed weights. Requests wait until it is sent them."""
        return self._control.needs_weights

    @property
    def cache_limits(self) -> tuple[float, float]:
        """The server's fewest and most bytes, with the weights, which it has yet to load."""
        return self._server.memory_limits

    def fit_cache(self, max_bytes: float) -> None:
        """Give the server this many bytes of its GPU. Call it before the first update."""
        self._server.max_bytes = max_bytes

    def counters(self) -> dict[str, float]:
        return {"tokens_sampler": self._control.tokens}

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        for request in requests:
            completions.check_request(self._server, request)
        return await asyncio.gather(
            *(asyncio.wrap_future(self._submit(self._generate(r))) for r in requests)
        )

    def update_weights(self, version: int, weights: Path | Weights | None = None) -> None:
        """Wake the server, and give it a model or an adapter: as a stream, or as a folder.

        A folder must stay until the next. A stream is read to its end whatever happens, since
        other processes take part in it. Raises `TransferUnavailable` if this server needs folders.
        """
        if version != self.version:
            self._control.restarts = 0
        if weights is None or isinstance(weights, Path):
            self._run(self._control.update(version, weights))
        elif self._server.spec.lora_rank:
            scratch = self._write_adapter(weights)
            self._run(self._control.update(version, scratch.path))
            self._adapter_scratch = scratch
        else:
            stream = iter(weights)
            try:
                self._stream(version, stream)
            finally:
                for _ in stream:
                    pass

    def prepare_transfer(self) -> None:
        """Do what is slow before a stream: start the server, or pause it."""
        if self._server.spec.lora_rank:
            return
        try:
            self._run(self._control.halt())
        except InputError as error:
            if self._has_streamed or self._server.refused_arguments:
                raise
            raise TransferUnavailable(self._server.logged_errors()) from error
        self._control.is_prepared = True

    def sleep(self) -> None:
        if self._server.can_sleep:
            self._submit(self._control.sleep()).result()

    def step(self) -> bool:
        """Raise any failure of the server on the thread that waits. There is nothing to step."""
        if self._control.fault:
            raise self._control.fault
        return False

    def close(self) -> None:
        with suppress(Exception):
            self._submit(self._control.close()).result(10)
        self._server.close()
        self._channel.close()
        self._adapter_scratch = None
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._submit(coroutine).result()

    def _post_in_time(self, route: str, body: Any = None) -> Future[httpx.Response]:
        seconds = max(self._due - time.monotonic(), 0.01)
        return self._submit(self._control.post(route, body, seconds))

    def _write_adapter(self, weights: Weights) -> Scratch:
        """vLLM takes an adapter only as a folder, so it gets one that is in memory."""
        spec, factors = self._server.spec, {name: factor.cpu() for name, factor in weights}
        size = sum(factor.nbytes for factor in factors.values())
        fits = Path(MEMORY_FOLDER).is_dir() and shutil.disk_usage(MEMORY_FOLDER).free > 10 * size
        scratch = Scratch(MEMORY_FOLDER if fits else None)
        with writing(scratch.path):
            Adapter(spec.lora_rank, spec.lora_alpha, factors).write(scratch.path, Source("base"))
        return scratch

    def _stream(self, version: int, weights: Weights) -> None:
        """Nothing is sampled from the first bucket until the last. See also `needs_weights`.

        Other servers may share the stream, so once prepared, this one holds up no bucket for longer
        than `transfer.SECONDS`.
        """
        if not self._control.is_prepared:
            self.prepare_transfer()
        self._control.is_prepared = False
        try:
            self._due = time.monotonic() + transfer.SECONDS
            if not self._control.is_connected:
                self._channel.open()
                self._control.is_connected = True
            self._post_in_time(dev_api.START_UPDATE).result()
            try:
                for bucket in pack_buckets(weights):
                    self._due = time.monotonic() + transfer.SECONDS
                    self._channel.send(bucket)
                    del bucket  # before the next is gathered
            except RuntimeError:  # the learner's side broke off, and the server must begin anew
                self._run(self._control.post(dev_api.FINISH_UPDATE))
                raise
            self._due = time.monotonic() + transfer.SECONDS
            self._channel.end_update()
            self._run(self._control.post(dev_api.FINISH_UPDATE))
            devices.release_memory()  # the gathered tensors', before the KV cache is woken
            self._run(self._control.resume(version, has_changed=True))
            self._has_streamed = True
        except (OSError, InputError) as error:
            self._control.is_connected = False
            if not self.is_managed:  # leave it ready for another update, of either kind
                for route in (dev_api.START_UPDATE, dev_api.FINISH_UPDATE):
                    with suppress(OSError, InputError):
                        self._run(self._control.post(route, seconds=SILENT_SECONDS))
            if not self._has_streamed:
                raise TransferUnavailable(str(error)) from error
            self._control.version = version
            if self.is_managed:
                self._submit(self._control.restart_for_requests(str(error), self._control.updates))
            else:
                self._control.count_failure(str(error))

    async def _generate(self, request: Request) -> Sample:
        sample, sampling = Sample(), request.sampling
        grammar = await self._formats.grammar(sampling) if sampling.format else ""
        async with nullcontext() if request.priority else self._request_slots:
            while len(sample.tokens) < sampling.max_tokens and sample.finish != "stop":
                while not self._control.accepting.is_set():
                    await self._control.accepting.wait()
                part = completions.within_budget(request, sample, self.version, self._decode)
                version, before = self.version, len(sample.tokens)
                model = self._control.adapter or self._server.model
                route, body = completions.continuation(self._server, model, part, sample, grammar)
                if choice := await self._control.complete(route, body, has_format=bool(grammar)):
                    completions.extend(self._server, request, sample, choice)
                    sample.versions += [version] * (len(sample.tokens) - before)
                    completions.cut_at_stop(request, sample, before, self._decode)
                if grammar and sample.tokens:
                    break
        if grammar:
            await self._formats.follow(sampling, sample)
        return sample
