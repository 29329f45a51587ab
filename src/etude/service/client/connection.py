"""HTTP requests to the service, with retries, and with its refusals raised as Etude's errors."""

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

RETRY_DELAYS = (0.5, 1.0, 2.0)


class Unreachable(RunError):
    """The service is down or overloaded, so the request may succeed later."""


class ServiceConnection:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        url = url or os.environ.get("ETUDE_URL") or f"http://{LOOPBACK}:{PORT}"
        self.url = url.strip().rstrip("/")
        key = (api_key or os.environ.get("ETUDE_API_KEY", "")).strip()
        if not (key and key.isascii() and key.isprintable()):
            message = "Set ETUDE_API_KEY to your key, and ETUDE_URL to the service's address."
            raise InputError(message)
        try:
            parts = httpx.URL(self.url)
        except httpx.InvalidURL:
            parts = httpx.URL()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise InputError(f"ETUDE_URL is {self.url!r}, and must be like https://HOST:PORT.")
        self.headers = {"Authorization": f"Bearer {key}"}
        self.is_local = is_loopback(parts.host)
        self._http = httpx.Client(
            base_url=self.url,
            headers=self.headers,
            timeout=httpx.Timeout(120, connect=10),
            verify=ssl.create_default_context() if parts.scheme == "https" else False,
            trust_env=not self.is_local,
        )

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Returns a response's JSON, or its bytes if it is not JSON."""
        if path != "/api/keys":  # Every request but the one for a new key is safe to repeat.
            for delay in RETRY_DELAYS:
                with suppress(Unreachable):
                    return self._request_once(method, path, options)
                time.sleep(delay)
        return self._request_once(method, path, options)

    def download(self, path: str, dest: Path, wanted: Callable[[str], bool]) -> Path:
        """Fetches the wanted files of those that the route `path` lists."""
        names = [name for name in self.request("GET", path) if is_inside(name) and wanted(name)]
        if not names:
            raise InputError("There is nothing to download yet.")
        with files.filling(dest) as partial_path:
            for name in names:
                target = partial_path / name
                target.parent.mkdir(parents=True, exist_ok=True)
                with (
                    self._stream("GET", f"{path}/{quote(name)}") as body,
                    target.open("wb") as file,
                ):
                    file.writelines(body.iter_bytes())
        return dest

    def _request_once(self, method: str, path: str, options: Mapping[str, Any]) -> Any:
        if "content" in options:  # A file, which an earlier try may have read.
            options["content"].seek(0)
        with self._stream(method, path, **options) as response:
            data = response.read()
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if is_json and data else data

    @contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise _error_of(response)
                yield response
        except httpx.TransportError as error:
            raise Unreachable(
                f"No service answers at {self.url} ({describe(error)}). Check ETUDE_URL, or start "
                "one with `etude serve`."
            ) from error


def _error_of(response: httpx.Response) -> Exception:
    response.read()
    try:
        message = str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} gave HTTP {response.status_code}. Is it an Etude service?"
    if response.status_code == 429 or response.is_server_error:
        return Unreachable(message)
    return InputError(message)
