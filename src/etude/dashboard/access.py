"""Who may use the local dashboard: its own user, or whoever has its key."""

import os
import secrets
import socket
import sys
from pathlib import Path

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp

CONNECTIONS = Path("/proc/net/tcp")
LOOPBACK_HEX = "0100007F" if sys.byteorder == "little" else "7F000001"


class OwnUserOnly(BaseHTTPMiddleware):
    """Admits the viewer's own user, or whoever has its key.

    Every user of a machine can reach loopback, whatever the permissions of the run folders.
    """

    def __init__(self, app: ASGIApp, key: str, port: int) -> None:
        super().__init__(app)
        self._key, self._port = key, port
        self._cookie = f"etude-view-{port}"  # browsers share cookies among a host's ports

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        if self._is_key(request.query_params.get("key", "")):
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._key, httponly=True, samesite="strict")
            return response
        if self._is_key(request.cookies.get(self._cookie, "")):
            return await call_next(request)
        if request.client and owner_of(request.client.port, self._port) == os.getuid():
            return await call_next(request)
        detail = "This dashboard is another user's, or its address has a key that was left out."
        return JSONResponse({"detail": detail}, 403)

    def _is_key(self, key: str) -> bool:
        return secrets.compare_digest(key.encode(), self._key.encode())


def tells_owners(listener: socket.socket) -> bool:
    """Whether this system says who made a connection. If not, the key is needed."""
    with socket.create_connection(listener.getsockname()) as probe:
        return owner_of(probe.getsockname()[1], listener.getsockname()[1]) == os.getuid()


def owner_of(client_port: int, server_port: int) -> int | None:
    """The user who made a connection on loopback. Only Linux tells."""
    ends = [f"{LOOPBACK_HEX}:{port:04X}" for port in (client_port, server_port)]
    for table in (CONNECTIONS, CONNECTIONS.with_name("tcp6")):
        if not table.exists():
            continue
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if state == "01" and local.endswith(ends[0]) and remote.endswith(ends[1]):
                return int(user)
    return None
