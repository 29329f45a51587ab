"""From a recipe's name and its overrides to checked settings, with every path made absolute."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from etude.algorithms.config import renamed
from etude.core.errors import InputError, suggest
from etude.core.paths import expanded
from etude.data.sources import is_hub_name
from etude.envs.config import PartConfig
from etude.envs.packages.installed import find_installed, installed
from etude.envs.registry import BUILT_IN as ENVIRONMENTS
from etude.envs.registry import is_name
from etude.runs.folder import split_run_name
from etude.runs.recipes import Table, merge, read_table, validate
from etude.system.signatures import located
from etude.system.user_code import anchored as anchored_code
from etude.training.config import Recipe

BUILT_IN = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))
}


def load_recipe(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Recipe:
    """Paths are relative to the recipe's folder; in an override, to the working directory."""
    table: Table = {}
    if name is not None:
        path = expanded(name)
        if path.is_file():
            table = anchored(read_table(path), path.parent)
        elif str(name) in BUILT_IN:
            table = read_table(BUILT_IN[str(name)])
        elif is_name(str(name)):
            own = package.recipe() if (package := find_installed(str(name))) else None
            table = anchored(read_table(own), own.parent) if own else {}
            table = merge(anchored({"env": {"name": str(name)}}), table)
        else:
            known = {*BUILT_IN, *ENVIRONMENTS, *(one.entry.name for one in installed())}
            raise InputError(
                f"{name} is not a recipe file, a built-in recipe or an environment. "
                + suggest(str(name), known)
            )
    own, asked = table.get("algorithm"), overrides.get("algorithm")
    if isinstance(own, dict) and isinstance(asked, Mapping) and "name" in asked:
        table["algorithm"] = renamed(own, asked["name"])
    return validate(merge({"env": {}} | table, anchored(overrides)), Recipe)


def anchored(table: Mapping[str, Any], base: Path = Path()) -> Table:
    def absolute(name: str) -> str:
        return os.path.abspath(base / expanded(name))

    def data(name: str) -> str:
        return name if is_hub_name(name) and not Path(absolute(name)).exists() else absolute(name)

    code = partial(anchored_code, folder=base)

    def model(name: str) -> str:
        is_local = name.startswith((".", "~")) or split_run_name(absolute(name))[0].exists()
        return absolute(name) if is_local else name

    def applied(section: Any, /, **changes: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        if section.get("base_url") and "chat_template" in changes:  # its name is the endpoint's
            return section
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in section.items()}
        names = {key: name for key in changes if isinstance(name := given.get(key), str) and name}
        return given | {key: changes[key](name) for key, name in names.items()}

    def environment(section: Any) -> Any:
        own = set(section) - set(PartConfig.model_fields) if isinstance(section, Mapping) else ()
        changes = {str(key): partial(located, folder=base) for key in own} | {
            "name": code,
            "data": data,
            "eval_data": data,
        }
        section = applied(section, **changes)
        if isinstance(section, dict):
            # An adapter's keys that name the user's code.
            section |= {"id": code(section["id"])} if isinstance(section.get("id"), str) else {}
            if isinstance(named := section.get("functions"), list):
                section["functions"] = [code(f) if isinstance(f, str) else f for f in named]
            if "skills" in section:
                section["skills"] = applied(section["skills"], library=absolute, embedding=model)
            if isinstance(servers := section.get("mcp"), Mapping):
                section["mcp"] = {name: server(table) for name, table in servers.items()}
        return section

    def server(section: Any) -> Any:
        here = {"cwd": "."} if isinstance(section, Mapping) and "command" in section else None
        return applied(here | dict(section) if here else section, cwd=absolute)

    table = dict(table)
    if "sandbox" in table:
        table["sandbox"] = applied(table["sandbox"], system=absolute)
    if "sampler" in table:
        table["sampler"] = applied(table["sampler"], venv=absolute)
    if isinstance(cluster := table.get("cluster"), Mapping) and isinstance(
        cluster.get("files"), list
    ):
        table["cluster"] = {**cluster, "files": [absolute(str(name)) for name in cluster["files"]]}
    if "env" in table:
        table["env"] = env = environment(table["env"])
        if isinstance(env, dict) and isinstance(parts := env.get("parts"), Mapping):
            env["parts"] = {key: environment(part) for key, part in parts.items()}
    if "algorithm" in table:
        table["algorithm"] = applied(table["algorithm"], advantage=code, loss=code)
    if "model" in table:
        table["model"] = applied(table["model"], name=model, chat_template=absolute, script=code)
    if isinstance(policies := table.get("policies"), Mapping):
        table["policies"] = {
            key: applied(policy, name=model, chat_template=absolute, script=code)
            for key, policy in policies.items()
        }
    return table
