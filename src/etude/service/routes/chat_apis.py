"""Completions in OpenAI's APIs and Anthropic's, all under the same limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from etude.chat.apis import CHAT_APIS, COUNTING_PATHS
from etude.chat.openai_writer import context_exceeded
from etude.core.errors import EtudeError
from etude.core.policy import ContextFull
from etude.model.source import Source
from etude.service.errors import HttpError
from etude.service.models.api_calls import (
    OPENAI_BODIES,
    ApiCall,
    ReplyChunk,
    read_call,
    write_failure,
)
from etude.service.models.manager import ModelManager
from etude.service.routes.guard import CallerDep, ServiceDep, body_of, body_schema, error_response
from etude.service.routes.openai import locate_model
from etude.service.state import Service
from etude.system.rpc import first_of

router = APIRouter(prefix="/v1", tags=["completions"])

MAX_QUEUED_SECONDS = 60
"""How long a request waits for its model to be given resources."""
JSON = "application/json"


def _endpoint(path: str) -> Callable[..., Awaitable[Response]]:
    async def serve(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
        user, data = caller.name, await body_of(request)
        call = await service.offloader.run(user, len(data), read_call, path, data)
        base, adapter = await asyncio.to_thread(locate_model, service, user, call.model)
        answer = _count if path in COUNTING_PATHS else _complete
        try:
            work = answer(service, user, base, adapter, call)
            return await _wait_for_model(work, service.models, base, request)
        except ContextFull as error:
            return error_response(400, context_exceeded(str(error)), code="context_length_exceeded")

    return serve


for _path in OPENAI_BODIES | {**CHAT_APIS, **COUNTING_PATHS}:
    _schema = body_schema(OPENAI_BODIES.get(_path))
    router.post(f"/{_path}", name=_path, openapi_extra=_schema)(_endpoint(_path))


async def _wait_for_model(
    work: Coroutine[Any, Any, Response], models: ModelManager, base: Source, request: Request
) -> Response:
    """Awaits a model's work, unless the client leaves or the model gets no resources."""

    async def fail_on_disconnect() -> None:
        await request.receive()
        raise HttpError(499, "The client has gone.")

    async def fail_if_unscheduled() -> None:
        await asyncio.sleep(MAX_QUEUED_SECONDS)
        while not (reason := models.why_waiting(base)):
            await asyncio.sleep(1)
        raise HttpError(503, reason)

    response: Response = await first_of(work, fail_on_disconnect(), fail_if_unscheduled())
    return response


async def _count(
    service: Service, user: str, base: Source, adapter: Path | None, call: ApiCall
) -> Response:
    release = service.models.reserve(user, 1)
    try:
        data = await service.models.call(base, user, "count_tokens", call.request, adapter)
    finally:
        release()
    return Response(data, media_type=JSON)


async def _complete(
    service: Service, user: str, base: Source, adapter: Path | None, call: ApiCall
) -> Response:
    """A stream begins only with its first events, so that a refusal still has its own status."""
    chunks = _generate(service.models, user, base, adapter, call)
    first = await anext(chunks)
    if not call.is_stream:
        await anext(chunks, None)
        return Response(first.data, media_type=JSON)

    async def events(chunk: ReplyChunk) -> AsyncIterator[bytes]:
        yield chunk.data
        try:
            async for chunk in chunks:
                yield chunk.data
        except EtudeError as error:
            writer = chunk.writer
            yield await service.offloader.run(user, writer.size, write_failure, writer, str(error))

    return StreamingResponse(events(first), media_type="text/event-stream")


async def _generate(
    models: ModelManager, user: str, base: Source, adapter: Path | None, call: ApiCall
) -> AsyncIterator[ReplyChunk]:
    release = models.reserve(user, call.sequences)
    inbox = asyncio.Queue[ReplyChunk | None]()
    with models.open_stream(inbox.put_nowait) as stream_id:
        arguments = call.request, adapter, stream_id
        work = models.call(base, user, "complete", *arguments, retry=not call.is_stream)
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: inbox.put_nowait(None))
        task.add_done_callback(lambda _: release())
        try:
            while chunk := await inbox.get():
                yield chunk
            yield task.result()
        finally:
            task.cancel()
