"""What the episodes of a run share: each thing is opened once, and closed when the run ends."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from etude.rollout.proxy import Proxy

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSING_SECONDS = 2.5


class HeldResource(Generic[T]):
    """A context that a task of its own enters and leaves, as anyio's libraries demand."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()
        self._task = asyncio.create_task(self._hold(context))

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def value(self) -> T:
        return await asyncio.shield(self._value)

    async def close(self) -> None:
        self._released.set()
        if self._value.done():
            await asyncio.wait([self._task], timeout=CLOSING_SECONDS)
        if self._task.cancel():
            await asyncio.wait([self._task], timeout=CLOSING_SECONDS)

    async def _hold(self, context: AbstractAsyncContextManager[T]) -> None:
        try:
            async with context as value:
                self._value.set_result(value)
                await self._released.wait()
        except Exception as error:
            if not self._value.done():
                self._value.set_exception(error)
                self._value.exception()  # no one may be waiting any more
        finally:
            self._value.cancel()


class SharedResources:
    """The agents' proxy, and whatever environments open through `Env.shared`."""

    def __init__(self) -> None:
        self.proxy = Proxy()
        self._held: dict[Hashable, HeldResource[Any]] = {}
        self._noticed: set[str] = set()

    async def get(
        self,
        key: Hashable,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        usable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """One that failed to open, or is no longer `usable`, is opened again."""
        held = self._held.get(key)
        if held is not None and not held.ended:
            value: T = await held.value()
            if usable(value):
                return value
        if self._held.get(key) is held:
            self._held[key] = HeldResource(opener())
            if held is not None:
                await held.close()
        fresh: T = await self._held[key].value()
        return fresh

    def notice(self, kind: str, message: str) -> None:
        """Only the first of each kind is shown."""
        if kind not in self._noticed:
            self._noticed.add(kind)
            log.warning("%s", message)

    async def close(self) -> None:
        await asyncio.gather(self.proxy.close(), *(held.close() for held in self._held.values()))
        self._held.clear()
