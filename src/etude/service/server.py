"""`etude serve`: the application, and running it."""

import asyncio
import logging
import signal
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from filelock import FileLock, Timeout

from etude._version import __version__
from etude.core.errors import InputError, describe
from etude.service import wire
from etude.service.config import load_config
from etude.service.routes import (
    accounts,
    checkpoints,
    dashboard,
    failures,
    jobs,
    lease,
    openai,
    status,
    tinker,
)
from etude.service.routes.guard import RequestGuard
from etude.service.state import Service
from etude.system import files
from etude.system.http import address_of, is_loopback, listen

log = logging.getLogger(__name__)

SWEEP_SECONDS = 600


def make_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.scheduler.start([service.queue, service.fleet])
        sweeping = asyncio.create_task(_sweep(service))
        yield
        sweeping.cancel()
        await asyncio.to_thread(service.scheduler.close)

    app = FastAPI(
        title="Etude",
        version=__version__,
        lifespan=lifespan,
        default_response_class=failures.Json,
        redoc_url=None,
    )
    app.state.service, app.state.meters = service, status.Meters(service)
    key = Depends(HTTPBearer(auto_error=False))  # for the documentation: the guard checks it
    for module in (status, jobs, accounts, tinker, checkpoints, openai):
        app.include_router(module.router, dependencies=[key])
    app.include_router(lease.router)
    app.include_router(dashboard.router_for(service))
    failures.install(app)
    app.add_middleware(RequestGuard, service=service, meters=app.state.meters)
    return app


def serve(
    data: Path,
    host: str,
    port: int,
    overrides: Sequence[str] = (),
    tls: tuple[Path, Path | None] | None = None,
    new_admin_key: bool = False,
) -> None:
    config = load_config(data, overrides)
    certificate, key = tls or (None, None)
    with ExitStack() as stack:
        try:
            if certificate:
                ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(
                    certificate, key
                )
        except OSError as error:
            raise InputError(f"--tls-cert and --tls-key are no use: {describe(error)}.") from error
        try:
            data.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(data / "service.lock", timeout=0))
        except Timeout:
            raise InputError(f"Another service is using {data}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {data}: {error.strerror}.") from error
        listener, service = stack.enter_context(listen(host, port)), Service(data, config)
        stack.callback(service.home.sockets.close)
        for name in ("uploads", "checkpoints", "adapters"):
            files.sweep(data / name)
        if new_admin_key or not service.accounts.keys(None):
            print(f"Admin key (it is shown only now): {service.accounts.admin_key()}")
        if not tls and not is_loopback(host):
            log.warning("With no --tls-cert, keys and data cross the network in the clear.")
        url = f"http{'s' * bool(tls)}://{address_of(listener)}"
        print(f"Serving {service.machine.capacity} from {data} at {url}", flush=True)
        settings = uvicorn.Config(
            make_app(service),
            log_level="warning",
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ws_max_size=wire.MAX_MESSAGE_BYTES,
            ws_ping_interval=min(config.lease_seconds, 10),
            ws_ping_timeout=config.lease_seconds,
            ws_per_message_deflate=False,
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2,
            proxy_headers=False,
        )
        for number in (
            signal.SIGINT,
            signal.SIGTERM,
        ):  # uvicorn raises it again once it has stopped
            signal.signal(number, lambda *_: None)
        uvicorn.Server(settings).run([listener])


async def _sweep(service: Service) -> None:
    while True:
        try:
            await asyncio.to_thread(service.intake.sweep)
            await service.training.sweep()
            service.fleet.sweep()
            service.memory.sweep()
        except Exception:
            log.exception("What has expired could not be removed.")
        await asyncio.sleep(SWEEP_SECONDS)
