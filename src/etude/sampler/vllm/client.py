"""vLLM as a sampler, through its HTTP API.

An update aborts the running requests, and each is then continued from the tokens that it has. So
every token's version is known, which it would not be if the server kept them. A reply with an
output format cannot be continued, so an update waits for it.

Any thread may sample, and one at a time may update. The private coroutines belong to an event loop
on the sampler's own thread. A stream of weights is read on the thread that gave it.
"""

import asyncio
import itertools
import logging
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
from etude.core.errors import EtudeError, InputError, RunError, describe
from etude.model.lora import Adapter
from etude.model.source import Source
from etude.optim import devices
from etude.sampler.buckets import Weights, pack_buckets
from etude.sampler.vllm import completions, dev_api, transfer
from etude.sampler.vllm.formats import ServerFormats
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.transfer import Channel, NcclChannel, SharedBuffer, TransferUnavailable
from etude.system.files import writing
from etude.system.scratch import Scratch

log = logging.getLogger(__name__)

T = TypeVar("T")

CONTROL_SECONDS = 1800.0
SILENT_SECONDS = 40.0
MAX_RESTARTS = 3
"""How often a failed server is started again between two versions."""
MEMORY_FOLDER = "/dev/shm"


class _ServerDown(ConnectionError):
    """The server did not answer, or answered with an error of its own."""


