"""Calls both ways between two event loops, in batches of messages that anything may carry."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from etude.core.errors import EtudeError, InputError, RunError, WorkerDied, locate
from etude.core.policy import ContextFull

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
KEPT = {kind.__name__: kind for kind in (InputError, RunError, ContextFull)}
"""Errors that arrive as themselves. Any other arrives as its description."""


class RpcChannel:
    def __init__(self, handlers: Handlers) -> None:
        self._handlers, self._numbers = handlers, itertools.count()
        self._out: list[Sequence[Any]] = []
        self._filled = asyncio.Event()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._closed: str | None = None

    async def call(self, name: str, *arguments: Any) -> Any:
        if self._closed:
            raise WorkerDied(self._closed)
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self._send("call", number, name, arguments)
        try:
            return await self._asked[number]
        except asyncio.CancelledError:
            self._send("cancel", number)
            raise
        finally:
            del self._asked[number]

    async def outgoing(self) -> list[Sequence[Any]]:
        await self._filled.wait()
        await asyncio.sleep(0)  # for those that are about to follow
        self._filled.clear()
        messages, self._out = self._out, []
        return messages

    def receive(self, messages: Iterable[Sequence[Any]]) -> None:
        for kind, number, *rest in messages:
            if kind == "call":
                self._serving[number] = task = asyncio.create_task(self._serve(number, *rest))
                task.add_done_callback(lambda _, n=number: self._serving.pop(n, None))  # type: ignore[misc]
            elif kind == "cancel":
                if number in self._serving:
                    self._serving[number].cancel()
            elif (future := self._asked.get(number)) and not future.done():
                if kind == "result":
                    future.set_result(rest[0])
                else:
                    future.set_exception(KEPT.get(rest[0], EtudeError)(rest[1]))

    def close(self, why: str) -> None:
        """The other side has gone."""
        self._closed = why
        for future in self._asked.values():
            if not future.done():
                future.set_exception(WorkerDied(why))
        for task in self._serving.values():
            task.cancel()

    async def _serve(self, number: int, name: str, arguments: Sequence[Any]) -> None:
        try:
            self._send("result", number, await self._handlers[name](*arguments))
        except Exception as error:
            kind = next((name for name, kept in KEPT.items() if isinstance(error, kept)), "")
            self._send("error", number, kind, str(error) if kind else locate(error))

    def _send(self, *message: Any) -> None:
        if not self._closed:
            self._out.append(message)
            self._filled.set()
