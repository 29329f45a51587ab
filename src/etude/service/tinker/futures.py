"""Requests that are answered later. One that is sent twice has one id, and runs once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from etude.core.errors import EtudeError, InputError
from etude.core.settings import explain
from etude.model.source import Source
from etude.service.models.manager import ModelManager

log = logging.getLogger(__name__)

KEPT_SECONDS, KEPT_ONCE_READ = 3600, 60

Answer = bytes | dict[str, Any]


@dataclass(frozen=True)
class PendingFuture:
    task: asyncio.Task[Answer]
    base: Source


class Futures:
    def __init__(self, fleet: ModelManager) -> None:
        self._fleet = fleet
        self._all: dict[tuple[str, str], PendingFuture] = {}

    def start(
        self,
        user: str,
        id: str,
        base: Source,
        work: Callable[[], Awaitable[Answer]],
        count: int = 1,
    ) -> dict[str, Any]:
        if (user, id) not in self._all:
            release, task = self._fleet.hold(user, count), asyncio.create_task(_answered(work))
            self._all[user, id] = PendingFuture(task, base)
            task.add_done_callback(lambda _: release())
            task.add_done_callback(lambda _: self.expire(user, id, KEPT_SECONDS))
        return {"request_id": id}

    def find(self, user: str, id: str) -> PendingFuture | None:
        return self._all.get((user, id))

    def expire(self, user: str, id: str, seconds: float = KEPT_ONCE_READ) -> None:
        asyncio.get_running_loop().call_later(seconds, self._all.pop, (user, id), None)


async def _answered(work: Callable[[], Awaitable[Answer]]) -> Answer:
    """A failure is an answer too: the client would poll a 5xx for ever."""
    try:
        return await work()
    except ValidationError as error:
        return {"error": explain(error, {}), "category": "user"}
    except EtudeError as error:
        return {
            "error": str(error),
            "category": "user" if isinstance(error, InputError) else "server",
        }
    except Exception:
        log.exception("A Tinker request failed.")
        return {"error": "The request failed. The service's log says why.", "category": "server"}
