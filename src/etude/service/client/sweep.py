"""Runs a sweep's points as jobs on a service."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from etude.core.errors import InputError, RunError
from etude.runs.folder import RunFolder
from etude.runs.lifecycle import Say
from etude.runs.pairing import digest
from etude.runs.sweep_grid import Point
from etude.service.client.client import Client
from etude.service.schemas import Kind
from etude.system import files


@dataclass
class ServiceSweepRunner:
    """Submits a point, waits for it, and fetches its run folder.

    A point's idempotency key comes from its folder and its work, so the same sweep finds the same
    jobs again.
    """

    client: Client
    recipe: str
    kind: Kind
    upload: bool
    _settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    _work: dict[str, str] = field(default_factory=dict)
    _submitting: Lock = field(default_factory=Lock)

    def add(self, point: Point, folder: Path, settings: Mapping[str, Any], work: Any) -> None:
        """Adds a point, whose result depends on `work`. A run fetched for other work is refused."""
        self._settings[point.name] = settings
        self._work[point.name] = digest([self.kind, work])
        run = RunFolder(folder)
        if run.exists() and run.about().get("submitted") != self._work[point.name]:
            raise InputError(
                f"{folder} holds a run with another recipe, data or environment, or one that was "
                "not made on a service. Choose another --out."
            )

    def run(self, point: Point, folder: Path, say: Say) -> None:
        if RunFolder(folder).exists():
            return say("It has finished, and was fetched before.")
        work = self._work[point.name]
        with self._submitting:  # it imports the user's code
            job = self.client.submit(
                self.recipe,
                kind=self.kind,
                name=f"{folder.parent.name}/{point.name}"[-200:],
                upload=self.upload,
                idempotency_key=f"sweep-{digest([str(folder.absolute()), work])}",
                **self._settings[point.name],
            )
        say(f"Job {job.id}. Follow it with: etude logs {job.id} --follow")
        status = job.status()
        if status["state"] in ("paused", "failed", "cancelled"):
            job.resume()
        status = job.attach(quiet=True) if status["client"] else job.wait()
        if status["state"] != "finished":
            raise RunError(f"Job {job.id}, {status['state']}: {status['reason']}".rstrip(": "))
        with files.filling(folder) as partial:
            RunFolder(job.download(partial)).note(job=job.id, submitted=work)
        return say("Finished.")

    def stop(self) -> None:
        """Does nothing: the jobs go on, or pause if this machine was playing their episodes."""
