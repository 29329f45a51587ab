"""`etude plan`: a layout for a recipe, on described GPUs or on those that are there."""

import logging
import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude.cli.common import AsJson, Overrides, parsed, recipe_from
from etude.core.errors import InputError
from etude.engines.gpus import GB, Hardware, gpu_named
from etude.system.files import to_json

if TYPE_CHECKING:
    from etude.training.config import Recipe

log = logging.getLogger(__name__)
app = typer.Typer()

COUNTS = (
    *("cluster.learners", "cluster.samplers", "cluster.replicas", "sampler.gpus"),
    *(f"cluster.{kind}_parallel" for kind in ("tensor", "context", "expert", "pipeline")),
)
"""As overrides these are kept from the recipe, which checks them only as a whole layout."""
CHOICES = ("cluster.placement", "sampler.backend", "learner.activation_offload")
Key = tuple[str, str]
"""The stage that an override is for, or "" for all, and its key."""


@app.command()
def plan(
    recipe: Annotated[
        str, typer.Argument(help="A recipe; or a model's id, folder or config.json.")
    ],
    overrides: Overrides = None,
    gpus: Annotated[
        str | None, typer.Option(help="As in 8xH100 or 1x16GB. Default: those that are there.")
    ] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="Default: 8.")] = None,
    network_gbit: Annotated[
        float, typer.Option(min=0.01, help="Between nodes, a second and for each GPU.")
    ] = 400,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=0, help="The mean that a group's episodes share.")
    ] = None,
    reply_tokens: Annotated[
        int | None, typer.Option(min=1, help="The mean of the rest of an episode.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Choose how to lay a run out on GPUs, and say why. It needs no weights and no GPU."""
    hardware = Hardware.parse(gpus) if gpus is not None else None
    rest, counts, given = _split(overrides or [])
    recipes, arguments = _read(recipe, rest)
    hardware = hardware or _found([*recipes.values()][-1])
    per_node = gpus_per_node or hardware.per_node
    hardware = replace(hardware, per_node=per_node, network_gbit=network_gbit)

    from etude.training import plan as planning
    from etude.training import plan_report as report
    from etude.training.stages import naming

    if unknown := sorted({stage for stage, _ in given} - {"", *recipes}):
        raise InputError(f"The recipe has no stage {unknown[0]!r}.")
    plans = {}
    for stage, checked in recipes.items():
        pinned = {key: n for own in ("", stage) for (of, key), n in counts.items() if of == own}
        for key in {key for of, key in given if of in ("", stage)} & set(CHOICES):
            table, field = key.split(".")
            pinned[key] = getattr(getattr(checked, table), field)
        with naming(stage) if stage else nullcontext():
            plans[stage] = planning.plan(checked, hardware, pinned, prompt_tokens, reply_tokens)
    if found := plans.get(""):
        print(to_json(report.as_json(found)) if as_json else report.as_text(found, arguments))
    elif as_json:
        print(to_json(report.stages_as_json(plans)))
    else:
        print(report.stages_as_text(plans, arguments))


def _split(overrides: list[str]) -> tuple[list[str], dict[Key, int], set[Key]]:
    """The overrides that go to the recipe, the counts that are fixed, and every key given."""
    rest, counts, given = [], {}, set()
    for override in overrides:
        name, _, value = map(str.strip, override.partition("="))
        own = re.fullmatch(r"stages\.([^.]+)\.(.+)", name)
        key = (own[1], own[2]) if own else ("", name)
        given.add(key)
        if key[1] not in COUNTS:
            rest.append(override)
        elif value.isdecimal() and int(value):
            counts[key] = int(value)
        elif value != "none":
            raise InputError(f"{name} must be a whole number from 1, not {value!r}.")
    return rest, counts, given


def _read(name: str, overrides: list[str]) -> tuple[dict[str, "Recipe"], list[str]]:
    """Each stage's recipe, or the only one under "", and the arguments that give them."""
    from etude.runs.stages import StagedFolder
    from etude.training.recipe import load_stages

    path = Path(name)
    model = str(path.parent.absolute()) if path.name == "config.json" else name
    is_model = Path(model, "config.json").is_file() or StagedFolder(path).exists()
    if is_model or ("/" in name and not _is_file_name(name)):
        overrides = [f"model.name={model}", *overrides]
        return {"": recipe_from(None, overrides, name="chat")}, ["RECIPE", *overrides]
    if stages := load_stages(name, parsed(overrides)):
        recipes = {key: stages.as_at_start(stage) for key, stage in stages.by_name.items()}
        return recipes, [name, *overrides]
    return {"": recipe_from(name, overrides)}, [name, *overrides]


def _is_file_name(name: str) -> bool:
    suffix = Path(name).suffix.partition("@")[0]
    return ":" in name or suffix in (".toml", ".yaml", ".yml", ".json", ".py")


def _found(recipe: "Recipe") -> Hardware:
    """The GPUs of the cluster that the recipe joins, or else of this machine."""
    address = recipe.cluster.address
    kinds: Counter[tuple[str, float | None]] = Counter()
    per_node: Counter[str] = Counter()
    if address not in (None, "local"):
        from etude.cluster import placement
        from etude.cluster.connection import connected

        with connected(str(address)) as ray:
            nodes = placement.nodes_of(ray).values()
        for node in (node for node in nodes if node.get("GPU")):
            label = next((k for k in node if k.startswith(placement.KIND)), "of no known kind")
            name = label.removeprefix(placement.KIND)
            kinds[name, None] += int(node["GPU"])
            per_node[name] = min(per_node[name] or int(node["GPU"]), int(node["GPU"]))
    else:
        import torch

        for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
            kinds[card.name, round(card.total_memory / GB, 1)] += 1
    if not kinds:
        where = "here" if address in (None, "local") else f"in the cluster at {address}"
        raise InputError(f"There is no GPU {where}. Describe yours, as in --gpus 8xH100.")
    name, memory = max(kinds, key=lambda kind: (kind[0] == recipe.cluster.learner_gpu, kinds[kind]))
    if len(kinds) > 1:
        log.warning("There are several kinds of GPU, and this plans for the %s ones alone.", name)
    count = kinds[name, memory]
    return Hardware(gpu_named(name, memory), count, per_node[name] or count)
