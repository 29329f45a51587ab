"""One shape for every refusal. OpenAI's client reads its `error`, and Tinker's its `detail`."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from etude.chat.openai import RequestRefused, failure
from etude.core.errors import EtudeError, InputError


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """In ASCII, since a model or a user may write half of a character."""
        return json.dumps(content).encode()


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"detail": message, **failure(message)}, status, headers)


def install(app: FastAPI) -> None:
    for kind in (EtudeError, HTTPException, RequestValidationError, RequestRefused):
        app.add_exception_handler(kind, _explained)


async def _explained(_: Request, error: Exception) -> Json:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        problems = (
            (".".join(map(str, p["loc"][1:] or p["loc"])), p["msg"]) for p in error.errors()[:5]
        )
        return refusal(422, " ".join(f"{where:.100}: {what}." for where, what in problems))
    status = getattr(
        error, "status", 400 if isinstance(error, InputError | RequestRefused) else 503
    )
    return refusal(status, str(error))
