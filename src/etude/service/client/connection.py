"""Requests to the service, with its refusals as Etude's errors."""

import os
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from etude.core.errors import InputError, RunError, describe
from etude.service.config import PORT
from etude.service.jobs.bundle import is_inside
from etude.system import files
from etude.system.http import LOOPBACK, is_loopback

RETRIES = (0.5, 1.0, 2.0)


class Unreachable(RunError):
    pass


class ServiceConnection:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        self.url = (
            (url or os.environ.get("ETUDE_URL") or f"http://{LOOPBACK}:{PORT}").strip().rstrip("/")
        )
        key = (api_key or os.environ.get("ETUDE_API_KEY", "")).strip()
        if not (key and key.isascii() and key.isprintable()):
            raise InputError(
                "Set ETUDE_API_KEY to your key, and ETUDE_URL to the service's address."
            )
        try:
            parts = httpx.URL(self.url)
            if parts.scheme not in ("http", "https") or not parts.host:
                raise httpx.InvalidURL("")
        except httpx.InvalidURL:
            raise InputError(
                f"ETUDE_URL is {self.url!r}, and must be like https://HOST:PORT."
            ) from None
        self.headers, self.is_local = {"Authorization": f"Bearer {key}"}, is_loopback(parts.host)
        self._http = httpx.Client(
            base_url=self.url,
            headers=self.headers,
            timeout=httpx.Timeout(120, connect=10),
            verify=ssl.create_default_context() if parts.scheme == "https" else False,
            trust_env=not self.is_local,
        )

    def ask(self, method: str, path: str, **options: Any) -> Any:
        """Every request but one for a new key may be made twice."""
        for pause in RETRIES if path != "/api/keys" else ():
            with suppress(Unreachable):
                return self._once(method, path, options)
            time.sleep(pause)
        return self._once(method, path, options)

    def download(self, path: str, dest: Path, wanted: Callable[[str], bool]) -> Path:
        """`path` lists the files."""
        names = [name for name in self.ask("GET", path) if is_inside(name) and wanted(name)]
        if not names:
            raise InputError("There is nothing to download yet.")
        with files.filling(dest) as partial_path:
            for name in names:
                (partial_path / name).parent.mkdir(parents=True, exist_ok=True)
                with (
                    self._sent("GET", f"{path}/{quote(name)}") as got,
                    (partial_path / name).open("wb") as file,
                ):
                    file.writelines(got.iter_bytes())
        return dest

    def _once(self, method: str, path: str, options: Mapping[str, Any]) -> Any:
        if hasattr(body := options.get("content"), "seek"):
            body.seek(0)  # type: ignore[union-attr]
        with self._sent(method, path, **options) as response:
            data = response.read()
        return (
            response.json() if "json" in response.headers.get("content-type", "") and data else data
        )

    @contextmanager
    def _sent(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            raise Unreachable(
                f"No service answers at {self.url} ({describe(error)}). Check ETUDE_URL, or start "
                "one with `etude serve`."
            ) from error


def _refusal(response: httpx.Response) -> Exception:
    response.read()
    try:
        said = str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        said = f"{response.url} gave HTTP {response.status_code}. Is it an Etude service?"
    passing = response.status_code == 429 or response.is_server_error
    return (Unreachable if passing else InputError)(said)
