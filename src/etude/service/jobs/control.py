"""Control jobs: what one may name, and what its process does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.control.config import ControlRecipe
from etude.core.errors import InputError
from etude.data import limits
from etude.runs.folder import RunFolder
from etude.runs.recipes import validate
from etude.service.errors import Refusal
from etude.service.jobs import bundle
from etude.service.jobs.validation import Submission
from etude.service.planner import Size

BUILT_IN_NETWORKS = ("etude.control.envs.maintenance:Ranker",)


@dataclass
class ControlRecipeValidator(Submission):
    engines = 1

    def recipe(self, size: Size) -> ControlRecipe:
        limits.check_row(self.spec.recipe, "The recipe")
        asked = validate(self.spec.recipe, ControlRecipe)
        table, name = asked.model_dump(), asked.env.name
        if self.spec.client:
            raise InputError("A control job's environment runs on the service, not on a client.")
        if asked.logging.wandb or asked.device != "auto":
            raise Refusal(403, "logging.wandb and device may not be set in a job.")
        if not (self.spec.runs_code or name in self.config.control_environments):
            raise Refusal(403, f"env.name = {name!a:.200} may not run here without --upload.")
        for key in ("actor", "critic"):
            if (own := table["policy"][key]) and own not in BUILT_IN_NETWORKS:
                table["policy"][key] = self._code(own, f"policy.{key}")
        table["env"] = self._keys(asked.env.model_extra, "env.") | {"name": self._anchored(name)}
        table["eval"]["env"] = self._keys(asked.eval.env, "eval.env.")
        return validate(table | {"device": "auto" if size.gpus else "cpu"}, ControlRecipe)

    def _keys(self, given: dict[str, Any] | None, where: str) -> dict[str, Any]:
        """Any text could be a path, so it must be one in the upload."""

        def vetted(value: Any, key: str) -> Any:
            if self.spec.runs_code:
                return self._anchored(value)
            if key.endswith(".model"):  # MuJoCo's XML can include any other file
                raise Refusal(403, f"{key} may not be set without --upload.")
            if isinstance(value, list):
                return [vetted(item, key) for item in value]
            return value if isinstance(value, int | float | None) else self._file(value, key)

        return {key: vetted(value, where + key) for key, value in (given or {}).items()}


@dataclass(frozen=True)
class ControlWork:
    recipe: ControlRecipe
    upload: Path | None
    out: Path

    def __call__(self) -> dict[str, Any] | None:
        from etude.control.loop import run_training

        if self.upload:
            bundle.unpack(self.upload, self.out.with_name(bundle.FOLDER))
        run_training(self.recipe, self.out)
        return next(reversed(RunFolder(self.out).evals()), None)
