"""The Tinker API's sessions, training and sampling. Not even an admin reaches another's."""

import asyncio
import secrets
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect

from etude.core.errors import InputError
from etude.service.errors import Refusal
from etude.service.routes.failures import Json
from etude.service.routes.guard import Parts, Who
from etude.service.tinker import bodies, protobuf, sampling

router = APIRouter(prefix="/api/v1", tags=["tinker"])

POLL_SECONDS = 25
"""The client gives up after 45, and asks again at once."""
SAMPLE = "sample-"
SAVES = {
    "save_weights": "weights",
    "save_weights_for_sampler": "sampler_weights",
    "save_weights_external": "external_weights",
}
"""The kind of checkpoint that each route saves."""

Table = dict[str, Any]


@router.post("/client/config")
async def client_config(service: Parts) -> Table:
    return {"fwdbwd_max_chunk_bytes_count": int(min(5e6, service.config.body_mb * 5e5))}


@router.post("/client/dynamic_config")
async def dynamic_config() -> Table:
    return {}


@router.post("/telemetry")
async def telemetry() -> Table:
    """It is not read."""
    return {"status": "accepted"}


@router.get("/get_server_capabilities")
async def capabilities(service: Parts) -> Table:
    can = {"trainable": True, "sampleable": True}
    return {"supported_models": [{"model_name": name} | can for name in service.catalogue.sources]}


@router.post("/create_session")
def create_session(service: Parts, caller: Who, body: bodies.NewSession) -> Table:
    return {"session_id": service.library.open(caller.name, body.user_metadata or {})}


@router.post("/session_heartbeat")
def heartbeat(service: Parts, caller: Who, body: bodies.OfSession) -> Table:
    service.library.touch(caller.name, body.session_id)
    return {}


@router.post("/sessions/{id}/finish", status_code=204)
async def finish_session(service: Parts, caller: Who, id: str) -> None:
    await service.training.finish(caller.name, id)


@router.post("/create_model")
async def create_model(service: Parts, caller: Who, body: bodies.CreateModel) -> Table:
    return service.training.create(caller.name, body)


@router.post("/load_weights")
async def load_weights(service: Parts, caller: Who, body: bodies.LoadWeights) -> Table:
    return service.training.load(caller.name, body)


@router.post("/get_info")
def get_info(service: Parts, caller: Who, body: bodies.OfModel) -> Table:
    adapter = service.library.adapter(caller.name, body.model_id)
    named = {"model_name": adapter.base}
    lora = {"is_lora": True, "lora_rank": adapter.lora["rank"]}
    source = service.catalogue.base(adapter.base)
    data = named | {"tokenizer_id": None if source.startswith("/") else source}
    return {"model_id": adapter.id, "model_data": data, **named, **lora}


@router.post("/unload_model")
async def unload_model(service: Parts, caller: Who, body: bodies.OfModel) -> Table:
    base = service.library.source(service.library.adapter(caller.name, body.model_id).base)
    work = partial(service.training.unload, caller.name, body.model_id)
    return service.futures.start(caller.name, f"{body.model_id}:unload", base, work)


@router.post("/forward_backward")
async def forward_backward(service: Parts, caller: Who, request: Request) -> Table:
    """The body is a ForwardBackwardRequest, in protobuf."""
    try:
        heading = protobuf.Heading.FromString(body := await request.body())
    except (DecodeError, ClientDisconnect):
        raise InputError("The body must be protobuf, as tinker 0.43 sends it.") from None
    work = partial(service.training.forward, body, not heading.forward_only)
    return service.training.in_turn(caller.name, heading.model_id, heading.seq_id, work)


@router.post("/optim_step")
async def optim_step(service: Parts, caller: Who, body: bodies.InTurn) -> Table:
    work = partial(service.training.step, body.model_extra or {})
    return service.training.in_turn(caller.name, body.model_id, body.seq_id, work)


@router.post("/save_weights")
@router.post("/save_weights_for_sampler")
@router.post("/save_weights_external")
async def save_weights(service: Parts, caller: Who, body: bodies.InTurn, request: Request) -> Table:
    kind = SAVES[request.url.path.rpartition("/")[2]]
    work = partial(service.training.save, body.model_extra or {}, kind)
    return service.training.in_turn(caller.name, body.model_id, body.seq_id, work)


@router.post("/create_sampling_session")
def create_sampler(service: Parts, caller: Who, body: bodies.NewSampler) -> Table:
    id = service.library.add_sampler(
        caller.name, body.session_id, body.sampling_session_seq_id, body
    )
    return {"sampling_session_id": id}


@router.get("/samplers/{id}")
def sampler(service: Parts, caller: Who, id: str) -> Table:
    return {"sampler_id": id, **service.library.sampler(caller.name, id).model_dump()}


@router.post("/asample")
async def sample(service: Parts, caller: Who, body: bodies.SampleBody) -> Table:
    user, own, count = caller.name, body.sampling_session_id, body.num_samples
    base, adapter = service.library.locate(
        user, service.library.sampler(user, own) if own else body
    )
    # The client's numbers begin again with each copy of a sampler, so the body tells them apart.
    same = f"{own}:{body.seq_id}:{hash(body.model_dump_json())}"
    id = SAMPLE + (same if own and body.seq_id is not None else secrets.token_hex(12))
    work = partial(sampling.sample, service.fleet, user, base, adapter, body)
    promise = service.futures.start(user, id, base, work, count)
    return promise | {"sample_sequence_ids": [f"{id}:{i}" for i in range(count)]}


@router.post("/retrieve_future")
async def retrieve_future(service: Parts, caller: Who, body: bodies.Retrieve) -> Response:
    """408 while it is pending. A request that failed is a 200 with an `error`."""
    if (pending := service.futures.find(caller.name, id := body.request_id)) is None:
        said = "You have no such request. The service may have been restarted."
        raise Refusal(410 if id.startswith(SAMPLE) else 404, said)  # on 410, it samples again
    if not (await asyncio.wait([pending.task], timeout=POLL_SECONDS))[0]:
        reason = service.fleet.why_waiting(pending.base)
        state = {"queue_state": "paused_capacity" if reason else "active"}
        return Json(
            {"type": "try_again", "request_id": id, "queue_state_reason": reason} | state, 408
        )
    service.futures.expire(caller.name, id)
    answer = pending.task.result()
    return (
        Response(answer, media_type=protobuf.MEDIA_TYPE)
        if isinstance(answer, bytes)
        else Json(answer)
    )
