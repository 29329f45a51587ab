"""The dashboard, over the runs of the jobs that a caller may see."""

from fastapi import APIRouter, Request
from sqlalchemy import select

from etude.dashboard.routes import make_router
from etude.dashboard.shelf import Place, Shelf
from etude.service.parts import Service
from etude.service.store.tables import Job

MOST_RUNS = 200


def router_for(service: Service) -> APIRouter:
    def shelf_of(request: Request) -> Shelf:
        wanted = {"user": request.scope["caller"].scope, "id": request.query_params.get("run")}
        query = select(Job).filter_by(**{k: v for k, v in wanted.items() if v is not None})
        query = query.where(Job.steps.is_not(None), Job.starts > 0).order_by(Job.created.desc())
        with service.database.session() as session:
            jobs = session.scalars(query.limit(MOST_RUNS)).all()
            runs = {
                job.id: Place(path, path, f"{job.spec['name']} ({job.id})".strip(), job.state)
                for job in jobs
                if (path := service.home.run(job.id)).is_dir()
            }
        more = f"These are the newest {MOST_RUNS}. The page of an older job leads to its run."
        return Shelf("your jobs", runs, notes=(more,) * (len(jobs) == MOST_RUNS))

    return make_router(shelf_of, "service", service.memory)
