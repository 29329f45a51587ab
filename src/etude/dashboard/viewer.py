"""`etude view`: the dashboard on loopback, for the user who starts it."""

import secrets
import threading
import webbrowser
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response

from etude.core.errors import EtudeError, InputError
from etude.dashboard.access import OwnUserOnly, tells_owners
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import RunRegistry
from etude.dashboard.routes import make_router
from etude.system.files import to_json
from etude.system.http import LOOPBACK, address_of, listen, serve_until_signal

PORT = 8400


def make_app(folder: Path) -> FastAPI:
    app, cache = FastAPI(openapi_url=None), PageCache()
    # The logs are read while the browser opens.
    threading.Thread(
        target=lambda: Pages(RunRegistry.under(folder), cache).home(), daemon=True
    ).start()
    app.include_router(make_router(lambda _: RunRegistry.under(folder), "local", cache))
    # Another site's name can be made to point here, and its pages could then read the runs.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])

    @app.exception_handler(EtudeError)
    async def explained(_: Request, error: EtudeError) -> Response:
        body = to_json({"detail": str(error)})
        return Response(body, getattr(error, "status", 400), media_type="application/json")

    return app


def view(folder: Path, port: int | None, opens: bool) -> None:
    try:
        listener = listen(LOOPBACK, PORT if port is None else port)
    except InputError:
        if port is not None:
            raise
        listener = listen(LOOPBACK, 0)
    with listener:
        url = f"http://{address_of(listener)}"
        app, key = make_app(folder), secrets.token_urlsafe(24)
        app.add_middleware(OwnUserOnly, key=key, port=listener.getsockname()[1])
        if not tells_owners(listener):
            url += f"/?key={key}"
        print(f"Showing {folder} at {url}", flush=True)
        if opens:
            webbrowser.open(url)
        serve_until_signal(app, listener, timeout_graceful_shutdown=1)
