"""The dashboard's routes, over the runs of the jobs that a caller may see."""

from pathlib import Path

from fastapi import APIRouter, Request
from sqlalchemy import select

from etude.dashboard.registry import RunLocation, RunRegistry
from etude.dashboard.routes import make_router
from etude.runs.folder import RunFolder
from etude.service.state import Service
from etude.service.store.tables import JobRow

MAX_RUNS = 200


def router_for(service: Service) -> APIRouter:
    def registry_of(request: Request) -> RunRegistry:
        query = select(JobRow)
        scope = request.scope["caller"].scope
        if scope is not None:
            query = query.filter_by(user=scope)
        if named := [id for key, id in request.query_params.items() if key in ("run", "a", "b")]:
            query = query.where(JobRow.id.in_(named))
        query = query.where(JobRow.spec["kind"].as_string() != "infer", JobRow.starts > 0)
        with service.database.session() as db:
            jobs = db.scalars(query.order_by(JobRow.created.desc()).limit(MAX_RUNS)).all()
        runs = {}
        for job in jobs:
            path = service.data_dir.run(job.id)
            if path.is_dir() and (job.steps or RunFolder(path).exists()):
                runs[job.id] = _location(job, path)
        note = f"These are the newest {MAX_RUNS}. The page of an older job leads to its run."
        return RunRegistry("your jobs", runs, notes=(note,) if len(jobs) == MAX_RUNS else ())

    return make_router(registry_of, "service", service.page_cache)


def _location(job: JobRow, path: Path) -> RunLocation:
    error = job.reason if job.state == "failed" else None
    return RunLocation(path, path, f"{job.spec['name']} ({job.id})".strip(), job.state, error)
