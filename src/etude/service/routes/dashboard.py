"""The dashboard, over the runs of the jobs that a caller may see."""

from pathlib import Path

from fastapi import APIRouter, Request
from sqlalchemy import select

from etude.dashboard.routes import make_router
from etude.dashboard.shelf import Place, Shelf
from etude.runs.folder import RunFolder
from etude.service.parts import Service
from etude.service.store.tables import Job

MOST_RUNS = 200


def router_for(service: Service) -> APIRouter:
    def shelf_of(request: Request) -> Shelf:
        query, scope = select(Job), request.scope["caller"].scope
        if scope is not None:
            query = query.filter_by(user=scope)
        if named := [id for key, id in request.query_params.items() if key in ("run", "a", "b")]:
            query = query.where(Job.id.in_(named))
        query = query.where(Job.spec["kind"].as_string() != "infer", Job.starts > 0)
        with service.database.session() as session:
            jobs = session.scalars(query.order_by(Job.created.desc()).limit(MOST_RUNS)).all()
            runs = {
                job.id: _place(job, path)
                for job in jobs
                if (path := service.home.run(job.id)).is_dir()
                and (job.steps or RunFolder(path).exists())
            }
        more = f"These are the newest {MOST_RUNS}. The page of an older job leads to its run."
        return Shelf("your jobs", runs, notes=(more,) if len(jobs) == MOST_RUNS else ())

    return make_router(shelf_of, "service", service.memory)


def _place(job: Job, path: Path) -> Place:
    error = job.reason if job.state == "failed" else None
    return Place(path, path, f"{job.spec['name']} ({job.id})".strip(), job.state, error)
