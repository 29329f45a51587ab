"""The WebSocket on which a client plays a job's episodes. The service only relays its messages."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from etude.service.errors import HttpError
from etude.service.routes.guard import CallerDep, ServiceDep, api_key_of
from etude.service.schemas import LEASE_TAKEN
from etude.service.store.tables import JobRow
from etude.system.rpc import Stream, first_of

router = APIRouter()


@router.websocket("/api/jobs/{id}/lease")
async def lease(service: ServiceDep, caller: CallerDep, socket: WebSocket, id: str) -> None:
    """Relays between a client and its job's process, until that ends. Only the owner may attach."""
    if not service.database.get(JobRow, id, caller.name).on_client:
        raise HttpError(409, f"The job {id} plays its episodes on the service.")
    await socket.accept()
    clients = service.queue.clients
    clients[id] = socket
    stream = None

    async def from_job() -> None:
        nonlocal stream
        while (stream := await Stream.to(service.data_dir.socket(id))) is None:
            await asyncio.sleep(0.05)
        async for data in stream:
            await socket.send_bytes(data)

    async def to_job() -> None:
        while data := (await socket.receive()).get("bytes"):
            if stream:
                await stream.send(data)

    async def while_lease_is_valid() -> None:
        while clients.get(id) is socket and service.accounts.authenticate(api_key_of(socket)):
            job = await asyncio.to_thread(service.database.get, JobRow, id, None)
            if job.state not in ("queued", "running"):
                return
            await asyncio.sleep(0.5)

    try:
        await asyncio.to_thread(service.queue.resume, id, None, if_detached=True)
        with suppress(OSError, RuntimeError, WebSocketDisconnect, HttpError):
            await first_of(from_job(), to_job(), while_lease_is_valid())
    finally:
        replaced = clients.get(id) is not socket
        if not replaced:
            del clients[id]
        if stream:
            stream.close()
        with suppress(OSError, RuntimeError, WebSocketDisconnect):
            await socket.close(LEASE_TAKEN if replaced else 1000)
