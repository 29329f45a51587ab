"""The dashboard, over the runs of the jobs that a caller may see."""

from pathlib import Path

from fastapi import APIRouter, Request
from sqlalchemy import select

from etude.dashboard.registry import RunLocation, RunRegistry
from etude.dashboard.routes import make_router
from etude.runs.folder import RunFolder
from etude.service.state import Service
from etude.service.store.tables import JobRow

MOST_RUNS = 200


def router_for(service: Service) -> APIRouter:
    def registry_of(request: Request) -> RunRegistry:
        query, scope = select(JobRow), request.scope["caller"].scope
        if scope is not None:
            query = query.filter_by(user=scope)
        if named := [id for key, id in request.query_params.items() if key in ("run", "a", "b")]:
            query = query.where(JobRow.id.in_(named))
        query = query.where(JobRow.spec["kind"].as_string() != "infer", JobRow.starts > 0)
        with service.database.session() as session:
            jobs = session.scalars(query.order_by(JobRow.created.desc()).limit(MOST_RUNS)).all()
            runs = {
                job.id: _place(job, path)
                for job in jobs
                if (path := service.home.run(job.id)).is_dir()
                and (job.steps or RunFolder(path).exists())
            }
        more = f"These are the newest {MOST_RUNS}. The page of an older job leads to its run."
        return RunRegistry("your jobs", runs, notes=(more,) if len(jobs) == MOST_RUNS else ())

    return make_router(registry_of, "service", service.memory)


def _place(job: JobRow, path: Path) -> RunLocation:
    error = job.reason if job.state == "failed" else None
    return RunLocation(path, path, f"{job.spec['name']} ({job.id})".strip(), job.state, error)
