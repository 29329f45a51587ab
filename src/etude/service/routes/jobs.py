"""Jobs: sending, watching and steering them, and fetching their files."""

import asyncio
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import FileResponse
from sqlalchemy import select
from starlette.requests import ClientDisconnect

from etude.runs.folder import RunFolder
from etude.service import processes
from etude.service.accounts import Caller
from etude.service.errors import Refusal, missing
from etude.service.routes.guard import Parts, Who
from etude.service.schemas import ALONE, NEW, JobSpec, JobView, Label, Resumption, State
from etude.service.state import Service
from etude.service.store.database import owned
from etude.service.store.tables import JobRow
from etude.system import files

router = APIRouter(prefix="/api", tags=["jobs"])

LOG_BYTES, TAIL_BYTES = 1 << 20, 1 << 16
Offset = Annotated[int, Query(ge=0, lt=1 << 40)]


@router.post("/uploads", status_code=201)
async def upload(service: Parts, caller: Who, request: Request) -> dict[str, str]:
    """The body is a zip file. Its id is its SHA-256."""
    await asyncio.to_thread(service.intake.check_room, caller.name)
    path, digest = (
        service.home.upload("").with_name(f".{secrets.token_hex(8)}{files.PARTIAL_SUFFIX}"),
        hashlib.sha256(),
    )
    try:
        path.parent.mkdir(exist_ok=True)
        with files.writing(path), path.open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
                digest.update(chunk)
        await asyncio.to_thread(service.intake.keep_upload, caller.name, digest.hexdigest(), path)
    except ClientDisconnect:
        raise Refusal(400, "The upload was cut off.") from None
    finally:
        path.unlink(missing_ok=True)
    return {"id": digest.hexdigest()}


@router.post("/jobs", status_code=201)
def submit(
    service: Parts,
    caller: Who,
    spec: JobSpec,
    idempotency_key: Annotated[Label | None, Header()] = None,
) -> JobView:
    """The same key and body give the same job."""
    id = service.intake.submit(caller.name, spec, idempotency_key or None)
    service.scheduler.wake()
    return job(service, caller, id)


@router.get("/jobs")
def jobs(
    service: Parts,
    caller: Who,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Offset = 0,
) -> list[JobView]:
    """Newest first."""
    wanted = {key: value for key, value in (("user", caller.scope), ("state", state)) if value}
    query = (
        select(JobRow)
        .filter_by(**wanted)
        .order_by(JobRow.created.desc())
        .limit(limit)
        .offset(offset)
    )
    with service.database.session() as session:
        return [_view(service, row) for row in session.scalars(query)]


@router.get("/jobs/{id}")
def job(service: Parts, caller: Who, id: str) -> JobView:
    return _view(service, _job(service, caller, id))


@router.post("/jobs/{id}/pause")
def pause(service: Parts, caller: Who, id: str) -> JobView:
    service.queue.halt(id, caller.scope, "paused")
    return job(service, caller, id)


@router.post("/jobs/{id}/cancel")
def cancel(service: Parts, caller: Who, id: str) -> JobView:
    service.queue.halt(id, caller.scope, "cancelled")
    return job(service, caller, id)


@router.post("/jobs/{id}/resume")
def resume(service: Parts, caller: Who, id: str, change: Resumption | None = None) -> JobView:
    """A paused, failed or cancelled job carries on from its checkpoint."""
    service.queue.resume(id, caller.scope, change.memory_gb if change else None)
    return job(service, caller, id)


@router.delete("/jobs/{id}", status_code=204)
def delete(service: Parts, caller: Who, id: str) -> None:
    """With its files. It must have ended."""
    service.queue.delete(id, caller.scope)
    service.memory.forget(service.home.run(id))


@router.get("/jobs/{id}/logs", response_class=Response)
def log(service: Parts, caller: Who, id: str, offset: Offset = 0) -> Response:
    """At most 1 MiB, from the byte `offset`."""
    path, text = service.home.job(_job(service, caller, id).id) / processes.LOG, b""
    with suppress(FileNotFoundError), path.open("rb") as file:
        text = os.pread(file.fileno(), LOG_BYTES, offset)
    return Response(text, headers={"X-Content-Type-Options": "nosniff"}, media_type="text/plain")


@router.get("/jobs/{id}/checkpoints")
def checkpoints(service: Parts, caller: Who, id: str) -> list[dict[str, Any]]:
    run = RunFolder(service.home.run(_job(service, caller, id).id))
    best, sizes = run.best(steps := run.checkpoints()), listing(run.path)
    return [
        {
            "step": step,
            "best": step == best,
            "path": own,
            "bytes": sum(n for k, n in sizes.items() if k.startswith(own)),
        }
        for step, path in steps.items()
        for own in [f"{path.relative_to(run.path)}/"]
    ]


@router.get("/jobs/{id}/files")
def run_files(service: Parts, caller: Who, id: str) -> dict[str, int]:
    """The size of each file in its run folder."""
    return listing(service.home.run(_job(service, caller, id).id))


@router.get("/jobs/{id}/files/{name:path}", response_class=FileResponse)
def run_file(service: Parts, caller: Who, id: str, name: str) -> Response:
    return file_in(service.home.run(_job(service, caller, id).id), name)


def listing(folder: Path) -> dict[str, int]:
    sizes = {}
    for inner, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(inner, name) for name in names if not name.startswith(".")):
            with suppress(FileNotFoundError):  # a running job prunes
                sizes[str(path.relative_to(folder))] = path.lstat().st_size
    return sizes


def file_in(folder: Path, name: str) -> Response:
    with suppress(OSError, ValueError):
        if (path := (folder / name).resolve()).is_relative_to(folder) and path.is_file():
            kind = "application/octet-stream"
            if path.suffix == ".jsonl" and path.parent == folder and path.stat().st_size < 1 << 26:
                return Response(path.read_bytes(), media_type=kind)  # it may be growing
            return FileResponse(path, media_type=kind)
    raise missing(f"file {name!a}")


def _job(service: Service, caller: Caller, id: str) -> JobRow:
    with service.database.session() as session:
        return owned(session, JobRow, id, caller.scope)


def _view(service: Service, job: JobRow) -> JobView:
    step, reason = job.step, job.reason
    if job.state == "running":
        step = _last_step(RunFolder(service.home.run(job.id)).metrics_file) or step
        reason = f"It is saving, and will then be {job.after}." * (job.after != "queued")
    elif job.state == "queued":
        alone = job.on_client and job.id not in service.queue.clients
        waits = ALONE if alone else service.scheduler.reasons.get(job.id, "")
        reason = f"{reason} {waits}".strip() or NEW
    own = {key: job.spec[key] for key in ("name", "kind", "client")}
    own |= {"reason": reason, "step": step if job.steps else None}
    return JobView(
        **{key: own[key] if key in own else getattr(job, key) for key in JobView.model_fields}
    )


def _last_step(metrics: Path) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        *_, last = files.scan_lines(metrics, max(metrics.stat().st_size - TAIL_BYTES, 0))
        return int((last.parse() or {})["step"])
    return None