class VllmSampler:
    """Samples from a vLLM server, updates its weights, and restarts a managed one that fails."""

    version = -1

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
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = None
        if server.socket:
            transport = httpx.AsyncHTTPTransport(uds=server.socket, limits=limits)
        self._client = httpx.AsyncClient(
            headers=server.headers,
            limits=limits,
            transport=transport,
            trust_env=not server.is_local,
        )
        self._request_slots = asyncio.Semaphore(2 * server.config.max_batch)
        self._accepting = asyncio.Event()
        """Clear while the server is paused, asleep or being started."""
        self._control_lock = asyncio.Lock()
        self._in_flight = self._tokens = self._restarts = self._updates = 0
        self._formats_in_flight = 0
        self._folder: Path | None = None
        """What a server that is started again loads. None if its weights are streamed."""
        self._has_weights = False
        """Whether the server holds a whole update."""
        channel = SharedBuffer if server.is_managed else NcclChannel
        self._channel: Channel = channel(server, self._post_in_time)
        self._is_connected = self._has_streamed = self._is_prepared = False
        self._due = 0.0
        """When the server must have done its present part of a stream."""
        self._reloads = True
        """Whether a managed server can load a folder without being started again."""
        self._adapter_scratch: Scratch | None = None
        self._adapter: str | None = None
        self._adapter_names = (f"etude-{id(self):x}-{i}" for i in itertools.count())
        self._wake_calls: list[str] = []
        """What is still to be woken."""
        self._fault: EtudeError | None = None
        self._health_task = self._submit(self._watch_health())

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
        return self.version >= 0 and not (self._has_weights or self._control_lock.locked())

    @property
    def cache_limits(self) -> tuple[float, float]:
        """The server's fewest and most bytes, with the weights, which it has yet to load."""
        return self._server.memory_limits

    def fit_cache(self, max_bytes: float) -> None:
        """Give the server this many bytes of its GPU. Call it before the first update."""
        self._server.max_bytes = max_bytes

    def counters(self) -> dict[str, float]:
        return {"tokens_sampler": self._tokens}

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
            self._restarts = 0
        if weights is None or isinstance(weights, Path):
            self._run(self._update(version, weights))
        elif self._server.spec.lora_rank:
            scratch = self._write_adapter(weights)
            self._run(self._update(version, scratch.path))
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
            self._run(self._halt())
        except InputError as error:
            if self._has_streamed or self._server.refused_arguments:
                raise
            raise TransferUnavailable(self._server.logged_errors()) from error
        self._is_prepared = True

    def sleep(self) -> None:
        if self._server.can_sleep:
            self._submit(self._sleep()).result()

    def step(self) -> bool:
        """Raise any failure of the server on the thread that waits. There is nothing to step."""
        if self._fault:
            raise self._fault
        return False

    def close(self) -> None:
        with suppress(Exception):
            self._submit(self._close()).result(10)
        self._server.close()
        self._channel.close()
        self._adapter_scratch = None
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._submit(coroutine).result()

    def _post_in_time(self, route: str, body: Any = None) -> Future[httpx.Response]:
        return self._submit(self._post(route, body, max(self._due - time.monotonic(), 0.01)))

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
        if not self._is_prepared:
            self.prepare_transfer()
        self._is_prepared = False
        try:
            self._due = time.monotonic() + transfer.SECONDS
            if not self._is_connected:
                self._channel.open()
                self._is_connected = True
            self._post_in_time(dev_api.START_UPDATE).result()
            try:
                for bucket in pack_buckets(weights):
                    self._due = time.monotonic() + transfer.SECONDS
                    self._channel.send(bucket)
                    del bucket  # before the next is gathered
            except RuntimeError:  # the learner's side broke off, and the server must begin anew
                self._run(self._post(dev_api.FINISH_UPDATE))
                raise
            self._due = time.monotonic() + transfer.SECONDS
            self._channel.end_update()
            self._run(self._post(dev_api.FINISH_UPDATE))
            devices.release_memory()  # the gathered tensors', before the KV cache is woken
            self._run(self._resume(version, has_changed=True))
            self._has_streamed = True
        except (OSError, InputError) as error:
            self._is_connected = False
            if not self.is_managed:  # leave it ready for another update, of either kind
                for route in (dev_api.START_UPDATE, dev_api.FINISH_UPDATE):
                    with suppress(OSError, InputError):
                        self._run(self._post(route, seconds=SILENT_SECONDS))
            if not self._has_streamed:
                raise TransferUnavailable(str(error)) from error
            self.version = version
            if self.is_managed:
                self._submit(self._restart_for_requests(str(error), self._updates))
            else:
                self._count_failure(str(error))

    async def _generate(self, request: Request) -> Sample:
        sample, sampling = Sample(), request.sampling
        grammar = await self._formats.grammar(sampling) if sampling.format else ""
        async with nullcontext() if request.priority else self._request_slots:
            while len(sample.tokens) < sampling.max_tokens and sample.finish != "stop":
                while not self._accepting.is_set():
                    await self._accepting.wait()
                part = completions.within_budget(request, sample, self.version, self._decode)
                version, before = self.version, len(sample.tokens)
                if choice := await self._complete(part, sample, grammar):
                    completions.extend(self._server, request, sample, choice)
                    sample.versions += [version] * (len(sample.tokens) - before)
                    completions.cut_at_stop(request, sample, before, self._decode)
                if grammar and sample.tokens:
                    break
        if grammar:
            await self._formats.follow(sampling, sample)
        return sample

    async def _complete(
        self, request: Request, sample: Sample, grammar: str
    ) -> dict[str, Any] | None:
        """Continue a reply. None if the server failed, so that it must be asked again."""
        model = self._adapter or self._server.model
        route, body = completions.continuation(self._server, model, request, sample, grammar)
        self._in_flight += 1
        self._formats_in_flight += bool(grammar)
        try:
            answer = (await self._post(route, body, None)).json()
            self._tokens += answer["usage"]["total_tokens"]
            choice: dict[str, Any] = answer["choices"][0]
            return choice
        except _ServerDown as error:
            cause = str(error)
        finally:
            self._in_flight -= 1
            self._formats_in_flight -= bool(grammar)
        await self._recover(cause)
        return None

    async def _update(self, version: int, folder: Path | None) -> None:
        async with self._control_lock:
            self._updates += 1
            self._is_prepared = False
            if folder and not (self._folder and self._reloads):
                self._server.stop()  # one that began on dummy weights loads no files either
                self._channel.close()
            self._folder = folder or self._folder
            try:
                if not self._server.is_running:
                    await self._restart()
                else:
                    await self._pause()
                    await self._wake_up()
                    if folder:
                        await self._load(folder)
                if self._has_weights:
                    await self._resume(version)
            except _ServerDown as error:
                await self._restart_after(str(error))
            self.version = version
            if self._has_weights:
                self._accepting.set()

    async def _halt(self) -> None:
        """Leave the server paused, with its weights awake and about to be overwritten."""
        async with self._control_lock:
            self._updates += 1
            self._has_weights = False
            self._folder = None
            try:
                if not self._server.is_running:
                    await self._restart()
                await self._pause()
                if dev_api.WAKE_WEIGHTS in self._wake_calls:
                    await self._post(self._wake_calls.pop(0))
            except _ServerDown as error:
                await self._restart_after(str(error))

    async def _resume(self, version: int, has_changed: bool = False) -> None:
        await self._wake_up()
        if has_changed:
            await self._reset_cache()
        await self._post(dev_api.RESUME)
        self.version, self._has_weights = version, True
        self._accepting.set()

    async def _pause(self) -> None:
        """Abort all requests. One may arrive just after a pause, so pause until none is left."""
        self._accepting.clear()
        deadline = time.monotonic() + CONTROL_SECONDS
        while self._formats_in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            await self._post(dev_api.PAUSE, seconds=SILENT_SECONDS)
            if not self._in_flight:
                return
            await asyncio.sleep(0.05)
        raise _ServerDown("it did not give up its replies")

    async def _load(self, weights: Path) -> None:
        if self._server.spec.lora_rank:  # under a new name, which has a cache of its own
            older = self._adapter
            self._adapter = next(self._adapter_names)
            await self._post(
                "/v1/load_lora_adapter", {"lora_name": self._adapter, "lora_path": str(weights)}
            )
            if older:
                await self._post("/v1/unload_lora_adapter", {"lora_name": older})
        elif not self.is_managed:
            await self._post(dev_api.COLLECTIVE_RPC, dev_api.reload_weights_call(weights))
        else:  # see `reloader.py`
            call = {"method": "reload_folder", "kwargs": {"folder": str(weights)}}
            answer = await self._post(dev_api.COLLECTIVE_RPC, call)
            if fault := max(answer.json()["results"]):
                log.warning(
                    "vLLM is started again at each update, which is slow, since it cannot reload "
                    "%s: %.300s. With LoRA it need not be.",
                    self._server.spec.base,
                    " ".join(fault.split()),
                )
                self._reloads = False
                await self._restart()
                return
        await self._reset_cache()
        self._has_weights = True

    async def _reset_cache(self) -> None:
        reset = await self._post(dev_api.RESET_PREFIX_CACHE)
        if not reset.json()["success"]:
            raise RunError(
                "vLLM kept its cache of the old weights, since another client is using it."
            )

    async def _sleep(self) -> None:
        async with self._control_lock:
            with suppress(_ServerDown):  # the next update starts it again
                await self._pause()
                await self._post(dev_api.SLEEP)
                self._wake_calls = [dev_api.WAKE_WEIGHTS, dev_api.WAKE_CACHE]

    async def _wake_up(self) -> None:
        while self._wake_calls:
            await self._post(self._wake_calls.pop(0))

    async def _restart(self) -> None:
        self._accepting.clear()
        self._adapter, self._wake_calls = None, []
        self._has_weights = self._is_connected = False
        await asyncio.to_thread(self._server.start, self._folder)
        if self._folder and self._server.spec.lora_rank:
            await self._load(self._folder)
        self._has_weights = self._folder is not None

    def _count_failure(self, cause: str) -> None:
        self._restarts += 1
        if self._restarts > MAX_RESTARTS:
            raise self._server_failed(cause)

    async def _restart_after(self, cause: str) -> None:
        if not self._server.is_managed:
            raise self._server_failed(cause)
        self._count_failure(cause)
        log.warning("vLLM failed (%s). It is started again, and its replies go on.", cause)
        try:
            await self._restart()
        except _ServerDown as error:
            raise self._server_failed(str(error)) from None

    async def _recover(self, cause: str) -> None:
        """Restart the server. Of all the requests that a failure breaks, only the first does so."""
        if self._accepting.is_set():
            self._accepting.clear()
            await asyncio.shield(self._restart_for_requests(cause, self._updates))

    async def _restart_for_requests(self, cause: str, updates: int) -> None:
        async with self._control_lock:
            try:
                if updates == self._updates:  # or an update has come between
                    await self._restart_after(cause)
                    if self._has_weights:
                        self._accepting.set()
            except EtudeError as error:
                self._fault = error
        self.wake.set()

    async def _watch_health(self) -> None:
        """Notice a server that hangs. A request has no deadline, since it may wait behind many."""
        waited = seen = 0
        while True:
            await asyncio.sleep(5)
            busy = self._in_flight and self._accepting.is_set()
            stalled = busy and seen == self._tokens
            waited = waited + 5 if stalled else 0
            seen = self._tokens
            if waited > CONTROL_SECONDS:
                await self._recover(f"no reply has ended for {CONTROL_SECONDS:g} s")
            elif busy:
                try:
                    health = f"{self._server.url}/health"
                    (await self._client.get(health, timeout=SILENT_SECONDS)).raise_for_status()
                except httpx.HTTPError as error:
                    await self._recover(describe(error))

    async def _close(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        if not self._server.is_managed:
            if self._has_weights:  # one with half an update stays paused
                await self._post(dev_api.RESUME)
            if self._adapter:
                await self._post("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        await self._client.aclose()

    async def _post(
        self, path: str, body: Any = None, seconds: float | None = CONTROL_SECONDS
    ) -> httpx.Response:
        try:
            response = await self._client.post(self._server.url + path, json=body, timeout=seconds)
        except httpx.HTTPError as error:
            raise _ServerDown(describe(error)) from error
        summary = f"{path.partition('?')[0]} gave HTTP {response.status_code}: {response.text:.300}"
        if response.is_server_error:
            raise _ServerDown(summary)
        if not response.is_success:
            raise InputError(f"vLLM refused a request. {summary}")
        return response

    def _server_failed(self, cause: str) -> RunError:
        hint = (
            f"It said:\n{self._server.logged_errors()}"
            if self._server.is_managed
            else "It must be running, and see the run's folder."
        )
        where = self._server.socket or self._server.url
        return RunError(f"vLLM at {where} failed ({cause}). {hint}")
