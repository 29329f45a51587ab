"""The driver's handle on one Ray worker: calling it, and noticing that it has died."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError

from etude.core.errors import WorkerDied, describe
from etude.system.rpc import Handlers, RpcChannel

SILENT_SECONDS = 20


class WorkerHandle:
    def __init__(
        self, name: str, actor: Any, handlers: Handlers, patience: float = SILENT_SECONDS
    ) -> None:
        self.name, self.actor = name, actor
        self.hello = actor.hello.remote()
        self.about: Mapping[str, Any] = {}
        """Empty until it has been placed."""
        self.loading: Any = None
        """The call that gives it what it holds, until that is done."""
        self.gone: str | None = None
        self.fault: BaseException | None = None
        self.busy = 0.0
        """Seconds that its present call has taken."""
        self.age = 0
        """Heartbeats since it was started."""
        self._handlers, self._patience = handlers, patience
        self._ping, self._silent = self.hello, 0
        self._channel: RpcChannel | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pumps: list[asyncio.Task[None]] = []

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start `function(worker, *arguments)` on its engines' thread. Returns Ray's reference."""
        return self.actor.run.remote(cloudpickle.dumps((function, arguments)))

    async def call(self, name: str, *arguments: Any) -> Any:
        """Call one of its handlers. Calls cross in batches, as one Ray call each costs too much."""
        if self._channel is None:
            self._loop, self._channel = asyncio.get_running_loop(), RpcChannel(self._handlers)
            self._pumps = [
                asyncio.create_task(pump(self._channel)) for pump in (self._post, self._poll)
            ]
        if self.gone:
            raise WorkerDied(self.gone)
        return await self._channel.call(name, *arguments)

    def heartbeat(self) -> list[str]:
        """Call it once a second. Returns the worker's notices.

        Ray itself takes over a minute to give up on a node that has stopped answering.
        """
        self.age += 1
        if self.gone:
            return []
        if not ray.wait([self._ping], timeout=0)[0]:
            if self.about:
                self._silent += 1
            if self._silent > self._patience:
                self.kill(f"has not answered for {self._patience:g} s")
            return []
        try:
            answer = ray.get(self._ping)
        except RayError as error:
            self.kill(cause_of(error))
            return []
        self._ping, self._silent = self.actor.ping.remote(), 0
        if isinstance(answer, dict):
            self.about = answer
            return []
        notices, fault, self.busy = answer
        self.fault = self.fault or fault
        return list(notices)

    def kill(self, cause: str) -> None:
        if not self.gone:
            self.gone = (
                f"{self.name}{f' on {host}' if (host := self.about.get('host')) else ''} {cause}"
            )
            ray.kill(self.actor)
            if self._channel and self._loop:
                with suppress(RuntimeError):  # the episodes' loop has closed
                    self._loop.call_soon_threadsafe(self._disconnect, self._channel, self.gone)

    def _disconnect(self, channel: RpcChannel, why: str) -> None:
        channel.close(why)
        for pump in self._pumps:
            pump.cancel()

    async def _post(self, channel: RpcChannel) -> None:
        while True:
            messages = await channel.outgoing()
            try:
                await self.actor.post.remote(messages)
            except Exception as error:
                return self.kill(cause_of(error))

    async def _poll(self, channel: RpcChannel) -> None:
        while True:
            try:
                channel.receive(await self.actor.poll.remote())
            except Exception as error:
                return self.kill(cause_of(error))


def cause_of(error: BaseException) -> str:
    if isinstance(error, RayTaskError) or not isinstance(error, RayError):
        return f"failed ({describe(getattr(error, 'cause', error)).strip().splitlines()[-1]:.300})"
    if "memory" in type(error).__name__.lower() or "low on memory" in str(error):
        return "was ended by Ray, since its node ran out of memory"
    if "creation task" in str(error):
        return (
            f"did not start ({str(error).strip().splitlines()[-1]:.300}). Is Etude installed there?"
        )
    return "died"


def gather_results(
    calls: Mapping[WorkerHandle, Any], together: bool = False
) -> dict[WorkerHandle, Any]:
    """Each call's result, or its error. Those made `together` cannot outlast one that fails."""
    results: dict[WorkerHandle, Any] = {}
    waiting = {ref: handle for handle, ref in calls.items()}
    while waiting and not (together and any(isinstance(r, Exception) for r in results.values())):
        for ref in ray.wait(list(waiting), timeout=0.5)[0]:
            handle = waiting.pop(ref)
            try:
                results[handle] = ray.get(ref)
            except RayTaskError as error:
                results[handle] = error.cause
            except RayError as error:
                handle.kill(cause_of(error))
                results[handle] = WorkerDied(handle.gone)
        for ref in [ref for ref, handle in waiting.items() if handle.gone]:
            handle = waiting.pop(ref)
            results[handle] = WorkerDied(handle.gone)
    return results
