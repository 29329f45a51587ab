"""The Tinker API's lists of training runs and checkpoints, and a checkpoint's files."""

import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Select, func, or_, select, update
from sqlalchemy.orm import Session as Db

from etude.service.errors import Refusal
from etude.service.routes.guard import Parts, Who
from etude.service.routes.jobs import Offset, file_in, listing
from etude.service.store.database import owned
from etude.service.store.tables import AdapterRow, Checkpoint, SamplerRow, Session
from etude.service.tinker import bodies
from etude.service.tinker.exports import LINK_SECONDS
from etude.service.tinker.library import KINDS, SCHEME

router = APIRouter(prefix="/api/v1", tags=["tinker"])

ONE = "/training_runs/{run}/checkpoints/{kind}/{name}"
Limit = Annotated[int, Query(ge=1, le=1000)]
Table = dict[str, Any]


@router.get("/training_runs")
def runs(service: Parts, caller: Who, limit: Limit = 20, offset: Offset = 0) -> Table:
    query = select(AdapterRow).filter_by(user=caller.name).order_by(AdapterRow.created.desc())
    with service.database.session() as db:
        rows, cursor = _page(db, query, limit, offset)
        return {"training_runs": [_run(db, row) for row in rows], "cursor": cursor}


@router.get("/training_runs/{run}")
def run(service: Parts, caller: Who, run: str) -> Table:
    with service.database.session() as db:
        return _run(db, owned(db, AdapterRow, run, caller.name))


@router.get("/training_runs/{run}/checkpoints")
def checkpoints_of_run(service: Parts, caller: Who, run: str) -> Table:
    with service.database.session() as db:
        query = named(caller.name).filter_by(adapter=owned(db, AdapterRow, run, caller.name).id)
        return {"checkpoints": list(map(_checkpoint, db.scalars(query)))}


@router.get("/checkpoints")
def checkpoints(service: Parts, caller: Who, limit: Limit = 100, offset: Offset = 0) -> Table:
    with service.database.session() as db:
        rows, cursor = _page(db, named(caller.name), limit, offset)
        return {"checkpoints": list(map(_checkpoint, rows)), "cursor": cursor}


@router.post("/weights_info")
def weights_info(service: Parts, caller: Who, body: bodies.OfPath) -> Table:
    library = service.library
    adapter = library.adapter(
        caller.name, library.checkpoint(caller.name, body.tinker_path).adapter
    )
    layers = {key: value for key, value in adapter.lora.items() if key.startswith("train_")}
    return {
        "base_model": adapter.base,
        "is_lora": True,
        "lora_rank": adapter.lora["rank"],
        **layers,
    }


@router.delete(ONE, status_code=204)
def delete_checkpoint(service: Parts, caller: Who, run: str, kind: str, name: str) -> None:
    found = service.library.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}")
    service.library.remove(Checkpoint.id == found.id)


@router.put(ONE + "/ttl", status_code=204)
def set_lifetime(
    service: Parts, caller: Who, run: str, kind: str, name: str, body: bodies.Lifetime
) -> None:
    found = service.library.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}")
    expires = body.ttl_seconds and time.time() + body.ttl_seconds
    with service.database.session() as db:
        db.execute(update(Checkpoint).filter_by(id=found.id).values(expires=expires))


@router.get(ONE + "/files")
def checkpoint_files(service: Parts, caller: Who, run: str, kind: str, name: str) -> dict[str, int]:
    """Etude's own. A checkpoint is a peft adapter."""
    found = service.library.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}")
    return listing(service.home.checkpoint(found.folder))


@router.get(ONE + "/files/{file}", response_class=Response)
def checkpoint_file(
    service: Parts, caller: Who, run: str, kind: str, name: str, file: str
) -> Response:
    found = service.library.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}")
    return file_in(service.home.checkpoint(found.folder), file)


@router.get(ONE + "/external_weights_urls")
def links(service: Parts, caller: Who, run: str, kind: str, name: str, request: Request) -> Table:
    """A signed link to each of a checkpoint's files."""
    folder = service.library.checkpoint(caller.name, f"{SCHEME}{run}/{kind}/{name}").folder
    expires, urls = int(time.time()) + LINK_SECONDS, {}
    for file in listing(service.home.checkpoint(folder)):
        link = request.url_for("signed_file", folder=folder, file=file)
        signature = service.signer.sign(folder, file, expires)
        urls[file] = str(link.include_query_params(expires=expires, signature=signature))
    return {"urls": urls, "expires": _time(expires)}


@router.get("/signed/{folder}/{file}", response_class=Response)
def signed_file(
    service: Parts, folder: str, file: str, expires: int = 0, signature: str = ""
) -> Response:
    """It takes no key, since the link is one."""
    expected = service.signer.sign(folder, file, expires)
    if not secrets.compare_digest(signature.encode(), expected.encode()) or expires < time.time():
        raise Refusal(401, "The link is wrong, or has expired.")
    return file_in(service.home.checkpoint(folder), file)


@router.get("/sessions")
def sessions(service: Parts, caller: Who, limit: Limit = 20, offset: Offset = 0) -> Table:
    query = select(Session.id).filter_by(user=caller.name).order_by(Session.created.desc())
    with service.database.session() as db:
        return {"sessions": _page(db, query, limit, offset)[0]}


@router.get("/sessions/{id}")
def session(service: Parts, caller: Who, id: str) -> Table:
    with service.database.session() as db:
        labels = owned(db, Session, id, caller.name).labels
        ids = (
            db.scalars(select(table.id).filter_by(session=id)).all()
            for table in (AdapterRow, SamplerRow)
        )
        return dict(
            zip(("training_run_ids", "sampler_ids"), ids, strict=True), user_metadata=labels
        )


def named(user: str) -> Select[Any]:
    """Newest first."""
    alive = or_(Checkpoint.expires.is_(None), Checkpoint.expires > time.time())
    return (
        select(Checkpoint)
        .filter_by(user=user, listed=True)
        .where(alive)
        .order_by(Checkpoint.created.desc())
    )


def _page(db: Db, query: Select[Any], limit: int, offset: int) -> tuple[list[Any], Table]:
    total = db.scalar(select(func.count()).select_from(query.subquery()))
    rows = list(db.scalars(query.limit(limit).offset(offset)))
    return rows, {"offset": offset, "limit": limit, "total_count": total}


def _run(db: Db, adapter: AdapterRow) -> Table:
    own = [
        _checkpoint(row) for row in db.scalars(named(adapter.user).filter_by(adapter=adapter.id))
    ]
    last = {row["checkpoint_type"]: row for row in reversed(own)}
    return {
        "training_run_id": adapter.id,
        "base_model": adapter.base,
        "model_owner": adapter.user,
        "is_lora": True,
        "lora_rank": adapter.lora["rank"],
        "last_request_time": _time(adapter.used),
        "last_checkpoint": last.get("training"),
        "last_sampler_checkpoint": last.get("sampler"),
        "user_metadata": adapter.labels,
    }


def _checkpoint(row: Checkpoint) -> Table:
    id = row.id.removeprefix(f"{SCHEME}{row.adapter}/")
    return {
        "checkpoint_id": id,
        "checkpoint_type": KINDS[id.partition("/")[0]],
        "time": _time(row.created),
        "tinker_path": row.id,
        "size_bytes": row.size,
        "user_metadata": row.labels,
        "expires_at": row.expires and _time(row.expires),
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
