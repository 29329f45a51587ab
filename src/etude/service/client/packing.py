"""From a recipe with this machine's paths to one that the service takes, and its upload."""

import hashlib
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from etude.cluster.file_sync import walk
from etude.control.config import ControlRecipe
from etude.core.env import Env
from etude.core.errors import InputError
from etude.envs.config import MIX, OneEnv
from etude.envs.workload import EnvPart, Workload
from etude.runs.recipes import fixed_settings
from etude.service import wire
from etude.service.jobs import bundle
from etude.service.schemas import ON_CLIENT, ClientEnv
from etude.system import user_code
from etude.training.config import Recipe

READ_HERE = ("data", "eval_data", "eval_fraction", "columns", "encoding")


def described(recipe: Recipe, workload: Workload) -> list[ClientEnv]:
    return list(map(_described, recipe.env.each(), workload.parts))


def _described(config: OneEnv, part: EnvPart) -> ClientEnv:
    """A path may differ on another machine, and a later version has more keys with defaults."""
    usual = fixed_settings(type(config)(name=config.name))
    fixed = {k: v for k, v in fixed_settings(config).items() if k not in usual or v != usual[k]}
    fixed = {k: v for k, v in fixed.items() if k not in part.env.settings} | part.env.chosen
    plain = {k: own for k, v in sorted(fixed.items()) if (own := _portable(v)) is not None}
    digest = hashlib.sha256(wire.dumps([plain, part.env.cls.roles, len(part.train)]))
    for task in (*part.train, *part.eval):
        content = [task.id, task.prompt, task.answer, task.row, task.images]
        # A stored job's digest covers no bytes, and its client must still be able to attach.
        digest.update(wire.dumps(content, with_bytes=False))
    return ClientEnv(
        roles=list(part.env.cls.roles),
        asks=list(part.env.declared("asks")),
        version=part.env.version and part.env.version[:200],
        scores_groups=part.env.cls.score_group is not Env.score_group,
        digest=digest.hexdigest(),
    )


def _portable(value: Any) -> Any:
    """What of a setting is the same on any machine."""
    if isinstance(value, dict):
        return {str(key): _portable(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_portable, value))
    if isinstance(value, str) and (named := user_code.split_name(value)):
        return named[1]
    return value if isinstance(value, str | int | float) else None


@dataclass
class UploadFiles:
    """Those that a recipe names, each with its place in the upload."""

    runs_code: bool
    _places: dict[tuple[Path, bool], str] = field(default_factory=dict, init=False)
    _named: set[Path] = field(default_factory=set, init=False)
    """Code files that the recipe names, which are sent even if git ignores them."""

    def write(self, file: IO[bytes], most_bytes: float) -> None:
        """After `table`. The same input gives the same bytes, so a job can be sent twice."""
        room = most_bytes
        with zipfile.ZipFile(file, "w") as archive:

            def add(name: str, chunks: Iterable[bytes]) -> None:
                nonlocal room
                (info := zipfile.ZipInfo(name)).compress_type = zipfile.ZIP_DEFLATED
                with archive.open(info, "w", force_zip64=True) as member:
                    for chunk in chunks:
                        if (room := room - len(chunk)) < 0:
                            raise InputError(
                                f"With {name}, the upload is over the service's limit of "
                                f"{most_bytes / 1e6:g} MB."
                            )
                        member.write(chunk)

            for name, chunks in self._made():
                add(name, chunks)
            for (root, is_code), place in self._places.items():
                named = {file for file in self._named if is_code and file.parent == root}
                for path in sorted({*walk(root, is_code), *filter(Path.is_file, named)}):
                    with path.open("rb") as data:
                        add(
                            str(place / path.relative_to(root)),
                            iter(partial(data.read, 1 << 20), b""),
                        )

    def _made(self) -> Iterable[tuple[str, Iterable[bytes]]]:
        """Members that are no file on this machine."""
        return ()

    def _code(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._code, value))
        if not (
            self.runs_code and isinstance(value, str) and (parts := user_code.split_name(value))
        ):
            return value
        if not (file := Path(parts[0])).is_absolute():
            return value
        self._named.add(file)
        return f"{self._place(file.parent, is_code=True)}/{file.name}:{parts[1]}"

    def _place(self, path: Path, is_code: bool = False) -> str:
        if not path.exists():
            raise InputError(f"There is no file or folder at {path}.")
        return self._places.setdefault((path, is_code), f"{len(self._places)}/{path.name}")


@dataclass
class ControlPacking(UploadFiles):
    recipe: ControlRecipe

    def table(self) -> dict[str, Any]:
        from etude.control.envs.registry import EnvFactory

        source = EnvFactory(self.recipe)
        table = self.recipe.model_dump(mode="json", exclude_unset=True)
        for own, keys in (
            (table["env"], source.keys),
            (table.get("eval", {}).get("env", {}), source.eval_keys),
            (table.get("policy", {}), {}),
        ):
            for key, value in own.items():
                is_path = isinstance(keys.get(key), Path)
                own[key] = self._place(keys[key]) if is_path else self._code(value)
        return table


@dataclass
class Packing(UploadFiles):
    recipe: Recipe
    workload: Workload
    on_client: bool

    def _made(self) -> Iterable[tuple[str, Iterable[bytes]]]:
        for i, part in enumerate(self.workload.parts):
            for split, tasks in (("train", part.train), ("eval", part.eval)):
                yield bundle.tasks_file(i, split), (wire.dumps(task) + b"\n" for task in tasks)

    def table(self) -> dict[str, Any]:
        recipe = self.recipe
        table = recipe.model_dump(mode="json", exclude_unset=True, exclude={"env"})
        for model in (table.get("model", {}), *table.get("policies", {}).values()):
            if model.get("chat_template"):
                model["chat_template"] = self._place(Path(model["chat_template"]))
            if model.get("script"):
                model["script"] = self._code(model["script"])
        for key in {"advantage", "loss"} & table.get("algorithm", {}).keys():
            table["algorithm"][key] = self._code(table["algorithm"][key])
        if not recipe.env.parts:
            return table | {"env": self._env(recipe.env, self.workload.parts[0])}
        pairs = zip(recipe.env.parts.items(), self.workload.parts, strict=True)
        parts = {name: self._env(own, part) | {"weight": own.weight} for (name, own), part in pairs}
        return table | {"env": {"name": MIX, "parts": parts}}

    def _env(self, config: OneEnv, part: EnvPart) -> dict[str, Any]:
        if self.on_client:
            return {"name": ON_CLIENT}
        table = config.model_dump(mode="json", exclude_unset=True, exclude=set(READ_HERE))
        paths = {k: self._place(v) for k, v in part.env.settings.items() if isinstance(v, Path)}
        if config.skills.library:
            table["skills"]["library"] = self._place(Path(config.skills.library))
        return {key: self._code(value) for key, value in table.items()} | paths
