"""Loading each policy: its model, tokenizer, template and sampler, and learner."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from etude.core.engines import Learner
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.data.encoding import read_text
from etude.envs.workload import Workload
from etude.learner.local import LocalLearner
from etude.learner.memory import layers_of
from etude.model import weights
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.model.language_model import LanguageModel
from etude.model.source import TRAINING_FILES, Source
from etude.model.value_head import ValueHead
from etude.model.vision import Vision
from etude.rollout.config import DEFAULT_CONTEXT
from etude.rollout.template import ChatTemplate
from etude.runs import files
from etude.runs.folder import START, RunFolder
from etude.sampler.engine import Engine
from etude.training.config import TEACHER, Recipe


@dataclass(frozen=True)
class LoadedPolicy:
    tokenizer: Any
    template: ChatTemplate
    max_context: int
    sampler: Engine
    learner: Learner
    trains: bool
    """If not, its learner only scores."""
    layers: list[nn.Module]
    vision: Vision | None
    facts: dict[str, Any]
    """For run.json."""

    def save(self, folder: Path) -> None:
        self.learner.save(folder)
        (self.vision.processor if self.vision else self.tokenizer).save_pretrained(folder)


def find_sources(recipe: Recipe) -> dict[str, Source]:
    return {name: Source.find(c.name, c.revision, name) for name, c in recipe.local_models.items()}


def sources_for_run(recipe: Recipe, folder: RunFolder, carries_on: bool) -> dict[str, Source]:
    """A resume must begin from the very weights that the run first did."""
    if not carries_on:
        sources = find_sources(recipe)
        if (folder.path / START).exists():  # of a start that came to nothing
            files.remove(folder.path / START)
        for name, source in sources.items():
            if source.run:
                kept = folder.adopt(Path(source.name), name, leave_out=TRAINING_FILES)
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
    recipe: Recipe, workload: Workload, sources: Mapping[str, Source], trained: Collection[str] = ()
) -> dict[str, LoadedPolicy]:
    students = (
        [recipe.policy_of(role) for role in workload.roles] if recipe.algorithm.distils else []
    )
    students = [
        name
        for name in dict.fromkeys(students)
        if name in sources and not recipe.models[name].frozen
    ]
    for name in students:
        _check_tokenizers(sources[name], sources[TEACHER])
    policies = {
        name: _load(recipe, workload, name, source, name in trained)
        for name, source in sources.items()
    }
    for name in students:
        _check_teacher(policies[name], policies[TEACHER])
    return policies


def load_template(config: ModelConfig) -> ChatTemplate:
    """For counting tokens, with no weights."""
    tokenizer = weights.load_tokenizer(Source.find(config.name, config.revision))
    if config.chat_template:
        tokenizer.chat_template = read_text(Path(config.chat_template))
    return ChatTemplate(tokenizer, (), config.chat_template_kwargs)


def _check_tokenizers(student: Source, teacher: Source) -> None:
    ours, theirs = (weights.load_tokenizer(source).get_vocab() for source in (student, teacher))
    if different := sorted(set(ours.items()) - set(theirs.items()), key=lambda item: item[1]):
        raise InputError(
            f"policies.{TEACHER}: {teacher.name} has another tokenizer than {student.name} "
            f"({len(different):,} tokens differ, such as {different[0][0]!r}). A teacher scores "
            "the student's own token ids, so choose one from the same family."
        )


def _check_teacher(student: LoadedPolicy, teacher: LoadedPolicy) -> None:
    if teacher.max_context < student.max_context:
        raise InputError(
            f"policies.{TEACHER} takes only {teacher.max_context} tokens. Set rollout.max_context "
            "to that or less."
        )
    if teacher.facts["vocabulary"] < student.facts["vocabulary"]:
        raise InputError(
            f"policies.{TEACHER} has {teacher.facts['vocabulary']:,} output ids, and its student "
            f"can sample {student.facts['vocabulary']:,}."
        )
    if student.vision and not (teacher.vision and teacher.vision.reads_like(student.vision)):
        raise InputError(
            f"policies.{TEACHER} does not turn an image into the same tokens as its student. Name "
            "a vision-language model of the same family, with the same image_kwargs."
        )


def _check_images(recipe: Recipe, workload: Workload, name: str, model: LanguageModel) -> None:
    for part in workload.parts:
        shown = next((task for task in (*part.train, *part.eval) if task.images), None)
        if shown and not model.vision and recipe.policy_of(part.env.cls.roles[0]) == name:
            raise InputError(
                f"Task {shown.id} has an image, which {recipe.models[name].name} cannot take: "
                f"{model.blind}. Name a vision-language model, such as "
                'HuggingFaceTB/SmolVLM-256M-Instruct, or drop the images with env.columns.image="".'
            )


def _load(
    recipe: Recipe, workload: Workload, name: str, source: Source, trains: bool
) -> LoadedPolicy:
    config = recipe.models[name]
    if not trains:
        config = config.model_copy(update={"frozen": True, "lora_rank": 0})
    template_text = read_text(Path(config.chat_template)) if config.chat_template else None
    model = weights.load_model(source, config, derive_seed(recipe.seed, "lora", name))
    _check_images(recipe, workload, name, model)
    tokenizer = weights.load_tokenizer(source)  # the rollouts' own: one is not safe across threads
    if model.vision:
        processor = model.vision.processor
        template_text = template_text or processor.chat_template
        processor.chat_template = processor.tokenizer.chat_template = (
            template_text or tokenizer.chat_template
        )
    if template_text is not None:
        tokenizer.chat_template = template_text
    source = weights.pinned(source)
    template = ChatTemplate(tokenizer, _stop_ids(model), config.chat_template_kwargs, model.vision)
    max_context = _max_context(recipe, name, model)
    own_weights = recipe.rollout.max_staleness > 0
    sampler = Engine(model, recipe.sampler, max_context, template.codec.decode, own_weights)
    if trains and recipe.algorithm.has_values:
        if not model.plain_head:
            raise InputError(
                f"{config.name} has an unusual output head, so it can have no value head."
            )
        model.value_head = ValueHead(model.head.weight.shape[1]).to(model.device)
    keep_reference = trains and recipe.algorithm.kl > 0
    learner = LocalLearner(model, source, recipe.learner, recipe.optimizer, keep_reference)
    facts = {
        "name": source.name,
        "revision": source.revision,
        "device": str(model.device),
        "dtype": str(model.head.weight.dtype).removeprefix("torch."),
        "vocabulary": len(model.head.weight),
        "shares_prefixes": model.shares,
        "trained_parameters": sum(p.numel() for p in model.trainable().values()),
    }
    return LoadedPolicy(
        tokenizer,
        template,
        max_context,
        sampler,
        learner,
        trains,
        layers_of(model),
        model.vision,
        facts,
    )


def _stop_ids(model: LanguageModel) -> list[int]:
    stops = getattr(model.net.generation_config, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def _max_context(recipe: Recipe, name: str, model: LanguageModel) -> int:
    asked, limit = recipe.rollout.max_context, model.context_limit
    if asked and limit and asked > limit:
        whose = "the model" if name == DEFAULT_POLICY else f"policies.{name}"
        raise InputError(f"rollout.max_context = {asked} is more than {whose} can take: {limit}.")
    return asked or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
