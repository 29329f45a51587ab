"""The public surface, one fact a line. Run it to add what is new to surface.txt."""

import dis
import inspect
import re
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import etude
from etude import control
from etude.algorithms.config import PRESETS, AlgorithmConfig
from etude.algorithms.estimators import ESTIMATORS
from etude.algorithms.losses import LOSSES
from etude.cli.main import app
from etude.control.config import ControlRecipe
from etude.control.envs import registry as control_envs
from etude.control.recipe import BUILT_IN as CONTROL_RECIPES
from etude.core.engines import Scores
from etude.envs import registry as envs
from etude.envs.config import MIX
from etude.envs.packages import installed
from etude.envs.remote.openenv import OpenEnv
from etude.optim.config import OptimizerConfig
from etude.runs.recipes import fixed_settings, validate
from etude.service import routes
from etude.service.config import ServiceConfig
from etude.service.schemas import JobSpec, JobView, Resumption, Rights
from etude.system import user_code
from etude.system.signatures import parameters_of
from etude.training.config import Recipe
from etude.training.recipe import BUILT_IN as RECIPES

PINNED = Path(__file__).with_name("surface.txt")
MANUAL = "".join(path.read_text() for path in (PINNED.parents[2] / "docs").glob("*.md"))
DESCRIBED = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", MANUAL, re.S))))
NAMESAKES = {f"etude.Skill.{name}" for name in ("new", "read", "shown")}
NAMESAKES |= {f"etude.control.Policy.{n}" for n in ("about", "actor", "config", "critic", "inputs")}
NAMESAKES |= {"etude.Image.key", "etude.Skills.by", "etude.Rubric.parts", "etude.Snapshot.path"}
"""The manual has these words for other things."""
INNER = {("etude.control.Run", "objects"), ("etude.Sandboxes", "private")}
INNER |= {("etude.Sandboxes.open", "waiting")}
NAMED = ["etude.envs.gomoku:random_player", "etude.envs.gomoku:heuristic_player"]
NAMED += [f"etude.skills.scripts:{n}" for n in ("keep_nothing", "note_a_line", "store_successes")]
NAMED += ["etude.control.envs.maintenance:Ranker"]
"""What recipes name by its module."""


def parameters(name, function, by_place=True):
    given = inspect.signature(function).parameters.values() if by_place else parameters_of(function)
    given = [p for p in given if p.name != "self" and (name, p.name) not in INNER]
    for place, p in enumerate(given):
        placed = by_place and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        plain = isinstance(p.default, str | int | float | None)
        default = "" if p.default is p.empty else f"={p.default!r:.40}" if plain else "=..."
        yield f"{name}({f'{place}: ' * placed}{stars}{p.name}{default})"
        yield from () if by_place else keys(f"{name}.{p.name}", p.annotation)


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
    for made in (vars(base)["__init__"].__code__ for base in ours if "__init__" in vars(base)):
        names |= {i.argval for i in dis.get_instructions(made) if i.opname == "STORE_ATTR"}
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


def defaults(path, settings):
    """A run is carried on from its user's short recipe, so a new default would refuse it."""
    yield from (f"default {path}.{key} = {v!r}" for key, v in fixed_settings(settings).items())


def algorithms():
    for name in PRESETS:
        yield f"algorithm {name}"
        usual, own = (fixed_settings(AlgorithmConfig(name=n)) for n in ("grpo", name))
        yield from (f"algorithm {name}: {k} = {v!r}" for k, v in own.items() if v != usual[k])
    yield from (f"advantage {name}" for name in ESTIMATORS)
    yield from (f"loss {name}" for name in LOSSES)
    yield from (f"a loss's scores.{name}" for name in inspect.get_annotations(Scores))


def outside():
    yield from (f"named {name}" for name in NAMED if user_code.find(name))
    source = "".join(path.read_text() for path in Path(etude.__file__).parent.rglob("*.py"))
    yield from (f"variable {n}" for n in re.findall(r'"(ETUDE_\w+)"', source) if n in DESCRIBED)
    yield f"entry points {installed.GROUP}"


def environments():
    for name in envs.BUILT_IN:
        yield f"env {name}"
        yield from parameters(f"env {name}", envs.find(name), by_place=False)
    yield f"env {MIX}"
    yield from parameters("env ws://", OpenEnv, by_place=False)
    for name, cls in control_envs.BUILT_IN.items():
        yield from parameters(f"control env {name}", cls, by_place=False)
    yield from (f"recipe {name}" for name in RECIPES)
    yield from (f"control recipe {name}" for name in CONTROL_RECIPES)


def http():
    names = "status", "jobs", "accounts", "tinker", "checkpoints", "openai", "chat_apis", "lease"
    for name in names:
        for route in getattr(routes, name).router.routes:
            for method in getattr(route, "methods", ["WEBSOCKET"]):
                yield f"{method} {route.path}"
                yield from (
                    f"{method} {route.path}?{p.alias}" for p in route.dependant.query_params
                )


def surface():
    import etude.service.server  # noqa: F401

    tables = {"recipe": Recipe, "control": ControlRecipe, "service": ServiceConfig}
    tables |= {"rights": Rights, "job": JobSpec, "status": JobView, "resume": Resumption}
    settings = (line for name, table in tables.items() for line in keys(f"key {name}", table))
    cli = commands(typer.main.get_command(app))
    usual = [*defaults("recipe", validate({"env": {"name": "qa"}}, Recipe))]
    usual += defaults("control", validate({"env": {"name": "maintenance"}}, ControlRecipe))
    usual += [f"default lr, lora={lora}: {OptimizerConfig().peak(lora)}" for lora in (False, True)]
    return {*python(), *cli, *settings, *usual, *algorithms(), *environments(), *http(), *outside()}


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
