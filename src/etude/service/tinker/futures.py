"""Tinker's futures: requests whose results the client polls for. They live on the server's loop."""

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

UNREAD_TTL_SECONDS = 3600
READ_TTL_SECONDS = 60

Result = bytes | dict[str, Any]
"""A response's body: protobuf, or JSON."""


@dataclass(frozen=True)
class PendingFuture:
    task: asyncio.Task[Result]
    base: Source


class Futures:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self._futures: dict[tuple[str, str], PendingFuture] = {}

    def start(
        self,
        user: str,
        id: str,
        base: Source,
        work: Callable[[], Awaitable[Result]],
        sequences: int = 1,
    ) -> dict[str, Any]:
        """Starts a request. One that is sent twice has the same id, and runs once."""
        if (user, id) not in self._futures:
            release = self._models.reserve(user, sequences)
            task = asyncio.create_task(_result_or_error(work))
            self._futures[user, id] = PendingFuture(task, base)
            task.add_done_callback(lambda _: release())
            task.add_done_callback(lambda _: self.expire(user, id, UNREAD_TTL_SECONDS))
        return {"request_id": id}

    def find(self, user: str, id: str) -> PendingFuture | None:
        return self._futures.get((user, id))

    def expire(self, user: str, id: str, seconds: float = READ_TTL_SECONDS) -> None:
        asyncio.get_running_loop().call_later(seconds, self._futures.pop, (user, id), None)


async def _result_or_error(work: Callable[[], Awaitable[Result]]) -> Result:
    """An error is a result too, since the client would poll a 5xx for ever."""
    try:
        return await work()
    except ValidationError as error:
        return {"error": explain(error, {}), "category": "user"}
    except InputError as error:
        return {"error": str(error), "category": "user"}
    except EtudeError as error:
        return {"error": str(error), "category": "server"}
    except Exception:
        log.exception("A Tinker request failed.")
        return {"error": "The request failed. The service's log says why.", "category": "server"}
