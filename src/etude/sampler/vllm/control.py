"""Keeps a vLLM server at the right weights: pauses, loads, sleeps, wakes and restarts it.

The coroutines all run on the event loop of one `VllmSampler`.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from etude.core.errors import EtudeError, InputError, RunError, describe
from etude.sampler.vllm import dev_api
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.transfer import Channel

log = logging.getLogger(__name__)

CONTROL_SECONDS = 1800.0
SILENT_SECONDS = 40.0
MAX_RESTARTS = 3
"""How often a failed server is started again between two versions."""


class _ServerDown(ConnectionError):
    """The server did not answer, or answered with an error of its own."""


class ServerControl:
    def __init__(self, server: VllmServer, channel: Channel, wake: Callable[[], None]) -> None:
        """`wake` is called after a restart, which may have left a `fault` or lost the weights."""
        self._server, self._channel, self._wake = server, channel, wake
        self.version = -1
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
        self.accepting = asyncio.Event()
        """Clear while the server is paused, asleep or being started."""
        self._control_lock = asyncio.Lock()
        self._in_flight = self.tokens = self.restarts = self.updates = 0
        self._formats_in_flight = 0
        self._folder: Path | None = None
        """What a server that is started again loads. None if its weights are streamed."""
        self._has_weights = False
        """Whether the server holds a whole update."""
        self.is_connected = False
        """Whether the channel is open to the server's present process."""
        self.is_prepared = False
        """Whether the server is halted for a stream."""
        self._reloads = True
        """Whether a managed server can load a folder without being started again."""
        self.adapter: str | None = None
        self._adapter_names = (f"etude-{id(self):x}-{i}" for i in itertools.count())
        self._wake_calls: list[str] = []
        """What is still to be woken."""
        self.fault: EtudeError | None = None

    @property
    def needs_weights(self) -> bool:
        return self.version >= 0 and not (self._has_weights or self._control_lock.locked())

    async def complete(self, route: str, body: Any, has_format: bool) -> dict[str, Any] | None:
        """Continue a reply. None if the server failed, so that it must be asked again."""
        self._in_flight += 1
        self._formats_in_flight += has_format
        try:
            answer = (await self.post(route, body, None)).json()
            self.tokens += answer["usage"]["total_tokens"]
            choice: dict[str, Any] = answer["choices"][0]
            return choice
        except _ServerDown as error:
            cause = str(error)
        finally:
            self._in_flight -= 1
            self._formats_in_flight -= has_format
        await self._recover(cause)
        return None

    async def update(self, version: int, folder: Path | None) -> None:
        async with self._control_lock:
            self.updates += 1
            self.is_prepared = False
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
                    await self.resume(version)
            except _ServerDown as error:
                await self._restart_after(str(error))
            self.version = version
            if self._has_weights:
                self.accepting.set()

    async def halt(self) -> None:
        """Leave the server paused, with its weights awake and about to be overwritten."""
        async with self._control_lock:
            self.updates += 1
            self._has_weights = False
            self._folder = None
            try:
                if not self._server.is_running:
                    await self._restart()
                await self._pause()
                if dev_api.WAKE_WEIGHTS in self._wake_calls:
                    await self.post(self._wake_calls.pop(0))
            except _ServerDown as error:
                await self._restart_after(str(error))

    async def resume(self, version: int, has_changed: bool = False) -> None:
        await self._wake_up()
        if has_changed:
            await self._reset_cache()
        await self.post(dev_api.RESUME)
        self.version, self._has_weights = version, True
        self.accepting.set()

    async def _pause(self) -> None:
        """Abort all requests. One may arrive just after a pause, so pause until none is left."""
        self.accepting.clear()
        deadline = time.monotonic() + CONTROL_SECONDS
        while self._formats_in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            await self.post(dev_api.PAUSE, seconds=SILENT_SECONDS)
            if not self._in_flight:
                return
            await asyncio.sleep(0.05)
        raise _ServerDown("it did not give up its replies")

    async def _load(self, weights: Path) -> None:
        if self._server.spec.lora_rank:  # under a new name, which has a cache of its own
            older = self.adapter
            self.adapter = next(self._adapter_names)
            await self.post(
                "/v1/load_lora_adapter", {"lora_name": self.adapter, "lora_path": str(weights)}
            )
            if older:
                await self.post("/v1/unload_lora_adapter", {"lora_name": older})
        elif not self._server.is_managed:
            await self.post(dev_api.COLLECTIVE_RPC, dev_api.reload_weights_call(weights))
        else:  # see `reloader.py`
            call = {"method": "reload_folder", "kwargs": {"folder": str(weights)}}
            answer = await self.post(dev_api.COLLECTIVE_RPC, call)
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
        reset = await self.post(dev_api.RESET_PREFIX_CACHE)
        if not reset.json()["success"]:
            raise RunError(
                "vLLM kept its cache of the old weights, since another client is using it."
            )

    async def sleep(self) -> None:
        async with self._control_lock:
            with suppress(_ServerDown):  # the next update starts it again
                await self._pause()
                await self.post(dev_api.SLEEP)
                self._wake_calls = [dev_api.WAKE_WEIGHTS, dev_api.WAKE_CACHE]

    async def _wake_up(self) -> None:
        while self._wake_calls:
            await self.post(self._wake_calls.pop(0))

    async def _restart(self) -> None:
        self.accepting.clear()
        self.adapter, self._wake_calls = None, []
        self._has_weights = self.is_connected = False
        await asyncio.to_thread(self._server.start, self._folder)
        if self._folder and self._server.spec.lora_rank:
            await self._load(self._folder)
        self._has_weights = self._folder is not None

    def count_failure(self, cause: str) -> None:
        self.restarts += 1
        if self.restarts > MAX_RESTARTS:
            raise self._server_failed(cause)

    async def _restart_after(self, cause: str) -> None:
        if not self._server.is_managed:
            raise self._server_failed(cause)
        self.count_failure(cause)
        log.warning("vLLM failed (%s). It is started again, and its replies go on.", cause)
        try:
            await self._restart()
        except _ServerDown as error:
            raise self._server_failed(str(error)) from None

    async def _recover(self, cause: str) -> None:
        """Restart the server. Of all the requests that a failure breaks, only the first does so."""
        if self.accepting.is_set():
            self.accepting.clear()
            await asyncio.shield(self.restart_for_requests(cause, self.updates))

    async def restart_for_requests(self, cause: str, updates: int) -> None:
        async with self._control_lock:
            try:
                if updates == self.updates:  # or an update has come between
                    await self._restart_after(cause)
                    if self._has_weights:
                        self.accepting.set()
            except EtudeError as error:
                self.fault = error
        self._wake()

    async def watch_health(self) -> None:
        """Notice a server that hangs. A request has no deadline, since it may wait behind many."""
        waited = seen = 0
        while True:
            await asyncio.sleep(5)
            busy = self._in_flight and self.accepting.is_set()
            stalled = busy and seen == self.tokens
            waited = waited + 5 if stalled else 0
            seen = self.tokens
            if waited > CONTROL_SECONDS:
                await self._recover(f"no reply has ended for {CONTROL_SECONDS:g} s")
            elif busy:
                try:
                    health = f"{self._server.url}/health"
                    (await self._client.get(health, timeout=SILENT_SECONDS)).raise_for_status()
                except httpx.HTTPError as error:
                    await self._recover(describe(error))

    async def close(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        if not self._server.is_managed:
            if self._has_weights:  # one with half an update stays paused
                await self.post(dev_api.RESUME)
            if self.adapter:
                await self.post("/v1/unload_lora_adapter", {"lora_name": self.adapter})
        await self._client.aclose()

    async def post(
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
