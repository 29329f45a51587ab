"""Remote procedure calls in both directions between two event loops.

`RpcChannel` only makes and takes messages, so any transport can carry them: Ray calls, a WebSocket
or a socket. `Stream` frames messages on a socket, and `carry` runs a channel over a transport.
A channel must be used only from the thread of its event loop.
"""

import asyncio
import itertools
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import DiskFull, EtudeError, InputError, Outage, RunError, WorkerDied, locate
from etude.core.formats import FormatFailed
from etude.core.policy import ContextFull

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
PRESERVED_ERRORS = {
    kind.__name__: kind
    for kind in (InputError, DiskFull, RunError, Outage, ContextFull, FormatFailed)
}
"""Errors that the caller gets with their own type. Any other becomes an `EtudeError`."""
LENGTH_BYTES = 8


class RpcChannel:
    """One end of a connection: it calls the peer's handlers, and serves the peer's calls.

    Cancelling a call cancels its handler on the peer.
    """

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._call_ids = itertools.count()
        self._outbox: list[Sequence[Any]] = []
        self._has_outgoing = asyncio.Event()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._closed_reason: str | None = None

    async def call(self, name: str, *arguments: Any) -> Any:
        if self._closed_reason:
            raise WorkerDied(self._closed_reason)
        call_id = next(self._call_ids)
        self._pending[call_id] = asyncio.get_running_loop().create_future()
        self._send("call", call_id, name, arguments)
        try:
            return await self._pending[call_id]
        except asyncio.CancelledError:
            self._send("cancel", call_id)
            raise
        finally:
            del self._pending[call_id]

    async def outgoing(self) -> list[Sequence[Any]]:
        """Waits for messages to send to the peer, and returns all that there are."""
        await self._has_outgoing.wait()
        await asyncio.sleep(0)  # Lets tasks that are ready add their messages to this batch.
        self._has_outgoing.clear()
        messages, self._outbox = self._outbox, []
        return messages

    def receive(self, messages: Iterable[Sequence[Any]]) -> None:
        """Handles messages that came from the peer."""
        for kind, call_id, *rest in messages:
            if kind == "call":
                self._start_serving(call_id, *rest)
            elif kind == "cancel":
                if call_id in self._serving:
                    self._serving[call_id].cancel()
            else:
                future = self._pending.get(call_id)
                if future is None or future.done():
                    continue
                if kind == "result":
                    future.set_result(rest[0])
                else:
                    future.set_exception(PRESERVED_ERRORS.get(rest[0], EtudeError)(rest[1]))

    def close(self, reason: str) -> None:
        """Fails every pending call with `WorkerDied` and cancels the handlers: the peer is gone."""
        self._closed_reason = reason
        for future in self._pending.values():
            if not future.done():
                future.set_exception(WorkerDied(reason))
        for task in self._serving.values():
            task.cancel()

    def _start_serving(self, call_id: int, name: str, arguments: Sequence[Any]) -> None:
        task = asyncio.create_task(self._serve(call_id, name, arguments))
        self._serving[call_id] = task
        task.add_done_callback(lambda _: self._serving.pop(call_id, None))

    async def _serve(self, call_id: int, name: str, arguments: Sequence[Any]) -> None:
        try:
            self._send("result", call_id, await self._handlers[name](*arguments))
        except Exception as error:
            for type_name, kind in PRESERVED_ERRORS.items():
                if isinstance(error, kind):
                    self._send("error", call_id, type_name, str(error))
                    return
            self._send("error", call_id, "", locate(error))

    def _send(self, *message: Any) -> None:
        if not self._closed_reason:
            self._outbox.append(message)
            self._has_outgoing.set()


@dataclass
class Stream:
    """Length-prefixed frames over an asyncio stream. Iteration ends when the connection does."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def to(cls, socket: Path) -> "Stream | None":
        """Connects to a Unix socket. Returns None if nothing listens there yet."""
        try:
            return cls(*await asyncio.open_unix_connection(socket))
        except OSError:
            return None

    async def send(self, data: bytes) -> None:
        self.writer.writelines([len(data).to_bytes(LENGTH_BYTES), data])
        await self.writer.drain()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await self.reader.readexactly(LENGTH_BYTES))
                yield await self.reader.readexactly(size)

    def close(self) -> None:
        self.writer.close()


async def carry(
    channel: RpcChannel,
    incoming: AsyncIterable[Any],
    send: Callable[[bytes], Awaitable[None]],
    dumps: Callable[[Any], bytes],
    loads: Callable[[Any], Any],
    batched: bool = False,
) -> None:
    """Runs a channel over a transport until either direction fails or ends, then closes it.

    Each message has its own frame, unless the transport has no size limit and can be `batched`.
    """

    async def read() -> None:
        async for data in incoming:
            channel.receive(loads(data))

    async def write() -> None:
        while True:
            messages = await channel.outgoing()
            if batched:
                await send(dumps(messages))
            else:
                for message in messages:
                    await send(dumps([message]))

    try:
        await first_of(read(), write())
    finally:
        channel.close("the connection was lost")


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Returns the result of the first coroutine to end, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
            # Reading the exception keeps asyncio from logging that it was never retrieved.
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
