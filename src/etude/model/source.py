"""What a model's name points at: a hub model, a folder, or a checkpoint of a run."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from etude.core.errors import InputError
from etude.model.config import DEFAULT_POLICY
from etude.runs import files
from etude.runs.checksums import check_weights
from etude.runs.folder import PAST, START, RunFolder, split_run_name

ADAPTER_CONFIG = "adapter_config.json"
OPTIMIZER_FILES = "optimizer*.safetensors"
VALUE_FILE = "value_head.safetensors"
TRAINING_FILES = (OPTIMIZER_FILES, VALUE_FILE)
"""What a checkpoint holds beside the model."""
KEPT_BASE = "kept-base"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str
    """A hub id or an absolute path."""
    revision: str | None = None
    over: "Source | None" = None
    """An adapter's base, where that is not at the path that the adapter names."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, policy: str = DEFAULT_POLICY) -> "Source":
        path, which = split_run_name(name)
        if RunFolder(path).exists():
            folder = RunFolder(path).policy_folder(which, policy, any_one=True)
            return cls(str(check_weights(folder).resolve()))
        if (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists():
            if which or revision:
                raise InputError(f"{path} is a plain model folder: it has no {which or revision}.")
            return cls(str(path.resolve()))
        if path.exists():
            raise InputError(f"{path} is not a model or a run: it has no config.json or run.json.")
        if not HUB_ID.fullmatch(name):
            raise InputError(f"There is no model folder or run at {path}.")
        return cls(name, revision)

    @property
    def adapter(self) -> Path | None:
        """The folder, if it holds an adapter."""
        return Path(self.name) if (Path(self.name) / ADAPTER_CONFIG).exists() else None

    @property
    def run(self) -> Path | None:
        """The run folder, if this is one of its checkpoints."""
        path = Path(self.name)
        is_checkpoint = path.is_absolute() and path.parent.parent.name in ("checkpoints", PAST)
        return path.parents[2] if is_checkpoint and RunFolder(path.parents[2]).exists() else None

    @property
    def base(self) -> "Source":
        """Where the full weights are."""
        if self.over or self.adapter is None:
            return self.over or self
        if (self.adapter / KEPT_BASE).exists():
            return Source(str(self.adapter / KEPT_BASE))
        if self.run and (start := self.run / START / self.adapter.name).exists():
            return Source(str(start)).base  # wherever the run has been moved to
        config = json.loads((self.adapter / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        try:
            return Source.find(config["base_model_name_or_path"] or "", config.get("revision"))
        except (InputError, KeyError) as error:
            raise InputError(f"The base model of {self.adapter} is missing. {error}") from error

    def keep(self, place: Path) -> "Source":
        """Link a run's weights elsewhere, since that run may prune them, or be deleted.

        An adapter takes its base along, if that lies in a run too.
        """
        base = Path(self.base.name)
        in_a_run = base.is_absolute() and any(RunFolder(path).exists() for path in base.parents)
        with files.aside(place) as aside:
            _link(Path(self.name), aside)
            if self.adapter and in_a_run:
                _link(base, aside / KEPT_BASE)
        return Source(str(place.resolve()))


def _link(folder: Path, place: Path) -> None:
    ignore = shutil.ignore_patterns(*TRAINING_FILES, KEPT_BASE)
    shutil.copytree(folder, place, ignore=ignore, copy_function=files.link_or_copy)
