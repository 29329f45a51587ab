"""The OpenEnv client: HTTP requests about a server, and a WebSocket for each episode.

`ServerInfo` blocks, and is used while loading. The rest runs on the rollout event loop.
"""

import asyncio
import logging
import math
import os
import random
import ssl
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from etude.core.env import Env
from etude.core.errors import EtudeError, InputError, Outage, describe
from etude.envs.remote import wire
from etude.system.http import allow_many_descriptors, is_loopback, secret

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS = 120.0
MAX_MESSAGE_BYTES = 128 << 20
CONNECT_PAUSES = (0.25, 1.0, 3.0)


class ServerError(EtudeError):
    """An error message from the server. It leaves the episode unscored."""

    def __init__(self, url: str, data: Mapping[str, Any]) -> None:
        super().__init__(f"the server {url} said: {data.get('message')!s:.400}")
        self.code, self.data = data.get("code"), data


class TokenRefused(InputError):
    """The server needs a token, or another one."""


@dataclass(frozen=True)
class ServerInfo:
    """A server's address and token."""

    url: str
    token_name: str
    token: str = field(repr=False)

    @classmethod
    def at(cls, name: str, token_name: str) -> "ServerInfo":
        try:
            parts = urlsplit(name)
            _ = parts.port  # raises if it is not a number
            is_valid = bool(parts.hostname) and not parts.query
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.netloc:
            raise InputError(
                "A server's address is ws://HOST:PORT or wss://HOST/PATH. A token goes in the "
                f"environment variable {wire.TOKEN_NAME}, and not in the address."
            )
        server = cls(name.rstrip("/").removesuffix("/ws"), token_name, "")
        # The usual variable may have been set for another server, so only one that asks gets it.
        is_usual = token_name == wire.TOKEN_NAME
        if is_usual and not (os.environ.get(token_name, "").strip() and server._asks_for_token()):
            return server
        return replace(server, token=secret(token_name, "env.token_env"))

    def _asks_for_token(self) -> bool:
        try:
            self.fetch("schema")
        except TokenRefused:
            return True
        return False

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @property
    def is_local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    def fetch(self, path: str, body: Any = None) -> Any:
        """GET a path, or POST `body` to it. Returns None if the server has no such route."""
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                f"http{self.url.removeprefix('ws')}/{path}",
                json=body,
                headers=self.headers,
                timeout=httpx.Timeout(SECONDS, connect=10),
                trust_env=not self.is_local,
                verify=ssl.create_default_context(),  # the same roots as the WebSocket's
            )
            if response.status_code in (401, 403):
                raise TokenRefused(
                    f"The server {self.url} refused {'the' if self.token else 'to answer with no'} "
                    f"token. Put its token in the environment variable {self.token_name}."
                )
            if response.status_code in (404, 405, 501):
                return None
            return response.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            raise InputError(
                f"No environment server answers at {self.url} ({describe(error).splitlines()[0]}). "
                "Start one, as with `etude env serve ENV`, or check the address."
            ) from error


class EnvConnection:
    """One episode's WebSocket."""

    def __init__(self, url: str, socket: Any) -> None:
        self._url, self._socket = url, socket

    async def exchange(self, kind: str, data: Any = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        try:
            with suppress(ConnectionClosed):  # a full server says so and hangs up, unasked
                await self._socket.send(wire.pack(kind, data or {}))
            answer = await self._socket.recv()
        except ConnectionClosed as error:
            raise Outage(f"the connection to {self._url} was lost ({error})") from None
        kind, result = wire.unpack(answer)
        if kind == "error" and result.get("outage"):
            raise Outage(str(ServerError(self._url, result)))
        if kind == "error":
            raise ServerError(self._url, result)
        return result

    async def keep_alive(self, work: Awaitable[T], every: float) -> T:
        """Await `work`, pinging the server so that the episode outlasts a slow model."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=every))[0]:
                await asyncio.wait_for(self.exchange("state"), SECONDS)
            return task.result()
        finally:
            task.cancel()


class ClientPool:
    """Opens connections to one server. Once that has said that it is full, episodes queue."""

    def __init__(self, server: ServerInfo) -> None:
        self._server = server
        self._open = 0
        self._limit = math.inf
        self._freed = asyncio.Condition()
        self._jitter = random.Random()
        allow_many_descriptors()

    @classmethod
    @asynccontextmanager
    async def episode(
        cls, server: ServerInfo, env: Env, reset: Mapping[str, Any], may_wait: bool = True
    ) -> AsyncIterator[tuple[EnvConnection, dict[str, Any]]]:
        """Open a connection and reset it. Yields the connection and the first observation."""
        pool = await env.shared(server, lambda: nullcontext(cls(server)))
        while True:
            async with pool._slot(env), await pool._connect() as socket:
                connection = EnvConnection(server.url, socket)
                try:
                    answer = await connection.exchange("reset", reset)
                except ServerError as error:
                    if error.code != wire.FULL:
                        raise
                    pool._note_full(error.data.get("max_sessions"), may_wait)
                else:
                    yield connection, answer
                    return
            await asyncio.sleep(pool._jitter.uniform(0.01, 0.2))

    def _note_full(self, max_sessions: Any, may_wait: bool) -> None:
        limit = max(max_sessions if isinstance(max_sessions, int) else self._open - 1, 1)
        if not may_wait and self._open > limit:
            raise InputError(
                f"{self._server.url} holds only {limit} episodes at once, and a deterministic run "
                "plays a whole wave together. Raise the server's limit, or turn deterministic off."
            )
        if self._limit == math.inf:
            log.warning(
                "%s holds %d episodes at once, so the others wait.", self._server.url, limit
            )
        self._limit = limit

    @asynccontextmanager
    async def _slot(self, env: Env) -> AsyncIterator[None]:
        with env.waiting():  # the episodes that hold the slots have deadlines of their own
            async with self._freed:
                await self._freed.wait_for(lambda: self._open < self._limit)
                self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            async with self._freed:
                self._freed.notify_all()

    async def _connect(self) -> Any:
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidHandshake

        pauses = list(CONNECT_PAUSES)
        while True:
            try:
                return await connect(
                    f"{self._server.url}/ws",
                    additional_headers=self._server.headers,
                    proxy=None if self._server.is_local else True,
                    compression=None,
                    open_timeout=SECONDS,
                    close_timeout=1,
                    ping_timeout=None,  # a busy server is slow, and each call has a deadline
                    max_size=MAX_MESSAGE_BYTES,
                )
            except (OSError, InvalidHandshake) as error:
                if not pauses:
                    raise Outage(
                        f"{self._server.url} cannot be reached ({describe(error)})"
                    ) from error
                await asyncio.sleep(pauses.pop(0))
