"""`etude.Job`: one job on a service, from its user's side."""

import codecs
import logging
import os
import sys
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.model.source import OPTIMIZER_FILES
from etude.service.client.connection import ServiceConnection, Unreachable
from etude.service.schemas import AWAITING_CLIENT, DETACHED, JUST_QUEUED
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.envs.workload import Workload
    from etude.training.config import Recipe

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
RECONNECT_SECONDS = 3600
"""How long to wait for a service that is being restarted, or a network that is down."""


class Job:
    """A job on a service. `Client.submit` and `Client.job` return one."""

    def __init__(
        self, connection: ServiceConnection, id: str, local: "tuple[Recipe, Workload] | None" = None
    ) -> None:
        self.id = id
        self._connection = connection
        self._local = local
        self._path = f"/api/jobs/{quote(id, safe='').replace('.', '%2E') or '-'}"

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> dict[str, Any]:
        return dict(self._request("GET"))

    def pause(self) -> dict[str, Any]:
        return dict(self._request("POST", "/pause"))

    def resume(self, memory_gb: float | None = None) -> dict[str, Any]:
        return dict(self._request("POST", "/resume", json={"memory_gb": memory_gb}))

    def cancel(self) -> dict[str, Any]:
        return dict(self._request("POST", "/cancel"))

    def delete(self) -> None:
        self._request("DELETE")

    def checkpoints(self) -> list[dict[str, Any]]:
        return list(self._request("GET", "/checkpoints"))

    def download(self, dest: str | os.PathLike[str], checkpoint: int | str | None = None) -> Path:
        """Fetches the run folder, with one checkpoint (by default the last) and no optimiser."""
        matches = stored = self.checkpoints()
        if checkpoint == "best":
            matches = [entry for entry in stored if entry["best"]]
        elif checkpoint is not None:
            matches = [entry for entry in stored if str(entry["step"]) == str(checkpoint)]
        if checkpoint is not None and not matches:
            steps = ", ".join(str(entry["step"]) for entry in stored) or "none"
            message = f"The job {self.id} has no checkpoint {checkpoint!r}. It has: {steps}."
            raise InputError(message)

        def wanted(name: str) -> bool:
            if not name.startswith("checkpoints/"):
                return not name.startswith("pending/")
            is_chosen = bool(matches) and name.startswith(matches[-1]["path"])
            return is_chosen and not fnmatch(name, f"*/{OPTIMIZER_FILES}")

        return self._connection.download(f"{self._path}/files", expanded(dest), wanted)

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Yields the job's output, piece by piece. With `follow`, until it ends or pauses."""
        return filter(None, self._poll(follow))

    def wait(self, *, quiet: bool = True) -> dict[str, Any]:
        """Waits until the job ends or pauses, and returns its status."""
        for text in self._poll(follow=True, quiet=quiet):
            _show(text, quiet)
        return self.status()

    def attach(self, recipe: Any = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
        """Plays the job's episodes here until it ends or pauses, and returns its status.

        The arguments are those of `submit`. They are needed only on another machine, or for an
        environment that was given as an object to another process.
        """
        from etude.rollout.event_loop import EventLoopThread
        from etude.service.client import local
        from etude.service.client.env_client import EnvClient

        status = self.status()
        if not status["client"]:
            message = f"The job {self.id} plays its episodes on the service. See `etude logs`."
            raise InputError(message)
        if status["state"] in ("finished", "cancelled"):
            return status
        if recipe is not None or settings:
            checked, workload = local.load(recipe, settings)
        else:
            checked, workload = self._local or local.load_for_attach(self.id)
        workload = local.submitted_workload(status, checked, workload)
        self.resume()
        env_client = EnvClient(self._connection, self.id, checked, workload)
        with EventLoopThread(checked.rollout.timeout) as background:
            background.closers.append(env_client.close)
            playing = background.submit(env_client.run())
            for text in self._poll(follow=True, quiet=quiet, attached=True):
                if playing.done():
                    playing.result()
                else:
                    background.check()
                _show(text, quiet)
        return self.status()

    def _request(self, method: str, route: str = "", **options: Any) -> Any:
        return self._connection.request(method, self._path + route, **options)

    def _poll(self, follow: bool, quiet: bool = False, attached: bool = False) -> Iterator[str]:
        """Yields new output, or at least empty text after each poll, and logs why the job waits."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset = 0
        answered_at: float | None = None
        last_reason = ""
        unremarkable = ("", JUST_QUEUED, AWAITING_CLIENT) if attached else ("", JUST_QUEUED)
        while True:
            try:
                status = self.status()
                answered_at = time.monotonic()
                while data := self._request("GET", "/logs", params={"offset": offset}):
                    offset += len(data)
                    yield decoder.decode(data)
                reason = status["reason"]
                will_resume = attached and status["state"] == "paused" and reason == DETACHED
                if not follow or not (status["state"] in ("queued", "running") or will_resume):
                    return
            except Unreachable as error:
                if not follow or answered_at is None:
                    raise
                if time.monotonic() > answered_at + RECONNECT_SECONDS:
                    raise
                reason = f"{error} Trying again."
            if not quiet and reason != last_reason and reason not in unremarkable:
                log.warning("%s", reason)
            last_reason = reason
            yield ""
            time.sleep(POLL_SECONDS)


def _show(text: str, quiet: bool) -> None:
    if not quiet:
        print(printable(text), end="", file=sys.stderr, flush=True)
