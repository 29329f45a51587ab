"""Finding the weights that each local policy begins from, for a run, a resume or an evaluation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.model.config import ModelConfig
from etude.model.peft_config import read_config
from etude.model.source import KEPT_BASE, Source
from etude.runs.folder import START, RunFolder
from etude.system import files
from etude.training.config import EARLIER, Recipe


def find_sources(recipe: Recipe) -> dict[str, Source]:
    models = recipe.local_models.items()
    return {name: Source.find(c.name, c.revision, c.past or name) for name, c in models}


def sources_for_evaluation(recipe: Recipe) -> dict[str, Source]:
    """A run's past self is the one that its own evaluations met: the weights that it began with."""
    sources = find_sources(recipe)
    sources.pop(EARLIER, None)
    for name, source in sources.items():
        if recipe.models[name].past and source.run:
            start = RunFolder(source.run).past_path(0) / Path(source.name).name
            if start.exists():
                sources[name] = Source(str(start))
    return sources


def sources_for_run(recipe: Recipe, folder: RunFolder, carries_on: bool) -> dict[str, Source]:
    """A resume must begin from the very weights that the run first did."""
    if not carries_on:
        sources = find_sources(recipe)
        if (folder.path / START).exists():  # of a start that came to nothing
            files.remove(folder.path / START)
        for name, source in sources.items():
            if source.run:
                sources[name] = source.keep(folder.path / START / name)
        return sources
    sources = {}
    known = folder.about()["policies"]
    for name, config in recipe.local_models.items():
        kept, facts = folder.path / START / name, known.get(name)
        if facts is None:  # it was an endpoint
            sources[name] = Source.find(config.name, config.revision, config.past or name)
        elif facts.get("digest"):
            sources[name] = _recorded(facts, folder, [kept, *_named(config)])
        elif kept.exists():
            sources[name] = Source.find(str(kept))
        elif Path(facts["name"]).is_absolute() and not Path(facts["name"]).exists():
            sources[name] = Source.find(config.name)
        else:
            sources[name] = Source(facts["name"], facts["revision"])
    return sources


def _named(config: ModelConfig) -> list[Path]:
    return [Path(config.name)] if Path(config.name).is_absolute() else []


def _recorded(facts: Mapping[str, Any], folder: RunFolder, places: list[Path]) -> Source:
    """The source that run.json describes, looked for in `places` first."""
    if not facts["digest"]:
        return Source(facts["name"], facts["revision"])
    source = Source.locate(facts["name"], facts["digest"], folder.path, places)
    if "base" not in facts:
        return source
    named = Path(read_config(Path(source.name)).get("base_model_name_or_path") or "")
    return replace(source, over=_recorded(facts["base"], folder, [places[0] / KEPT_BASE, named]))
