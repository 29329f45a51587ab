"""`etude.Client`: sending jobs to a service."""

import os
import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from etude.core.errors import InputError
from etude.core.settings import explain
from etude.service.client.connection import ServiceConnection
from etude.service.client.job import Job
from etude.service.schemas import JobSpec, Kind

if TYPE_CHECKING:
    from etude.control.config import ControlRecipe as ControlRecipe
    from etude.service.client.packing import Packing

UNNAMED = "To upload an environment, put it in a file and name it file.py:Name."


class Client:
    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        """By default, from `ETUDE_URL` and `ETUDE_API_KEY`."""
        self._connection = ServiceConnection(url, api_key)

    def about(self) -> dict[str, Any]:
        """Your rights, and the models, endpoints and environments that you may name."""
        return dict(self._connection.ask("GET", "/api/about"))

    def job(self, id: str) -> Job:
        return Job(self._connection, id)

    def jobs(self, state: str | None = None, limit: int = 50) -> list[dict[str, Any]]:
        """The status of each, newest first."""
        wanted = {"limit": limit} | ({"state": state} if state else {})
        return list(self._connection.ask("GET", "/api/jobs", params=wanted))

    def submit(
        self,
        recipe: str | os.PathLike[str] | None = None,
        *,
        kind: Kind = "train",
        name: str | None = None,
        here: bool = False,
        upload: bool = False,
        priority: int = 0,
        cpus: float | None = None,
        memory_gb: float | None = None,
        gpus: int | None = None,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> Job:
        """Send a job. `recipe` and `settings` are those of `etude.train`, or of `control.train`.

        Its episodes are played on this machine, by `Job.attach`, with `here` or if the service does
        not offer the environment. With `upload`, its code is sent and run there.
        """
        from etude.service.client import local
        from etude.service.client.packing import ControlPacking, Packing, described

        about = self.about()
        if not ((idempotency_key or "").isascii() and (idempotency_key or "").isprintable()):
            raise InputError("An idempotency key must be printable ASCII.")
        packing: Packing | ControlPacking
        played, client = None, []
        if kind == "control":
            packing = ControlPacking(upload, _control_recipe(recipe, settings, here))
        else:
            own, workload = local.load(recipe, settings)
            if kind == "infer":  # every row gets a reply
                workload = workload.whole()
            played = own, workload
            offered = all(c.name in about["environments"] and not c.mcp for c in own.env.each())
            packing = Packing(upload, own, workload, on_client=here or not (offered or upload))
            _check(packing, kind)
            client = described(own, workload) if packing.on_client else []
        try:
            spec = JobSpec(
                kind=kind,
                name=Path(recipe or packing.recipe.env.name).stem[:200] if name is None else name,
                recipe=packing.table(),
                runs_code=upload,
                client=client,
                priority=priority,
                cpus=cpus,
                memory_gb=memory_gb,
                gpus=gpus,
            )
        except ValidationError as error:
            raise InputError(explain(error, {})) from None
        with tempfile.TemporaryFile() as file:
            packing.write(file, about["upload_mb"] * 1e6)
            sent = self._connection.ask("POST", "/api/uploads", content=file)
        key = {"Idempotency-Key": (idempotency_key or "").strip() or secrets.token_hex(16)}
        body = spec.model_dump() | {"upload": sent["id"]}
        id = self._connection.ask("POST", "/api/jobs", json=body, headers=key)["id"]
        if client and played:
            local.remember(id, *played)
        return Job(self._connection, id, played)


def _check(packing: "Packing", kind: Kind) -> None:
    from etude.envs.registry import is_name
    from etude.training import checks

    recipe, workload = packing.recipe, packing.workload
    if packing.on_client:
        checks.check_playing(recipe, workload)
    elif packing.runs_code:
        for config in recipe.env.each():
            if not is_name(config.name) or config.name.startswith("__main__:"):
                raise InputError(UNNAMED)
    if kind == "train":
        checks.check_training(recipe, workload)
        checks.trained_policies(recipe, workload)


def _control_recipe(name: Any, settings: dict[str, Any], here: bool) -> "ControlRecipe":
    from etude.control.api import recipe_of

    if here:
        raise InputError("A control job's environment runs on the service. Leave out --here.")
    recipe, given = recipe_of(name, settings)
    if given.keys() - {"keys"}:
        raise InputError(UNNAMED)
    return recipe
