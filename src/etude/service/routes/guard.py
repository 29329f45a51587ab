"""What all routes share: checks of key, rate and size, their dependencies, and the error format."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from etude.chat.openai import RequestRefused
from etude.chat.openai_writer import error_body
from etude.core.errors import EtudeError, InputError
from etude.dashboard.routes import OPEN
from etude.service.accounts import Caller
from etude.service.errors import HttpError
from etude.service.offload import describe_problems
from etude.service.state import Service
from etude.service.tinker.exports import SIGNED_PATH

PUBLIC_PATHS = ("/health", "/docs", "/openapi.json", "/api/v1/healthz", *OPEN)
UPLOADS_PATH = "/api/uploads"
BURST_SECONDS = 10
MAX_SEPARATORS = 20_000
"""FastAPI parses a body on the event loop, in a time that goes with its number of values. A route
that takes more than this reads `body_of`, and gives it to the `Offloader`."""
JOBS_PATH = "/api/jobs"
MAX_JOB_SEPARATORS = 250_000
"""A recipe may hold a long prompt, or a long list for its environment."""


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _caller(connection: HTTPConnection) -> Caller:
    caller: Caller = connection.scope["caller"]
    return caller


ServiceDep = Annotated[Service, Depends(_service)]
CallerDep = Annotated[Caller, Depends(_caller)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, lt=1 << 40)]
Json = dict[str, Any]


def api_key_of(connection: HTTPConnection) -> str:
    header = connection.headers.get("x-api-key") or connection.headers.get("authorization", "")
    return header.rpartition(" ")[2]


async def body_of(request: Request) -> bytes:
    try:
        return await request.body()
    except ClientDisconnect:
        raise HttpError(499, "The client has gone.") from None


def body_schema(kind: type[BaseModel] | None) -> Json:
    """Documents the body of a route that reads it itself. None is any object."""
    schema: Json = kind.model_json_schema() if kind else {"type": "object"}
    definitions = schema.pop("$defs", {})

    def inline(part: Any) -> Any:
        if not isinstance(part, dict):
            return list(map(inline, part)) if isinstance(part, list) else part
        if "$ref" in part:
            return inline(definitions[part["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in part.items()}

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}


class RequestGuard:
    """Middleware that checks a request's key, its user's rate and its size before it is read."""

    def __init__(
        self, app: ASGIApp, service: Service, on_response: Callable[[str, int, float], None]
    ) -> None:
        self._app = app
        self._service = service
        self._on_response = on_response
        self._bucket_empty_at: dict[str, float] = {}
        """The rate limit is a leaky bucket for each user."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _needs_no_key(scope):
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        config = self._service.config
        max_bytes = 1e6 * (config.upload_mb if scope["path"] == UPLOADS_PATH else config.body_mb)
        too_large = f"The request is over the limit of {max_bytes / 1e6:g} MB."
        max_separators = MAX_JOB_SEPARATORS if scope["path"] == JOBS_PATH else MAX_SEPARATORS
        too_many = f"The request is over the limit of {max_separators:,} commas and brackets."
        received = separators = 0

        async def receive_within_limit() -> Message:
            nonlocal received, separators
            message = await receive()
            data = message.get("body", b"")
            received += len(data)
            if received > max_bytes:
                raise HTTPException(413, too_large)
            if getattr(scope.get("route"), "body_field", None):
                separators += sum(map(data.count, b",[{"))
                if separators > max_separators:
                    raise HTTPException(413, too_many)
            return message

        async def send_and_time(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "")
                self._on_response(route, message["status"], time.perf_counter() - started)
            await send(message)

        connection = HTTPConnection(scope)
        refusal = self._admit(connection)
        length = connection.headers.get("content-length", "")
        if not refusal and length.isdecimal() and int(length) > max_bytes:
            refusal = error_response(413, too_large)
        await (refusal or self._app)(scope, receive_within_limit, send_and_time)

    def _admit(self, connection: HTTPConnection) -> Response | None:
        """Puts the caller in the request's scope, or returns the refusal."""
        caller = self._service.accounts.authenticate(api_key_of(connection))
        if caller is None:
            message = (
                "The key is missing, wrong or revoked. Set ETUDE_API_KEY to one from an admin."
            )
            return error_response(401, message, {"WWW-Authenticate": "Bearer"})
        now = time.monotonic()
        rate = self._service.config.requests_per_second
        empty_at = max(self._bucket_empty_at.get(caller.name, now), now)
        if empty_at > now + BURST_SECONDS:
            message = f"You may make {rate:g} requests a second."
            return error_response(429, message, {"Retry-After": "1"})
        self._bucket_empty_at[caller.name] = empty_at + 1 / rate
        connection.scope["caller"] = caller
        return None


def _needs_no_key(scope: Scope) -> bool:
    """The route of a signed link checks the signature in place of a key."""
    is_signed = scope.get("method") == "GET" and scope["path"].startswith(SIGNED_PATH)
    return bool(is_signed or scope["path"] in PUBLIC_PATHS)


class AsciiJsonResponse(JSONResponse):
    """JSON in ASCII, since a model or a user may write half of a character."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None, code: str | None = None
) -> Response:
    """OpenAI's and Anthropic's clients read an error's `error`, and Tinker's reads its `detail`."""
    body = {"detail": message, **error_body(message, code, status=status)}
    return AsciiJsonResponse(body, status, headers)


def add_error_handlers(app: FastAPI) -> None:
    for kind in (EtudeError, HTTPException, RequestValidationError, RequestRefused):
        app.add_exception_handler(kind, _handle_error)


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return error_response(422, describe_problems(error.errors(), skipped=1))
    status = 400 if isinstance(error, InputError | RequestRefused) else 503
    return error_response(getattr(error, "status", status), str(error))
