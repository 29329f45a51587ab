"""The folder of a run in stages. Each stage is an ordinary run in it, as docs/stages.md says."""

import json
import os
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.system import files

INDEX = "stages.json"
FORMAT = 1
EVALS, DATA = "evals", "data"
START = "start"
"""Stands for the model that the first stage begins with."""
PREFIX = "stage:"
"""In a recipe, `stage:NAME` names an earlier stage's run."""


class StagedFolder:
    """Finds the stages of a run, their common evaluations, and the data that is drawn from them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.toml"

    def exists(self) -> bool:
        return (self.path / INDEX).is_file()

    def about(self) -> dict[str, Any]:
        """The content of stages.json."""
        try:
            about: dict[str, Any] = json.loads((self.path / INDEX).read_bytes())
            newer = about["format"] > FORMAT
            about["stages"], about["final"] = list(about["stages"]), str(about["final"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / INDEX} is damaged ({error}).") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer Etude. Upgrade to open it.")
        return about

    def record(self, stages: list[str], final: str) -> None:
        """`final` is the stage whose model is the whole run's."""
        here = os.path.abspath(self.path)
        about = {"format": FORMAT, "stages": stages, "final": final, "folder": here}
        files.write_text(self.path / INDEX, files.to_json(about, indent=2) + "\n")

    def begun(self) -> list[str]:
        """The stages that have a run, in order."""
        return [name for name in self.about()["stages"] if (self.path / name / "run.json").exists()]

    def evaluation(self, stage: str) -> Path:
        return self.path / EVALS / stage

    def drawn_from(self, stage: str) -> Path:
        return self.path / DATA / stage

    def scores(self) -> dict[str, dict[str, Any]]:
        """The row of each common evaluation that has finished, in order."""
        names = (START, *self.about()["stages"])
        rows = {name: files.read_lines(self.evaluation(name) / "evals.jsonl") for name in names}
        return {name: found[0] for name, found in rows.items() if found}


def final_run(path: Path) -> Path:
    """The stage that a run in stages stands for. Any other path stands for itself."""
    folder = StagedFolder(path)
    if not folder.exists():
        return path
    final, begun = folder.about()["final"], folder.begun()
    if final not in begun:
        other = f", or name a stage, as in {path / begun[-1]}" if begun else ""
        raise InputError(f"{path} has not reached its stage {final} yet. Carry it on{other}.")
    return Path(path / final)


def common_evaluation(path: Path) -> Path | None:
    """The finished common evaluation of a stage, or of a run's final stage."""
    stage = final_run(path)
    folder = StagedFolder(stage.parent)
    if folder.exists() and stage.name in folder.scores():
        return folder.evaluation(stage.name)
    return None
