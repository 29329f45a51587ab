"""An OpenAI-compatible server on loopback, with a base URL and a key for each episode and role.

It has a thread of its own, so it can still answer an agent that has blocked the episodes' loop.
"""

import asyncio
import json
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from etude.chat.openai import failure
from etude.system.http import address_of, listen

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
class Answer:
    status: int
    body: str
    kind: str = "application/json"

    @classmethod
    def error(cls, status: int, *details: Any) -> "Answer":
        return cls(status, json.dumps(failure(*details)))


class RequestHandler(Protocol):
    """One role of one episode."""

    model: str

    async def answer(self, body: bytes, headers: Mapping[str, str]) -> Answer:
        """Runs on the episode's loop, and is cancelled if the client goes away."""

    def refuse(self, cause: str) -> Answer:
        """Any thread may call it."""


@dataclass(frozen=True)
class Access:
    """What an OpenAI client needs, to speak for one role of one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    _proxy: "Proxy" = field(repr=False)
    _loop: asyncio.AbstractEventLoop = field(repr=False)

    def client(self) -> Any:
        """An `openai.AsyncOpenAI`. It shares connections, so it is quick to make."""
        import openai

        own: dict[str, Any] = {"base_url": self.base_url, "api_key": self.api_key}
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return self._proxy.client().with_options(**own)
        # Another loop cannot use this one's connections.
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(**own, timeout=None, http_client=http)


class Proxy:
    """It starts with the first desk."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[str, RequestHandler, asyncio.AbstractEventLoop]] = {}
        self._lock = threading.Lock()
        self._address = ""
        self._server: Any = None
        self._client: Any = None

    def open(self, handler: RequestHandler, loop: asyncio.AbstractEventLoop) -> Access:
        with self._lock:
            self._address = self._address or self._start()
        name, key = secrets.token_hex(8), f"etude-{secrets.token_urlsafe(24)}"
        self._handlers[name] = key, handler, loop
        return Access(f"http://{self._address}/{name}/v1", key, handler.model, self, loop)

    def shut(self, access: Access) -> None:
        del self._handlers[access.base_url.split("/")[-2]]

    def client(self) -> Any:
        if self._client is None:
            import openai

            class Lent(openai.AsyncOpenAI):
                async def close(self) -> None:
                    """One episode must not cut off the others' connections."""

            self._http = openai.DefaultAsyncHttpxClient(trust_env=False)  # it is on loopback
            url = f"http://{self._address}"
            self._client = Lent(base_url=url, api_key="-", timeout=None, http_client=self._http)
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
        config = uvicorn.Config(
            Starlette(routes=[route]),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=3600,  # the client hangs up first, so it never meets a closed one
        )
        self._server, listener = uvicorn.Server(config), listen()
        run, arguments = self._server.run, [[listener]]
        threading.Thread(target=run, args=arguments, name="etude-proxy", daemon=True).start()
        return address_of(listener)

    async def _handle(self, request: "Request") -> "Response":
        from starlette.requests import ClientDisconnect
        from starlette.responses import Response

        try:
            answer = await self._route(request)
        except ClientDisconnect:
            answer = Answer(499, "")
        headers = {"x-should-retry": "false"} if answer.status != 200 else None
        return Response(answer.body, answer.status, headers, answer.kind)

    async def _route(self, request: "Request") -> Answer:
        found, path = self._handlers.get(request.path_params["name"]), request.path_params["path"]
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if found is None or not secrets.compare_digest(given.encode(), found[0].encode()):
            return Answer.error(401, "This is not the key of a running episode.", "invalid_api_key")
        _, handler, loop = found
        if request.method != "POST":
            if path != "models":
                return Answer.error(404, f"There is no /v1/{path}.")
            listed = {"id": handler.model, "object": "model", "created": 0, "owned_by": "etude"}
            return Answer(200, json.dumps({"object": "list", "data": [listed]}))
        if path != "chat/completions":
            return handler.refuse(f"/v1/{path:.60} is not served. Use the chat completions API")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return handler.refuse(f"a request is over the limit of {MAX_BODY_BYTES >> 20} MiB")
        if request.headers.get("x-stainless-async") == "false" and not await _responds(loop):
            return handler.refuse(BLOCKED)
        answering = handler.answer(bytes(body), dict(request.headers))
        return await _unless(request.receive, asyncio.run_coroutine_threadsafe(answering, loop))


async def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
    return bool((await asyncio.wait([ping], timeout=BLOCKED_SECONDS))[0])


async def _unless(hangs_up: Callable[[], Awaitable[Any]], future: Future[Answer]) -> Answer:
    answer, gone = asyncio.wrap_future(future), asyncio.ensure_future(hangs_up())
    await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
    gone.cancel()
    if answer.cancel() or answer.cancelled():
        return Answer.error(410, "The episode has ended.")
    return answer.result()
