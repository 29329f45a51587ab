"""What every request meets before its body is read: its key, its user's rate, and its size."""

import time
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from etude.dashboard.routes import OPEN
from etude.service.accounts import Caller
from etude.service.routes.failures import refusal
from etude.service.state import Service
from etude.service.tinker.exports import SIGNED

if TYPE_CHECKING:
    from etude.service.routes.status import Meters

PUBLIC = ("/health", "/docs", "/openapi.json", "/api/v1/healthz", *OPEN)
UPLOADS = "/api/uploads"
BURST_SECONDS = 10


def key_of(connection: HTTPConnection) -> str:
    given = connection.headers.get("x-api-key") or connection.headers.get("authorization", "")
    return given.rpartition(" ")[2]


def _is_signed(scope: Scope) -> bool:
    """Whether it is for a signed link, whose route checks the signature in place of a key."""
    return scope.get("method") == "GET" and bool(scope["path"].startswith(SIGNED))


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _caller(connection: HTTPConnection) -> Caller:
    caller: Caller = connection.scope["caller"]
    return caller


Parts = Annotated[Service, Depends(_service)]
Who = Annotated[Caller, Depends(_caller)]


class RequestGuard:
    def __init__(self, app: ASGIApp, service: Service, meters: "Meters") -> None:
        self._app, self._service, self._meters = app, service, meters
        self._clear_at: dict[str, float] = {}
        """By user, when its requests so far will have been paid for."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in PUBLIC or _is_signed(scope):
            await self._app(scope, receive, send)
            return
        config, started, read = self._service.config, time.perf_counter(), 0
        most = 1e6 * (config.upload_mb if scope["path"] == UPLOADS else config.body_mb)
        too_large = f"The request is over the limit of {most / 1e6:g} MB."

        async def counted() -> Message:
            nonlocal read
            read += len((message := await receive()).get("body", b""))
            if read > most:
                raise HTTPException(413, too_large)
            return message

        async def measured(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "")
                self._meters.note(route, message["status"], time.perf_counter() - started)
            await send(message)

        connection = HTTPConnection(scope)
        length, refused = connection.headers.get("content-length", ""), self._admit(connection)
        if not refused and length.isdecimal() and int(length) > most:
            refused = refusal(413, too_large)
        await (refused or self._app)(scope, counted, measured)

    def _admit(self, connection: HTTPConnection) -> Response | None:
        if (caller := self._service.accounts.caller(key_of(connection))) is None:
            said = "The key is missing, wrong or revoked. Set ETUDE_API_KEY to one from an admin."
            return refusal(401, said, {"WWW-Authenticate": "Bearer"})
        now, rate = time.monotonic(), self._service.config.requests_per_second
        if (clear_at := max(self._clear_at.get(caller.name, now), now)) > now + BURST_SECONDS:
            return refusal(429, f"You may make {rate:g} requests a second.", {"Retry-After": "1"})
        self._clear_at[caller.name], connection.scope["caller"] = clear_at + 1 / rate, caller
        return None
