"""The connection on which a client plays a job's episodes. The service only passes messages on."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from etude.service.errors import Refusal
from etude.service.routes.guard import Parts, Who, key_of
from etude.service.schemas import REPLACED
from etude.service.state import Service
from etude.service.store.database import owned
from etude.service.store.tables import JobRow
from etude.system.rpc import Stream, first_of

router = APIRouter()


@router.websocket("/api/jobs/{id}/lease")
async def lease(service: Parts, caller: Who, socket: WebSocket, id: str) -> None:
    """Not even an admin plays another's episodes. It is closed when the job's process ends."""
    if not _job(service, id, caller.name).on_client:
        raise Refusal(409, f"The job {id} plays its episodes on the service.")
    await socket.accept()
    clients, stream = service.queue.clients, None
    clients[id] = socket

    async def from_job() -> None:
        nonlocal stream
        while (stream := await Stream.to(service.home.socket(id))) is None:
            await asyncio.sleep(0.05)
        async for data in stream:
            await socket.send_bytes(data)

    async def to_job() -> None:
        while data := (await socket.receive()).get("bytes"):
            if stream:
                await stream.send(data)

    async def while_wanted() -> None:
        while clients.get(id) is socket and service.accounts.caller(key_of(socket)):
            if (await asyncio.to_thread(_job, service, id, None)).state not in (
                "queued",
                "running",
            ):
                return
            await asyncio.sleep(0.5)

    try:
        await asyncio.to_thread(service.queue.resume, id, None, detached=True)
        with suppress(OSError, RuntimeError, WebSocketDisconnect, Refusal):
            await first_of(from_job(), to_job(), while_wanted())
    finally:
        if not (replaced := clients.get(id) is not socket):
            del clients[id]
        if stream:
            stream.close()
        with suppress(OSError, RuntimeError, WebSocketDisconnect):
            await socket.close(REPLACED if replaced else 1000)


def _job(service: Service, id: str, user: str | None) -> JobRow:
    with service.database.session() as session:
        return owned(session, JobRow, id, user)
