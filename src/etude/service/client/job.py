"""One job, from its user's side."""

import codecs
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.model.source import OPTIMIZER_FILES
from etude.service.client.connection import ServiceConnection, Unreachable
from etude.service.schemas import ALONE, DETACHED, NEW
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.envs.workload import Workload
    from etude.training.config import Recipe

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 3600
"""For a service that is being restarted, or a network that is down."""


class Job:
    def __init__(
        self, connection: ServiceConnection, id: str, local: "tuple[Recipe, Workload] | None" = None
    ) -> None:
        self.id, self._connection, self._local = id, connection, local
        self._path = f"/api/jobs/{quote(id, safe='').replace('.', '%2E') or '-'}"

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> dict[str, Any]:
        return dict(self._connection.ask("GET", self._path))

    def pause(self) -> dict[str, Any]:
        return dict(self._connection.ask("POST", f"{self._path}/pause"))

    def resume(self, memory_gb: float | None = None) -> dict[str, Any]:
        return dict(
            self._connection.ask("POST", f"{self._path}/resume", json={"memory_gb": memory_gb})
        )

    def cancel(self) -> dict[str, Any]:
        return dict(self._connection.ask("POST", f"{self._path}/cancel"))

    def delete(self) -> None:
        self._connection.ask("DELETE", self._path)

    def checkpoints(self) -> list[dict[str, Any]]:
        return list(self._connection.ask("GET", f"{self._path}/checkpoints"))

    def download(self, dest: str | os.PathLike[str], checkpoint: int | str | None = None) -> Path:
        """Its run folder, with one checkpoint (by default the last) and no optimiser."""
        kept = self.checkpoints()
        named = [c for c in kept if str(checkpoint) in ("None", str(c["step"]), "best" * c["best"])]
        if checkpoint is not None and not named:
            steps = ", ".join(str(own["step"]) for own in kept) or "none"
            raise InputError(
                f"The job {self.id} has no checkpoint {checkpoint!r}. It has: {steps}."
            )

        def wanted(name: str) -> bool:
            if not name.startswith("checkpoints/"):
                return not name.startswith("pending/")
            ours = bool(named) and name.startswith(named[-1]["path"])
            return ours and not fnmatch(name, f"*/{OPTIMIZER_FILES}")

        return self._connection.download(f"{self._path}/files", expanded(dest), wanted)

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Its output, piece by piece. With `follow`, until it ends or pauses."""
        return filter(None, self._follow(follow))

    def wait(self, *, quiet: bool = True) -> dict[str, Any]:
        """Until it ends or pauses. Returns its status."""
        self._show(quiet, lambda: None)
        return self.status()

    def attach(self, recipe: Any = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
        """Play its episodes here until it ends or pauses. The arguments are those of `submit`.

        They are needed only for an environment that was given as an object to another process, or
        on another machine.
        """
        from etude.rollout.event_loop import EventLoopThread
        from etude.service.client import local
        from etude.service.client.env_client import EnvClient

        if not (status := self.status())["client"]:
            raise InputError(
                f"The job {self.id} plays its episodes on the service. See `etude logs`."
            )
        if status["state"] in ("finished", "cancelled"):
            return status
        given = recipe is not None or settings
        own, workload = (
            local.load(recipe, settings) if given else self._local or local.recall(self.id)
        )
        workload = local.as_sent(status, own, workload)
        local.check_same(status, own, workload)
        self.resume()
        attendance = EnvClient(self._connection, self.id, own, workload)
        with EventLoopThread(own.rollout.timeout) as background:
            background.closers.append(attendance.close)
            playing = background.submit(attendance.attend())
            self._show(
                quiet, lambda: playing.result() if playing.done() else background.check(), True
            )
        return self.status()

    def _show(self, quiet: bool, check: Callable[[], None], attached: bool = False) -> None:
        for text in self._follow(True, attached, not quiet):
            check()
            if not quiet:
                print(printable(text), end="", file=sys.stderr, flush=True)

    def _follow(self, follows: bool, attached: bool = False, tells: bool = True) -> Iterator[str]:
        """It yields something, if only empty text, every half second."""
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        heard, told = time.monotonic(), ""
        while True:
            try:
                status = self.status()
                while data := self._connection.ask(
                    "GET", f"{self._path}/logs", params={"offset": offset}
                ):
                    offset += len(data)
                    yield decoder.decode(data)
                heard, reason = time.monotonic(), status["reason"]
                comes_back = attached and status["state"] == "paused" and reason == DETACHED
                if not follows or not (status["state"] in ("queued", "running") or comes_back):
                    return
            except Unreachable as error:
                if (
                    not follows
                    or not (offset or told)
                    or time.monotonic() > heard + PATIENCE_SECONDS
                ):
                    raise
                reason = f"{error} Trying again."
            if tells and reason not in ("", told, NEW, ALONE * attached):
                log.warning("%s", reason)
            told = reason or NEW
            yield ""
            time.sleep(POLL_SECONDS)
