"""The dashboard's routes. Whoever mounts them says which runs a request may see."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from etude.core.errors import InputError
from etude.core.settings import explain
from etude.dashboard import assets
from etude.dashboard.filters import Filter
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import RunRegistry
from etude.system.files import to_json

OPEN = ("/", "/view/app.js", "/view/style.css", "/view/plotly.js")
"""The routes that need no key, since they hold nothing of any run."""
HEADERS = {
    "Content-Security-Policy": f"{assets.POLICY}'self'; connect-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Number = Annotated[int, Query(ge=0, lt=1 << 50)]


def make_router(
    registry_of: Callable[[Request], RunRegistry], mode: str, cache: PageCache
) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def pages_of(request: Request) -> Pages:
        return Pages(registry_of(request), cache)

    @router.get("/")
    def page() -> Response:
        head = '<link rel="stylesheet" href="view/style.css">'
        body = '<script src="view/app.js"></script>'
        return Response(assets.page(mode, head, body), media_type="text/html", headers=HEADERS)

    @router.get("/view/{name}")
    def asset(name: str, request: Request) -> Response:
        if (text := assets.assets().get(name)) is None:
            raise HTTPException(404, "There is no such file.")
        headers = HEADERS | {"ETag": f'"{assets.digest(text)}"', "Cache-Control": "no-cache"}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        kind = "text/css" if name.endswith(".css") else "text/javascript"
        return Response(text, media_type=kind, headers=headers)

    @router.get("/view/api/home")
    def home(request: Request) -> Response:
        return _json(pages_of(request).home())

    @router.get("/view/api/run")
    def run(request: Request, run: str) -> Response:
        return _json(pages_of(request).run(run))

    @router.get("/view/api/comparison")
    def comparison(
        request: Request, a: str, b: str, a_step: int | None = None, b_step: int | None = None
    ) -> Response:
        return _json(pages_of(request).comparison(a, b, a_step, b_step))

    @router.get("/view/api/episodes")
    def episodes(request: Request, run: str) -> Response:
        return _json(pages_of(request).episodes(run, _filter(request)))

    @router.get("/view/api/matches")
    def matches(request: Request, run: str) -> Response:
        return _json(pages_of(request).matches(run, _filter(request)))

    @router.get("/view/api/episode")
    def episode(
        request: Request, run: str, step: Number, evaluation: bool, line: Number
    ) -> Response:
        return _json(pages_of(request).episode(run, step, evaluation, line))

    @router.get("/view/api/group")
    def group(
        request: Request,
        run: str,
        step: Number,
        evaluation: bool,
        group: Number,
        role: str | None = None,
    ) -> Response:
        return _json(pages_of(request).group(run, step, evaluation, group, role))

    @router.get("/view/api/task")
    def task(request: Request, run: str, task: str, evaluation: bool) -> Response:
        return _json(pages_of(request).task(run, task, evaluation))

    @router.get("/view/api/image")
    def image(request: Request, run: str, name: str) -> Response:
        return _json(pages_of(request).image(run, name))

    @router.get("/view/api/video")
    def video(request: Request, run: str, step: Number) -> Response:
        return _json(pages_of(request).video(run, step))

    @router.get("/view/api/library")
    def library(request: Request, name: str, text: str = "", before: int | None = None) -> Response:
        return _json(pages_of(request).library(name, text, before))

    @router.get("/view/api/metrics.csv")
    def metrics_csv(request: Request, run: str) -> Response:
        return _csv(partial(pages_of(request).metrics_csv, run))

    @router.get("/view/api/episodes.csv")
    def episodes_csv(request: Request, run: str) -> Response:
        return _csv(partial(pages_of(request).episodes_csv, run, _filter(request)))

    return router


def _filter(request: Request) -> Filter:
    try:
        return Filter.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise InputError(explain(error, {})) from None


def _csv(write: Callable[[IO[bytes]], None]) -> Response:
    """The file is made whole on disk first, so that a failure is an error and not a short file."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        write(file)
        stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(partial(file.read, 1 << 20), b"")

    headers = HEADERS | {"Content-Length": str(file.tell())}
    return StreamingResponse(chunks(), media_type="text/csv", headers=headers)


def _json(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json", headers=HEADERS)
