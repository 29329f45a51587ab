"""The Tinker API's lists of sessions, training runs and checkpoints, and a checkpoint's files."""

import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from etude.service.errors import HttpError
from etude.service.routes.guard import CallerDep, Json, Limit, Offset, ServiceDep
from etude.service.routes.jobs import file_response, file_sizes
from etude.service.store.database import get_owned
from etude.service.store.tables import AdapterRow, CheckpointRow, SamplerRow, SessionRow
from etude.service.tinker import bodies
from etude.service.tinker.exports import LINK_SECONDS
from etude.service.tinker.store import SCHEME, named_checkpoints

router = APIRouter(prefix="/api/v1", tags=["tinker"])

CHECKPOINT = "/training_runs/{run}/checkpoints/{kind}/{name}"
TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
"""A checkpoint's type, by the middle part of its path."""


def _checkpoint(
    service: ServiceDep, caller: CallerDep, run: str, kind: str, name: str
) -> CheckpointRow:
    return service.tinker.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}")


CheckpointDep = Annotated[CheckpointRow, Depends(_checkpoint)]


@router.get("/training_runs")
def runs(service: ServiceDep, caller: CallerDep, limit: Limit = 20, offset: Offset = 0) -> Json:
    query = select(AdapterRow).filter_by(user=caller.name).order_by(AdapterRow.created.desc())
    with service.database.session() as db:
        rows, cursor = _page(db, query, limit, offset)
        return {"training_runs": [_run_view(db, row) for row in rows], "cursor": cursor}


@router.get("/training_runs/{run}")
def run(service: ServiceDep, caller: CallerDep, run: str) -> Json:
    with service.database.session() as db:
        return _run_view(db, get_owned(db, AdapterRow, run, caller.name))


@router.get("/training_runs/{run}/checkpoints")
def checkpoints_of_run(service: ServiceDep, caller: CallerDep, run: str) -> Json:
    with service.database.session() as db:
        return {"checkpoints": _checkpoint_views(db, get_owned(db, AdapterRow, run, caller.name))}


@router.get("/checkpoints")
def checkpoints(
    service: ServiceDep, caller: CallerDep, limit: Limit = 100, offset: Offset = 0
) -> Json:
    with service.database.session() as db:
        rows, cursor = _page(db, named_checkpoints(caller.name), limit, offset)
        return {"checkpoints": list(map(_checkpoint_view, rows)), "cursor": cursor}


@router.post("/weights_info")
def weights_info(service: ServiceDep, caller: CallerDep, body: bodies.CheckpointRef) -> Json:
    checkpoint = service.tinker.checkpoint(caller.name, body.tinker_path)
    adapter = service.tinker.adapter(caller.name, checkpoint.adapter)
    layers = {key: value for key, value in adapter.lora.items() if key.startswith("train_")}
    return {"base_model": adapter.base, "is_lora": True, "lora_rank": adapter.lora["rank"]} | layers


@router.delete(CHECKPOINT, status_code=204)
def delete_checkpoint(service: ServiceDep, checkpoint: CheckpointDep) -> None:
    service.tinker.delete_checkpoints(CheckpointRow.id == checkpoint.id)


@router.put(CHECKPOINT + "/ttl", status_code=204)
def set_ttl(service: ServiceDep, checkpoint: CheckpointDep, body: bodies.SetTtl) -> None:
    service.database.update(checkpoint, expires=body.ttl_seconds and time.time() + body.ttl_seconds)


@router.get(CHECKPOINT + "/files")
def checkpoint_files(service: ServiceDep, checkpoint: CheckpointDep) -> dict[str, int]:
    """Returns the size of each file of a checkpoint, a peft adapter. This route is Etude's own."""
    return file_sizes(service.data_dir.checkpoint(checkpoint.folder))


@router.get(CHECKPOINT + "/files/{file}", response_class=Response)
def checkpoint_file(service: ServiceDep, checkpoint: CheckpointDep, file: str) -> Response:
    return file_response(service.data_dir.checkpoint(checkpoint.folder), file)


@router.get(CHECKPOINT + "/external_weights_urls")
def links(service: ServiceDep, checkpoint: CheckpointDep, request: Request) -> Json:
    """Returns a signed link to each of a checkpoint's files."""
    folder = checkpoint.folder
    expires = int(time.time()) + LINK_SECONDS
    urls = {}
    for file in file_sizes(service.data_dir.checkpoint(folder)):
        link = request.url_for("signed_file", folder=folder, file=file)
        signature = service.signer.sign(folder, file, expires)
        urls[file] = str(link.include_query_params(expires=expires, signature=signature))
    return {"urls": urls, "expires": _iso_time(expires)}


@router.get("/signed/{folder}/{file}", response_class=Response)
def signed_file(
    service: ServiceDep, folder: str, file: str, expires: int = 0, signature: str = ""
) -> Response:
    """Serves a file by a signed link, which needs no key."""
    expected = service.signer.sign(folder, file, expires)
    if not secrets.compare_digest(signature.encode(), expected.encode()) or expires < time.time():
        raise HttpError(401, "The link is wrong, or has expired.")
    return file_response(service.data_dir.checkpoint(folder), file)


@router.get("/sessions")
def sessions(service: ServiceDep, caller: CallerDep, limit: Limit = 20, offset: Offset = 0) -> Json:
    query = select(SessionRow.id).filter_by(user=caller.name).order_by(SessionRow.created.desc())
    with service.database.session() as db:
        return {"sessions": _page(db, query, limit, offset)[0]}


@router.get("/sessions/{id}")
def session(service: ServiceDep, caller: CallerDep, id: str) -> Json:
    with service.database.session() as db:
        return {
            "user_metadata": get_owned(db, SessionRow, id, caller.name).labels,
            "training_run_ids": db.scalars(select(AdapterRow.id).filter_by(session=id)).all(),
            "sampler_ids": db.scalars(select(SamplerRow.id).filter_by(session=id)).all(),
        }


def _page(db: Session, query: Select[Any], limit: int, offset: int) -> tuple[list[Any], Json]:
    """Returns one page of a query's rows, and its cursor."""
    total = db.scalar(select(func.count()).select_from(query.subquery()))
    rows = list(db.scalars(query.limit(limit).offset(offset)))
    return rows, {"offset": offset, "limit": limit, "total_count": total}


def _run_view(db: Session, adapter: AdapterRow) -> Json:
    newest = {view["checkpoint_type"]: view for view in reversed(_checkpoint_views(db, adapter))}
    return {
        "training_run_id": adapter.id,
        "base_model": adapter.base,
        "model_owner": adapter.user,
        "is_lora": True,
        "lora_rank": adapter.lora["rank"],
        "last_request_time": _iso_time(adapter.used),
        "last_checkpoint": newest.get("training"),
        "last_sampler_checkpoint": newest.get("sampler"),
        "user_metadata": adapter.labels,
    }


def _checkpoint_views(db: Session, adapter: AdapterRow) -> list[Json]:
    rows = db.scalars(named_checkpoints(adapter.user).filter_by(adapter=adapter.id))
    return list(map(_checkpoint_view, rows))


def _checkpoint_view(row: CheckpointRow) -> Json:
    id = row.id.removeprefix(f"{SCHEME}{row.adapter}/")
    return {
        "checkpoint_id": id,
        "checkpoint_type": TYPES[id.partition("/")[0]],
        "time": _iso_time(row.created),
        "tinker_path": row.id,
        "size_bytes": row.size,
        "user_metadata": row.labels,
        "expires_at": row.expires and _iso_time(row.expires),
    }


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
