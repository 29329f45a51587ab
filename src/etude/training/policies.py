"""Loading each policy: its model, tokenizer, template and sampler, and a learner if it trains."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.engines import Learner
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.data.encoding import read_text
from etude.learner.local import LocalLearner
from etude.model import weights
from etude.model.config import DEFAULT_POLICY
from etude.model.language_model import LanguageModel
from etude.model.source import OPTIMIZER_FILE, Source
from etude.rollout.config import DEFAULT_CONTEXT
from etude.rollout.template import ChatTemplate
from etude.runs import files
from etude.runs.folder import START, RunFolder
from etude.sampler.engine import Engine
from etude.training.config import Recipe


@dataclass(frozen=True)
class LoadedPolicy:
    tokenizer: Any
    template: ChatTemplate
    max_context: int
    sampler: Engine
    learner: Learner | None
    facts: dict[str, Any]
    """For run.json."""

    def save(self, folder: Path) -> None:
        if self.learner:
            self.learner.save(folder)
            self.tokenizer.save_pretrained(folder)


def find_sources(recipe: Recipe) -> dict[str, Source]:
    return {name: Source.find(c.name, c.revision, name) for name, c in recipe.models.items()}


def sources_for_run(recipe: Recipe, folder: RunFolder, carries_on: bool) -> dict[str, Source]:
    """A resume must begin from the very weights that the run first did."""
    if not carries_on:
        sources = find_sources(recipe)
        if (folder.path / START).exists():  # of a start that came to nothing
            files.remove(folder.path / START)
        for name, source in sources.items():
            if source.run:
                kept = folder.adopt(Path(source.name), name, leave_out=OPTIMIZER_FILE)
                sources[name] = Source(str(kept.resolve()))
        return sources
    sources = {}
    for name, facts in folder.about()["policies"].items():
        kept = folder.path / START / name
        if kept.exists() or Path(facts["name"]).is_absolute():
            sources[name] = Source.find(str(kept) if kept.exists() else facts["name"])
        else:
            sources[name] = Source(facts["name"], facts["revision"])
    return sources


def load_policies(
    recipe: Recipe, sources: Mapping[str, Source], trained: Collection[str] = ()
) -> dict[str, LoadedPolicy]:
    return {name: _load(recipe, name, source, name in trained) for name, source in sources.items()}


def _load(recipe: Recipe, name: str, source: Source, trains: bool) -> LoadedPolicy:
    config = recipe.models[name]
    if not trains:
        config = config.model_copy(update={"frozen": True, "lora_rank": 0})
    template_text = read_text(Path(config.chat_template)) if config.chat_template else None
    model = weights.load_model(source, config, derive_seed(recipe.seed, "lora", name))
    tokenizer = weights.load_tokenizer(source)
    if template_text is not None:
        tokenizer.chat_template = template_text
    source = weights.pinned(source)
    template = ChatTemplate(tokenizer, _stop_ids(model), config.chat_template_kwargs)
    max_context = _max_context(recipe, name, model)
    sampler = Engine(model, recipe.sampler, max_context, template.codec.decode)
    learner = None
    if trains:
        keep_reference = recipe.algorithm.kl > 0
        learner = LocalLearner(model, source, recipe.learner, recipe.optimizer, keep_reference)
    facts = {
        "name": source.name,
        "revision": source.revision,
        "device": str(model.device),
        "dtype": str(model.head.weight.dtype).removeprefix("torch."),
        "shares_prefixes": model.shares,
        "trained_parameters": sum(p.numel() for p in model.trainable().values()),
    }
    return LoadedPolicy(tokenizer, template, max_context, sampler, learner, facts)


def _stop_ids(model: LanguageModel) -> list[int]:
    stops = getattr(model.net.generation_config, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def _max_context(recipe: Recipe, name: str, model: LanguageModel) -> int:
    asked, limit = recipe.rollout.max_context, model.context_limit
    if asked and limit and asked > limit:
        whose = "the model" if name == DEFAULT_POLICY else f"policies.{name}"
        raise InputError(f"rollout.max_context = {asked} is more than {whose} can take: {limit}.")
    return asked or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
