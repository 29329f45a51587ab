"""OpenAI's and Anthropic's APIs on loopback, with a base URL and a key for each episode and role.

The server runs on a thread of its own, so it can still answer an agent that has blocked the
episodes' event loop. It hands each request to a `RequestHandler` on that loop. Any thread may
register a handler.
"""

import asyncio
import json
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from etude.chat.openai_writer import error_body
from etude.system.http import address_of, listen, server_config

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response

MAX_BODY_BYTES = 128 << 20
BLOCKED_SECONDS = 20.0
BLOCKED = (
    "an async agent is using a blocking client, which holds up every episode. Use "
    "episode.client(), or make the agent a plain def"
)


@dataclass(frozen=True)
class ProxyResponse:
    status: int
    body: str
    media_type: str = "application/json"

    @classmethod
    def error(
        cls, status: int, message: str, code: str | None = None, parameter: str | None = None
    ) -> "ProxyResponse":
        return cls(status, json.dumps(error_body(message, code, parameter, status)))


class RequestHandler(Protocol):
    """Answers the requests of one role of one episode."""

    model: str

    async def answer(self, path: str, body: bytes, headers: Mapping[str, str]) -> ProxyResponse:
        """Answers a POST to /v1/`path`, on the episode's loop. A disconnect cancels it."""

    def refuse(self, cause: str) -> ProxyResponse:
        """Fails the episode, and returns the error for its client. Any thread may call this."""


@dataclass(frozen=True)
class Access:
    """What a client needs to speak for one role of one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    _proxy: "Proxy" = field(repr=False)
    _loop: asyncio.AbstractEventLoop = field(repr=False)

    def client(self) -> Any:
        """Returns an `openai.AsyncOpenAI`. Clients share connections, so one is quick to make."""
        import openai

        options: dict[str, Any] = {"base_url": self.base_url, "api_key": self.api_key}
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return self._proxy.shared_client().with_options(**options)
        # Another loop cannot use this one's connections.
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(**options, timeout=None, http_client=http)


class Proxy:
    """The server, which starts when the first handler is registered."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[str, RequestHandler, asyncio.AbstractEventLoop]] = {}
        self._lock = threading.Lock()
        self._address = ""
        self._server: Any = None
        self._client: Any = None

    def register(self, handler: RequestHandler, loop: asyncio.AbstractEventLoop) -> Access:
        with self._lock:
            self._address = self._address or self._start()
        name = secrets.token_hex(8)
        key = f"etude-{secrets.token_urlsafe(24)}"
        self._handlers[name] = key, handler, loop
        return Access(f"http://{self._address}/{name}/v1", key, handler.model, self, loop)

    def unregister(self, access: Access) -> None:
        del self._handlers[access.base_url.split("/")[-2]]

    def shared_client(self) -> Any:
        if self._client is None:
            import openai

            class SharedClient(openai.AsyncOpenAI):
                async def close(self) -> None:
                    """Does nothing: one episode must not cut off the others' connections."""

            self._http = openai.DefaultAsyncHttpxClient(trust_env=False)  # It is on loopback.
            self._client = SharedClient(
                base_url=f"http://{self._address}",
                api_key="-",
                timeout=None,
                http_client=self._http,
            )
        return self._client

    async def close(self) -> None:
        if self._client is not None:
            await self._http.aclose()
        if self._server is not None:
            self._server.should_exit = self._server.force_exit = True

    def _start(self) -> str:
        import uvicorn
        from starlette.applications import Starlette
        from starlette.routing import Route

        route = Route("/{name}/v1/{path:path}", self._handle, methods=["GET", "POST"])
        # With a long keep-alive the client hangs up first, so it never meets a closed connection.
        config = server_config(Starlette(routes=[route]), ws="none", timeout_keep_alive=3600)
        self._server = uvicorn.Server(config)
        listener = listen()
        threading.Thread(
            target=self._server.run, args=([listener],), name="etude-proxy", daemon=True
        ).start()
        return address_of(listener)

    async def _handle(self, request: "Request") -> "Response":
        from starlette.requests import ClientDisconnect
        from starlette.responses import Response

        try:
            response = await self._route(request)
        except ClientDisconnect:
            response = ProxyResponse(499, "")
        headers = {"x-should-retry": "false"} if response.status != 200 else None
        return Response(response.body, response.status, headers, response.media_type)

    async def _route(self, request: "Request") -> ProxyResponse:
        entry = self._handlers.get(request.path_params["name"])
        if entry is None or not _has_key(request.headers, entry[0]):
            message = "This is not the key of a running episode."
            return ProxyResponse.error(401, message, "invalid_api_key")
        _, handler, loop = entry
        path = request.path_params["path"].removeprefix("v1/")  # Anthropic's clients add their own.
        if request.method != "POST":
            if path != "models":
                return ProxyResponse.error(404, f"There is no /v1/{path}.")
            model = {"id": handler.model, "object": "model", "created": 0, "owned_by": "etude"}
            return ProxyResponse(200, json.dumps({"object": "list", "data": [model]}))
        return await _complete(path, request, handler, loop)


def _has_key(headers: Mapping[str, str], key: str) -> bool:
    """Anthropic's clients may send both headers, one of them from the user's environment."""
    given = headers.get("authorization", "").removeprefix("Bearer "), headers.get("x-api-key", "")
    return any(secrets.compare_digest(candidate.encode(), key.encode()) for candidate in given)


async def _complete(
    path: str, request: "Request", handler: RequestHandler, loop: asyncio.AbstractEventLoop
) -> ProxyResponse:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            return handler.refuse(f"a request is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if request.headers.get("x-stainless-async") == "false" and not await _is_responsive(loop):
        return handler.refuse(BLOCKED)
    answering = handler.answer(path, bytes(body), dict(request.headers))
    response = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answering, loop))
    disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    if response.cancel() or response.cancelled():
        return ProxyResponse.error(410, "The episode has ended.")
    return response.result()


async def _is_responsive(loop: asyncio.AbstractEventLoop) -> bool:
    ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
    done, _ = await asyncio.wait([ping], timeout=BLOCKED_SECONDS)
    return bool(done)
