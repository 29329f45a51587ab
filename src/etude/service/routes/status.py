"""Health, what is on offer, and metrics for Prometheus."""

from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from etude._version import __version__
from etude.service.errors import Refusal
from etude.service.routes.guard import Parts, Who
from etude.service.state import Service
from etude.service.store.tables import JobRow

router = APIRouter(tags=["status"])


class Meters(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        about = "Until a response begins"
        self._seconds = Histogram(
            "etude_request_seconds", about, ["route", "status"], registry=self.registry
        )
        self.registry.register(self)

    def note(self, route: str, status: int, seconds: float) -> None:
        self._seconds.labels(route, status).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        service = self._service
        with service.database.session() as session:
            states = session.execute(
                select(JobRow.state, func.count()).group_by(JobRow.state)
            ).all()
        yield _gauge("jobs", "Jobs by state", "state", states)
        yield _gauge(
            "capacity", "What there is", "resource", service.machine.capacity._asdict().items()
        )
        yield _gauge(
            "held", "What is handed out", "resource", service.scheduler.held._asdict().items()
        )
        yield GaugeMetricFamily("etude_models_loaded", "For the APIs", service.fleet.loaded)


def _gauge(name: str, about: str, label: str, values: Any) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"etude_{name}", about, labels=[label])
    for key, value in values:
        gauge.add_metric([key], value)
    return gauge


@router.get("/api/v1/healthz", include_in_schema=False)
@router.get("/health")
async def health(service: Parts) -> dict[str, str]:
    """Needs no key."""
    if service.scheduler.failing or not service.scheduler.thread.is_alive():
        raise Refusal(503, "The scheduler is failing. The service's log says why.")
    return {"status": "ok"}


@router.get("/api/about")
async def about(service: Parts, caller: Who) -> dict[str, Any]:
    """Who you are, and what you may name."""
    return {
        "version": __version__,
        "user": caller.name,
        "rights": caller.rights.model_dump(),
        "capacity": service.machine.capacity._asdict(),
        "held": service.scheduler.held._asdict(),
        "models": list(service.catalogue.sources),
        "endpoints": list(service.config.key_variables),
        "environments": service.config.environments,
        "control_environments": service.config.control_environments,
        "upload_mb": service.config.upload_mb,
    }


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """Any key will do: it names no user or job."""
    return Response(
        generate_latest(request.app.state.meters.registry), media_type=CONTENT_TYPE_LATEST
    )
