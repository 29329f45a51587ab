"""The routes for health, for what the service offers, and for Prometheus."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from etude._version import __version__
from etude.service.errors import HttpError
from etude.service.routes.guard import CallerDep, Json, ServiceDep
from etude.service.state import Service
from etude.service.store.tables import JobRow

router = APIRouter(tags=["status"])


class ServiceMetrics(Collector):
    """The service's Prometheus metrics. The gauges are computed when they are scraped."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = CollectorRegistry()
        self._latency = Histogram(
            "etude_request_seconds",
            "Until a response begins",
            ["route", "status"],
            registry=self.registry,
        )
        self.registry.register(self)

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._latency.labels(route, status).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        service = self._service
        with service.database.session() as db:
            states = db.execute(select(JobRow.state, func.count()).group_by(JobRow.state)).all()
        capacity = service.machine.capacity._asdict()
        allocated = service.scheduler.allocated._asdict()
        yield _gauge("etude_jobs", "Jobs by state", "state", states)
        yield _gauge("etude_capacity", "What there is", "resource", capacity.items())
        yield _gauge("etude_held", "What is allocated", "resource", allocated.items())
        yield GaugeMetricFamily("etude_models_loaded", "For the APIs", service.models.loaded_count)


def _gauge(name: str, help: str, label: str, values: Iterable[Any]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, help, labels=[label])
    for key, value in values:
        gauge.add_metric([key], value)
    return gauge


@router.get("/api/v1/healthz", include_in_schema=False)
@router.get("/health")
async def health(service: ServiceDep) -> dict[str, str]:
    """Says whether the scheduler is working. No key is needed."""
    if not service.scheduler.is_healthy:
        raise HttpError(503, "The scheduler is failing. The service's log says why.")
    return {"status": "ok"}


@router.get("/api/about")
async def about(service: ServiceDep, caller: CallerDep) -> Json:
    """Says who you are, and which models, endpoints and environments you may name."""
    return {
        "version": __version__,
        "user": caller.name,
        "rights": caller.rights.model_dump(),
        "capacity": service.machine.capacity._asdict(),
        "held": service.scheduler.allocated._asdict(),
        "models": list(service.catalogue.sources),
        "endpoints": list(service.config.key_variables),
        "environments": service.config.environments,
        "control_environments": service.config.control_environments,
        "upload_mb": service.config.upload_mb,
    }


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """Returns the metrics for Prometheus. Any key will do, since they name no user or job."""
    registry = request.app.state.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
