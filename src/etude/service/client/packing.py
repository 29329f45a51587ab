"""Packs a job: a recipe whose paths point into an upload, and the zip file that is that upload."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from etude.cluster.file_sync import walk
from etude.control.config import ControlRecipe
from etude.core.errors import InputError
from etude.core.settings import Refers
from etude.envs.config import MIX, OneEnv
from etude.envs.workload import EnvPart, Workload
from etude.runs.references import Reference, map_items, rewrite
from etude.service import wire
from etude.service.jobs import bundle
from etude.service.schemas import ON_CLIENT
from etude.system import user_code
from etude.training.config import Recipe

TASK_KEYS = {"data", "eval_data", "eval_fraction", "columns", "encoding"}
"""The `[env]` keys that are used up here, since the tasks are sent already parsed."""

Member = tuple[str, Iterable[bytes]]
"""The name and the content of one file in a zip."""


@dataclass
class UploadFiles:
    """Collects the files that a recipe names, and gives each a name in the upload."""

    runs_code: bool
    _names: dict[tuple[Path, bool], str] = field(default_factory=dict, init=False)
    """Names in the upload, by path and by whether that is a folder of code."""
    _code_files: set[Path] = field(default_factory=set, init=False)
    """The files that the recipe names, which are sent even if git ignores them."""

    def add_path(self, path: Path, is_code: bool = False) -> str:
        """Adds a file or a folder, and returns its name in the upload."""
        if not path.exists():
            raise InputError(f"There is no file or folder at {path}.")
        return self._names.setdefault((path, is_code), f"{len(self._names)}/{path.name}")

    def add_code(self, value: Any) -> Any:
        """Adds the folder of a `file.py:name`, if code is sent. Returns the value to send."""
        code = user_code.split_name(value) if isinstance(value, str) else None
        if not (self.runs_code and code and Path(code[0]).is_absolute()):
            return value
        file = Path(code[0])
        self._code_files.add(file)
        return f"{self.add_path(file.parent, is_code=True)}/{file.name}:{code[1]}"

    def write(self, file: IO[bytes], max_bytes: float) -> None:
        """Writes the zip. The same input gives the same bytes, so a job can be sent twice."""
        written = 0
        with zipfile.ZipFile(file, "w") as archive:
            for name, chunks in self._members():
                info = zipfile.ZipInfo(name)
                info.compress_type = zipfile.ZIP_DEFLATED
                with archive.open(info, "w", force_zip64=True) as member:
                    for chunk in chunks:
                        written += len(chunk)
                        if written > max_bytes:
                            raise InputError(
                                f"With {name}, the upload is over the service's limit of "
                                f"{max_bytes / 1e6:g} MB."
                            )
                        member.write(chunk)

    def _members(self) -> Iterator[Member]:
        for (root, is_code), name in self._names.items():
            paths = set(walk(root, is_code))
            if is_code:
                paths |= {p for p in self._code_files if p.parent == root and p.is_file()}
            for path in sorted(paths):
                with path.open("rb") as data:
                    yield str(name / path.relative_to(root)), iter(partial(data.read, 1 << 20), b"")

    def _add_reference(self, reference: Reference) -> Any:
        if reference.kind is Refers.FILE:
            return self.add_path(Path(reference.value))
        if reference.kind in (Refers.CODE, Refers.ARGUMENT):
            return map_items(self.add_code, reference.value)
        return reference.value


@dataclass
class JobPacker(UploadFiles):
    """Packs a language model's job. Call `table` before `write`."""

    recipe: Recipe
    workload: Workload
    on_client: bool

    def table(self) -> dict[str, Any]:
        recipe = self.recipe
        dumped = recipe.model_dump(mode="json", exclude_unset=True, exclude={"env"})
        table: dict[str, Any] = rewrite(dumped, Recipe, self._add_reference)
        if not recipe.env.parts:
            return table | {"env": self._env_table(recipe.env, self.workload.parts[0])}
        parts = {}
        for (name, config), part in zip(recipe.env.parts.items(), self.workload.parts, strict=True):
            parts[name] = self._env_table(config, part) | {"weight": config.weight}
        return table | {"env": {"name": MIX, "parts": parts}}

    def _env_table(self, config: OneEnv, part: EnvPart) -> dict[str, Any]:
        if self.on_client:
            return {"name": ON_CLIENT}
        paths = {k: self.add_path(v) for k, v in part.env.settings.items() if isinstance(v, Path)}
        dumped = config.model_dump(mode="json", exclude_unset=True, exclude=TASK_KEYS)
        return dict(rewrite(dumped, type(config), self._add_reference)) | paths

    def _members(self) -> Iterator[Member]:
        for i, part in enumerate(self.workload.parts):
            for split, tasks in (("train", part.train), ("eval", part.eval)):
                yield bundle.tasks_file(i, split), (wire.dumps(task) + b"\n" for task in tasks)
        yield from super()._members()


@dataclass
class ControlJobPacker(UploadFiles):
    """Packs a control job. Call `table` before `write`."""

    recipe: ControlRecipe

    def table(self) -> dict[str, Any]:
        from etude.control.envs.registry import EnvFactory

        factory = EnvFactory(self.recipe)
        arguments = {f"env.{key}": value for key, value in factory.keys.items()}
        arguments |= {f"eval.env.{key}": value for key, value in factory.eval_keys.items()}

        def add(reference: Reference) -> Any:
            typed = arguments.get(reference.key)
            return (
                self.add_path(typed) if isinstance(typed, Path) else self._add_reference(reference)
            )

        dumped = self.recipe.model_dump(mode="json", exclude_unset=True)
        return dict(rewrite(dumped, ControlRecipe, add))
