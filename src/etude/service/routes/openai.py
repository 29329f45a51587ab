"""OpenAI's models, completions and chat completions, for base models and a user's checkpoints."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import select

from etude.chat.openai import ChatRequest, failure
from etude.core.errors import EtudeError, InputError
from etude.data import limits
from etude.model.source import Source
from etude.service.catalogue import JOB
from etude.service.errors import Refusal
from etude.service.models.requests import Completion
from etude.service.routes import openai_bodies as bodies
from etude.service.routes.checkpoints import named
from etude.service.routes.failures import Json
from etude.service.routes.guard import Parts, Who
from etude.service.state import Service
from etude.service.store.tables import JobRow
from etude.service.tinker.bodies import Weights
from etude.service.tinker.library import SCHEME
from etude.system.rpc import first_of

router = APIRouter(prefix="/v1", tags=["openai"])

QUEUED_SECONDS = 60
"""How long a request waits for its model to be given resources."""
LISTED = 1000


@router.get("/models")
def models(service: Parts, caller: Who) -> dict[str, Any]:
    jobs = (
        select(JobRow)
        .where(JobRow.user == caller.name, JobRow.step > 0)
        .order_by(JobRow.created.desc())
    )
    jobs = jobs.where(JobRow.spec["kind"].as_string() == "train")
    with service.database.session() as db:
        own = [(JOB + job.id, job.created) for job in db.scalars(jobs.limit(LISTED))]
        own += [(row.id, row.created) for row in db.scalars(named(caller.name).limit(LISTED))]
    rows = [(name, 0.0, "etude") for name in service.catalogue.sources]
    rows += [(name, created, caller.name) for name, created in own]
    listed = ({"id": n, "object": "model", "created": int(t), "owned_by": by} for n, t, by in rows)
    return {"object": "list", "data": list(listed)}


@router.get("/models/{name:path}")
def model(service: Parts, caller: Who, name: str) -> dict[str, Any]:
    _locate(service, caller.name, name[:512] if name.isascii() else "")
    return {"id": name, "object": "model", "created": 0, "owned_by": "etude"}


@router.post("/chat/completions")
async def chat(service: Parts, caller: Who, body: bodies.ChatBody, request: Request) -> Response:
    base, adapter = await asyncio.to_thread(_locate, service, caller.name, body.model)
    given = {"messages": body.messages, "tools": body.tools, "stop": body.stop}
    limits.check_row(given := given | (body.model_extra or {}), "The request")
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs = true.")
    draws = body.draws(
        adapter, body.max_completion_tokens or body.max_tokens or -1, body.top_logprobs
    )
    order = Completion(
        draws, await asyncio.to_thread(ChatRequest.read, given), body.logprobs, False, None
    )
    return await _answer(service, caller.name, base, order, body, request)


@router.post("/completions")
async def completions(
    service: Parts, caller: Who, body: bodies.TextBody, request: Request
) -> Response:
    base, adapter = await asyncio.to_thread(_locate, service, caller.name, body.model)
    draws = body.draws(adapter, body.max_tokens, body.logprobs or 0)
    order = Completion(draws, body.prompts, body.logprobs is not None, body.echo, None)
    return await _answer(service, caller.name, base, order, body, request)


def _locate(service: Service, user: str, name: str) -> tuple[Source, Path | None]:
    if name.startswith(SCHEME):
        return service.library.locate(user, Weights(model_path=name))
    source = Source.find(service.catalogue.find(name, user))
    return source.base, source.adapter


async def _answer(
    service: Service,
    user: str,
    base: Source,
    order: Completion,
    body: bodies.CompletionOptions,
    request: Request,
) -> Response:
    """A stream begins with its first piece, so that a refusal still has its status."""
    is_chat = isinstance(order.prompts, ChatRequest)
    head = {
        "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
        "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
        "created": int(time.time()),
        "model": body.model,
    }
    pieces = _pieces(service, user, base, order, body.stream)
    first = await first_of(_next(pieces), _gone(request), _unplaced(service, base))
    if not body.stream:
        await anext(pieces, None)
        for choice in first["choices"] if is_chat else ():
            choice["message"] = choice.pop("delta")
            for call in choice["message"].get("tool_calls", ()):
                del call["index"]
        return Json(head | first)

    async def events() -> AsyncIterator[str]:
        chunk = first
        try:
            while chunk:
                rows = [{"choices": [choice]} for choice in chunk["choices"]]
                if "usage" in chunk and body.stream_options.include_usage:
                    rows.append(chunk | {"choices": []})
                yield "".join(f"data: {json.dumps(head | row)}\n\n" for row in rows)
                chunk = await anext(pieces, None)
        except EtudeError as error:
            yield f"data: {json.dumps(failure(str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def _pieces(
    service: Service, user: str, base: Source, order: Completion, streams: bool
) -> AsyncIterator[dict[str, Any]]:
    """The last has the usage."""
    prompts = 1 if isinstance(order.prompts, ChatRequest) else len(order.prompts)
    fleet, inbox = service.fleet, asyncio.Queue[Any]()
    release = fleet.hold(user, prompts * order.draws.count)
    with fleet.listening(inbox.put_nowait) as number:
        order = replace(order, stream=number if streams else None)
        task = asyncio.create_task(fleet.call(base, user, "complete", order, once=streams))
        task.add_done_callback(lambda _: inbox.put_nowait(None))
        task.add_done_callback(lambda _: release())
        try:
            while choices := await inbox.get():
                yield {"choices": choices}
            yield dict(zip(("choices", "usage"), task.result(), strict=True))
        finally:
            task.cancel()


async def _next(pieces: AsyncIterator[Any]) -> Any:
    return await anext(pieces)


async def _gone(request: Request) -> None:
    await request.receive()
    raise Refusal(499, "The client has gone.")


async def _unplaced(service: Service, base: Source) -> None:
    await asyncio.sleep(QUEUED_SECONDS)
    while not (reason := service.fleet.why_waiting(base)):
        await asyncio.sleep(1)
    raise Refusal(503, reason)
