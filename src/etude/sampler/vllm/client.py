"""vLLM as a sampler, through its HTTP API.

An update aborts the replies under way, and each is then continued from the tokens that it has. So
every token's version is known, which it would not be if the server kept them.
"""

import asyncio
import itertools
import logging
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
from etude.sampler.vllm.server import VllmServer

log = logging.getLogger(__name__)

T = TypeVar("T")

CONTROL_SECONDS = 1800.0
SILENT_SECONDS = 40.0
RESTARTS = 3
"""Between two updates."""


class _Down(Exception):
    pass


class VllmSampler:
    version = -1

    def __init__(self, server: VllmServer, decode: Callable[[Sequence[int]], str]) -> None:
        self._server, self._decode = server, decode
        self.device = server.served.device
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
        self._places = asyncio.Semaphore(2 * server.config.max_batch)
        self._open, self._changing = asyncio.Event(), asyncio.Lock()
        self._flying = self._tokens = self._restarts = 0
        self._weights: Path | None = None
        self._adapter: str | None = None
        self._names = (f"etude-{id(self):x}-{i}" for i in itertools.count())
        self._asleep = False
        self._fault: EtudeError | None = None
        self._watch = self._submit(self._keep_watch())

    @property
    def is_ours(self) -> bool:
        """An existing server has already taken its memory."""
        return self._server.is_ours

    @property
    def cache_limits(self) -> tuple[float, float]:
        """As the built-in sampler's, but with the weights, which the server has yet to load."""
        return self._server.memory_limits

    def fit_cache(self, room: float) -> None:
        """Give the server this many bytes of its GPU. Call it before the first update."""
        self._server.room = room

    def counters(self) -> dict[str, float]:
        return {"tokens_sampler": self._tokens}

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        for request in requests:
            if request.images:
                raise InputError("vLLM is not given images. Set sampler.backend = 'builtin'.")
            request.check(self._server.served.max_context, self._server.served.vocabulary)
        return await asyncio.gather(
            *(asyncio.wrap_future(self._submit(self._generate(r))) for r in requests)
        )

    def update_weights(self, version: int, weights: Path | None = None) -> None:
        """`weights` is a model's folder or an adapter's. It must stay until the next is given."""
        self._submit(self._update(version, weights)).result()

    def sleep(self) -> None:
        if self._server.served.sleeps and self._server.is_ours:
            self._submit(self._sleep()).result()

    def step(self) -> bool:
        """It needs no stepping. This is where its failure reaches the thread that waits."""
        if self._fault:
            raise self._fault
        return False

    def close(self) -> None:
        with suppress(Exception):
            self._submit(self._close()).result(10)
        self._server.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _generate(self, request: Request) -> Sample:
        sample, sampling = Sample(), request.sampling
        async with nullcontext() if request.priority else self._places:
            while len(sample.tokens) < sampling.max_tokens and sample.finish != "stop":
                while not self._open.is_set():
                    await self._open.wait()
                version, before = self.version, len(sample.tokens)
                if choice := await self._complete(request, sample.tokens):
                    tokens = choice.get("token_ids") or []
                    sample.tokens += tokens
                    sample.logprobs += choice["logprobs"]["token_logprobs"] if tokens else []
                    sample.versions += [version] * len(tokens)
                    self._cut_at_stop(sample, request, before)
        return sample

    def _cut_at_stop(self, sample: Sample, request: Request, start: int) -> None:
        """Ours is the rule, since a stop string may lie across an update."""
        sampling = request.sampling
        back = max((len(stop.encode()) + 2 for stop in sampling.stop), default=0)
        for end in range(start + 1, len(sample.tokens) + 1):
            tail = self._decode(sample.tokens[max(end - back, 0) : end]) if back else ""
            if sample.tokens[end - 1] in sampling.stop_ids or any(s in tail for s in sampling.stop):
                del sample.tokens[end:], sample.logprobs[end:], sample.versions[end:]
                sample.finish = "stop"
                return

    async def _complete(self, request: Request, written: list[int]) -> dict[str, Any] | None:
        sampling = request.sampling
        body = {
            "model": self._adapter or self._server.model,
            "prompt": [*request.context, *written],
            "max_tokens": sampling.max_tokens - len(written),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "stop": sampling.stop[: self._server.most_stops],  # the rest are found here
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": True,
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        self._flying += 1
        try:
            answer = (await self._post("/v1/completions", body, None)).json()
            self._tokens += answer["usage"]["total_tokens"]
            choice: dict[str, Any] = answer["choices"][0]
            return choice
        except _Down as error:
            cause = str(error)
        finally:
            self._flying -= 1
        await self._recover(cause)
        return None

    async def _update(self, version: int, weights: Path | None) -> None:
        async with self._changing:
            self._weights, self._restarts = weights or self._weights, 0
            try:
                if not self._server.runs:
                    await self._restart()
                else:
                    await self._halt()
                    await self._wake()
                    if weights:
                        await self._load(weights)
                    await self._post("/resume")
            except _Down as error:
                if not self._server.is_ours:
                    raise self._lost(str(error)) from None
                await self._restart_after(str(error))
            self.version = version
            self._open.set()

    async def _halt(self) -> None:
        """A request may arrive just after a pause, so pause until none is left."""
        self._open.clear()
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            await self._post("/pause?mode=abort&clear_cache=false", seconds=SILENT_SECONDS)
            if not self._flying:
                return
            await asyncio.sleep(0.05)
        raise _Down("it did not give up its replies")

    async def _load(self, weights: Path) -> None:
        if self._server.served.lora_rank:  # under a new name, which has a cache of its own
            older, self._adapter = self._adapter, next(self._names)
            await self._post(
                "/v1/load_lora_adapter", {"lora_name": self._adapter, "lora_path": str(weights)}
            )
            if older:
                await self._post("/v1/unload_lora_adapter", {"lora_name": older})
        else:
            await self._post(
                "/collective_rpc",
                {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}},
            )
        if not (await self._post("/reset_prefix_cache?reset_running_requests=true")).json()[
            "success"
        ]:
            raise RunError(
                "vLLM kept its cache of the old weights, since another client is using it."
            )

    async def _sleep(self) -> None:
        async with self._changing:
            with suppress(_Down):  # the next update starts it again
                await self._halt()
                await self._post("/sleep?level=1")
                self._asleep = True

    async def _wake(self) -> None:
        if self._asleep:
            await self._post("/wake_up")
            self._asleep = False

    async def _restart(self) -> None:
        assert self._weights
        self._open.clear()
        self._adapter, self._asleep = None, False
        await asyncio.to_thread(self._server.start, self._weights)
        if self._server.served.lora_rank:
            await self._load(self._weights)

    async def _restart_after(self, cause: str) -> None:
        self._restarts += 1
        if self._restarts > RESTARTS or not self._server.is_ours:
            raise self._lost(cause)
        log.warning("vLLM failed (%s). It is started again, and its replies go on.", cause)
        try:
            await self._restart()
        except _Down as error:
            raise self._lost(str(error)) from None

    async def _recover(self, cause: str) -> None:
        """Of all the requests that a failure breaks, the first one here mends it."""
        if self._open.is_set():
            self._open.clear()
            await asyncio.shield(self._mend(cause))

    async def _mend(self, cause: str) -> None:
        async with self._changing:
            try:
                if not self._open.is_set():  # or an update has come between
                    await self._restart_after(cause)
                    self._open.set()
            except EtudeError as error:
                self._fault = error
                self.wake.set()

    async def _keep_watch(self) -> None:
        """A request has no deadline of its own, since it may wait behind many."""
        waited = seen = 0
        while True:
            await asyncio.sleep(5)
            busy = self._flying and self._open.is_set()
            waited, seen = (waited + 5) * bool(busy and seen == self._tokens), self._tokens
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
        if not self._server.is_ours:
            await self._post("/resume")
            if self._adapter:
                await self._post("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        await self._client.aclose()

    async def _post(
        self, path: str, body: Any = None, seconds: float | None = CONTROL_SECONDS
    ) -> httpx.Response:
        try:
            response = await self._client.post(self._server.url + path, json=body, timeout=seconds)
        except httpx.HTTPError as error:
            raise _Down(describe(error)) from error
        said = f"{path.partition('?')[0]} gave HTTP {response.status_code}: {response.text:.300}"
        if response.is_server_error:
            raise _Down(said)
        if not response.is_success:
            raise InputError(f"vLLM refused a request. {said}")
        return response

    def _lost(self, cause: str) -> RunError:
        mend = (
            f"It said:\n{self._server.last_words()}"
            if self._server.is_ours
            else "It must be running, and see the run's folder."
        )
        where = self._server.socket or self._server.url
        return RunError(f"vLLM at {where} failed ({cause}). {mend}")
