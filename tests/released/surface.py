"""The public surface, one fact a line. Run it to add what is new to surface.txt."""

import inspect
import re
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import etude
from etude import control
from etude.cli.main import app
from etude.control.config import Recipe as ControlRecipe
from etude.control.envs import registry as control_envs
from etude.control.recipe import BUILT_IN as CONTROL_RECIPES
from etude.envs import registry as envs
from etude.service import routes
from etude.service.config import ServiceConfig
from etude.service.schemas import JobSpec, JobView, Rights
from etude.training.config import Recipe
from etude.training.recipe import BUILT_IN as RECIPES

PINNED = Path(__file__).with_name("surface.txt")
MANUAL = "".join(path.read_text() for path in (PINNED.parents[2] / "docs").glob("*.md"))
DESCRIBED = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", MANUAL, re.S))))
NAMESAKES = {f"etude.Skill.{name}" for name in ("new", "read", "shown")}
NAMESAKES |= {"etude.Image.key", "etude.control.Policy.about"}
"""The manual has these words for other things."""


def parameters(name, function, by_place=True):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(given):
        placed = by_place and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        plain = isinstance(p.default, str | int | float | None)
        default = "" if p.default is p.empty else f"={p.default!r:.40}" if plain else "=..."
        yield f"{name}({f'{place}: ' * placed}{stars}{p.name}{default})"


def python():
    for module in (etude, control):
        for name in module.__all__:
            yield (path := f"{module.__name__}.{name}")
            found = getattr(module, name)
            if inspect.isfunction(found):
                yield from parameters(path, found)
            elif inspect.isclass(found) and found.__module__.startswith("etude"):
                yield from members(path, found)


def members(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("etude")]
    yield from (f"{path} is {base.__name__}" for base in ours[1:] if base.__name__ in etude.__all__)
    if any("__init__" in vars(base) or "_fields" in vars(base) for base in ours):
        made_by_etude = cls.__name__ in ("Job", "LiveEpisode", "Policy", "Sandbox", "Snapshot")
        yield from () if made_by_etude else parameters(path, cls)
    names = {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}
    for name in (n for n in names & DESCRIBED if n[0] != "_" and f"{path}.{n}" not in NAMESAKES):
        yield f"{path}.{name}"
        if inspect.isfunction(method := getattr(cls, name, None)):
            yield from parameters(f"{path}.{name}", method)


def commands(command, path="etude"):
    yield path
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{path} {place}: {p.name.upper()}" for place, p in enumerate(arguments))
    options = (p for p in command.params if p not in arguments)
    yield from (f"{path} {flag}" for p in options for flag in (*p.opts, *p.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def keys(path, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{path} = {value}" for value in typing.get_args(annotation))
    elif typing.get_origin(annotation):
        star = ".*" * (typing.get_origin(annotation) in (dict, list))
        for inner in typing.get_args(annotation):
            yield from keys(path + star, inner)
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{path}.{name}"
            yield from keys(f"{path}.{name}", field.annotation)


def environments():
    for name in envs.BUILT_IN:
        yield f"env {name}"
        yield from parameters(f"env {name}", envs.find(name), by_place=False)
    for name, cls in control_envs.BUILT_IN.items():
        yield from parameters(f"control env {name}", cls, by_place=False)
    yield from (f"recipe {name}" for name in RECIPES)
    yield from (f"control recipe {name}" for name in CONTROL_RECIPES)


def http():
    for name in ("status", "jobs", "accounts", "tinker", "checkpoints", "openai", "lease"):
        for route in getattr(routes, name).router.routes:
            for method in getattr(route, "methods", ["WEBSOCKET"]):
                yield f"{method} {route.path}"
                yield from (
                    f"{method} {route.path}?{p.alias}" for p in route.dependant.query_params
                )


def surface():
    import etude.service.server  # noqa: F401

    tables = {"recipe": Recipe, "control": ControlRecipe, "service": ServiceConfig}
    tables |= {"rights": Rights, "job": JobSpec, "status": JobView}
    settings = (line for name, table in tables.items() for line in keys(f"key {name}", table))
    cli = commands(typer.main.get_command(app))
    return {*python(), *cli, *settings, *environments(), *http()}


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
