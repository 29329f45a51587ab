"""Whole messages over a socket between the service and its own processes, and a Link on them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.system.rpc import RpcChannel


@dataclass
class Stream:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def to(cls, socket: Path) -> "Stream | None":
        """None if nothing listens there yet."""
        try:
            return cls(*await asyncio.open_unix_connection(socket))
        except OSError:
            return None

    async def send(self, data: bytes) -> None:
        self.writer.writelines([len(data).to_bytes(8), data])
        await self.writer.drain()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await self.reader.readexactly(8))
                yield await self.reader.readexactly(size)

    def close(self) -> None:
        self.writer.close()


async def carry(
    link: RpcChannel,
    incoming: AsyncIterable[Any],
    send: Callable[[bytes], Awaitable[None]],
    dumps: Callable[[Any], bytes],
    loads: Callable[[Any], Any],
) -> None:
    """Until either way fails or ends. The link is then closed."""

    async def read() -> None:
        async for data in incoming:
            link.receive(loads(data))

    async def write() -> None:
        while True:
            for message in await link.outgoing():  # a whole batch could be over a frame's limit
                await send(dumps([message]))

    try:
        await first_of(read(), write())
    finally:
        link.close("the connection was lost")


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """The result of the first to end. The others are cancelled."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
