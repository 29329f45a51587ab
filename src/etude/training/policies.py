"""Loading each policy: its tokenizer and template here, and its engines wherever they run."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers.utils import CHAT_TEMPLATE_FILE

from etude.chat.template import ChatTemplate
from etude.core.engines import Learner, Sampler
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.data.encoding import read_text
from etude.data.tasks import guess_tokens
from etude.engines.deployment import Deployment
from etude.engines.estimate import estimate
from etude.engines.local import PolicyEngines
from etude.engines.spec import EngineSpec, ModelInfo
from etude.envs.workload import Workload
from etude.model import lora, qlora, score_head, serving, weights
from etude.model.backend import Backend
from etude.model.backends import backend_class
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.model.language_model import name_in
from etude.model.source import Source
from etude.model.vision import Vision
from etude.optim import devices
from etude.rollout.config import RolloutConfig
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm.spec import HEAD
from etude.training.config import REFERENCE, Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedPolicy:
    """A local model: its engines, and its tokenizer and template in the trainer's process."""

    tokenizer: Any
    template: ChatTemplate
    max_context: int
    engines: PolicyEngines
    trains: bool
    """If False, its learner only scores tokens."""
    vision: Vision | None
    facts: dict[str, Any]
    """For run.json."""
    serving_files: serving.ServingFiles | None
    """Only a policy that is trained has them."""
    by_vllm: bool
    has_adapter: bool
    classifies: bool

    @property
    def sampler(self) -> Sampler:
        return self.engines.sampler

    @property
    def learner(self) -> Learner:
        assert self.engines.learner, "an opponent that plays saved weights has no learner"
        return self.engines.learner

    @property
    def replays_routes(self) -> bool:
        """Whether it is trained, and its learner can replay the routes that its sampler reports."""
        return self.trains and self.engines.info.replays_routes and self.engines.can_report_routes

    def save(self, folder: Path, weights_only: bool = False) -> None:
        if weights_only:
            self.learner.export(folder)
        else:
            self.learner.save(folder)
        if self.serving_files:
            self.serving_files.write(folder, self.template.jinja)
        if self.classifies:
            score_head.finish_checkpoint(folder, self.tokenizer.pad_token_id)

    def load(self, folder: Path) -> None:
        """Carry on from a checkpoint, whose template may cover conversations that do not recur."""
        self.learner.load(folder)
        saved = folder / CHAT_TEMPLATE_FILE
        if saved.exists() and saved.read_bytes() != self.template.jinja.encode():
            self.template.adapted = True


def engine_specs(
    recipe: Recipe,
    workload: Workload,
    sources: Mapping[str, Source],
    trained: Collection[str] = (),
    checkpoint: Path | None = None,
) -> dict[str, EngineSpec]:
    """`checkpoint` is the one that a run carries on from."""
    for name in _students(recipe, workload):
        for scorer in recipe.scorers:
            _check_tokenizers(sources[name], sources[scorer], scorer)
    longest = None
    if recipe.algorithm.is_offline:
        longest = max(map(guess_tokens, [*workload.train, *workload.eval]), default=0)
    return {
        name: replace(
            _engine_spec(recipe, name, source, trained, checkpoint), longest_example=longest
        )
        for name, source in sources.items()
    }


def show_memory(
    recipe: Recipe,
    specs: Mapping[str, EngineSpec],
    deployment: Deployment,
    say: Callable[[str], None],
) -> None:
    needs = 0.0
    for spec in specs.values():
        config = spec.model
        device, dtype = (
            torch.device("cpu"),
            torch.bfloat16 if deployment.uses_gpus else torch.float32,
        )
        if deployment.is_local or config.dtype != "auto":
            device, dtype = devices.choose(
                config.device if deployment.is_local else "cpu", config.dtype
            )
        backend = backend_class(device) if deployment.is_local else Backend
        memory = estimate(spec, recipe.cluster, dtype.itemsize, backend)
        say(f"{config.name}: {memory}.")
        needs += memory.most
    if deployment.is_local and specs:
        has = devices.total_memory(device)
        if needs > has:
            log.warning(
                "That may not fit in the device's %.0f GB. `etude plan` says what would.",
                has / 1e9,
            )


def load_policies(
    recipe: Recipe,
    workload: Workload,
    specs: Mapping[str, EngineSpec],
    deployment: Deployment,
    stack: ExitStack,
) -> dict[str, LoadedPolicy]:
    policies = {}
    for name, engines in deployment.start_engines(specs, stack).items():
        _check_images(recipe, workload, name, engines.info)
        policies[name] = _policy(specs[name], engines, recipe.rollout)
    for name in _students(recipe, workload):
        for scorer in recipe.scorers:
            _check_teacher(policies[name], policies[scorer], scorer)
    _check_replay(recipe, policies)
    return policies


def load_template(config: ModelConfig) -> ChatTemplate:
    """For counting tokens, with no weights."""
    tokenizer = weights.load_tokenizer(Source.find(config.name, config.revision))
    if config.chat_template:
        tokenizer.chat_template = read_text(Path(config.chat_template))
    return ChatTemplate(tokenizer, (), config.chat_template_kwargs)


def _check_tokenizers(student: Source, teacher: Source, name: str) -> None:
    student_vocab, teacher_vocab = (
        weights.load_tokenizer(source).get_vocab() for source in (student, teacher)
    )
    if different := sorted(
        set(student_vocab.items()) - set(teacher_vocab.items()), key=lambda item: item[1]
    ):
        raise InputError(
            f"policies.{name}: {teacher.name} has another tokenizer than {student.name} "
            f"({len(different):,} tokens differ, such as {different[0][0]!r}). It scores "
            "the student's own token ids, so choose one from the same family."
        )


def _check_teacher(student: LoadedPolicy, teacher: LoadedPolicy, name: str) -> None:
    if teacher.max_context < student.max_context:
        raise InputError(
            f"policies.{name} takes only {teacher.max_context} tokens. Set rollout.max_context "
            "to that or less."
        )
    if teacher.facts["vocabulary"] < student.facts["vocabulary"]:
        raise InputError(
            f"policies.{name} has {teacher.facts['vocabulary']:,} output ids, and its student "
            f"can sample {student.facts['vocabulary']:,}."
        )
    if student.vision and not (teacher.vision and teacher.vision.reads_like(student.vision)):
        raise InputError(
            f"policies.{name} does not turn an image into the same tokens as its student. Name "
            "a vision-language model of the same family, with the same image_kwargs."
        )


def _students(recipe: Recipe, workload: Workload) -> list[str]:
    acting = dict.fromkeys(map(recipe.policy_of, workload.roles))
    return [name for name in acting if recipe.models[name].is_trainable]


def _check_images(recipe: Recipe, workload: Workload, name: str, facts: ModelInfo) -> None:
    for part in workload.parts:
        shown = next((task for task in (*part.train, *part.eval) if task.images), None)
        if shown and facts.image_token is None and recipe.policy_of(part.env.cls.roles[0]) == name:
            raise InputError(
                f"Task {shown.id} has an image, which {recipe.models[name].name} cannot take: "
                f"{facts.no_vision_reason}. Name a vision-language model, such as "
                'HuggingFaceTB/SmolVLM-256M-Instruct, or drop the images with env.columns.image="".'
            )


def _engine_spec(
    recipe: Recipe, name: str, source: Source, trained: Collection[str], checkpoint: Path | None
) -> EngineSpec:
    config, sampler, algorithm = recipe.models[name], recipe.sampler, recipe.algorithm
    trains, loads_snapshots = name in trained, config.past in trained
    config = config.model_copy(
        update={"frozen": False} if trains or loads_snapshots else {"frozen": True, "lora_rank": 0}
    )
    if config.chat_template:
        read_text(Path(config.chat_template))  # to refuse it before anything loads
    if name != DEFAULT_POLICY or algorithm.is_offline:
        sampler = SamplerConfig(cache_gb=sampler.cache_gb, max_batch=sampler.max_batch)
    meta_model = weights.load_meta_model(source)  # which fetches the configuration of one commit
    source = weights.pinned(source)
    if checkpoint and config.lora_rank and not source.adapter:
        # The run's own layers, whichever a new adapter would have.
        layers = lora.Adapter.read(checkpoint / (config.past or name), meta=True).layers
        targets = [name_in(meta_model.net, layer) for layer in layers]
        config = config.model_copy(update={"lora_targets": targets})
    if algorithm.classifies:
        score_head.check_reward_model(source, meta_model.net, trains)
    else:
        score_head.refuse_classifier(source, meta_model.net.config)
    only_teaches = name in recipe.scorers and name not in recipe.roles.values()
    is_scored = algorithm.is_offline or name in recipe.scorers
    scores = trains or is_scored or sampler.backend == "vllm" or not recipe.cluster.address
    scores = scores and not loads_snapshots
    if qlora.base_format(source, config, meta_model.net):
        sharded = recipe.cluster.learners if recipe.cluster.address and scores else 1
        qlora.check_engines(config.name, sharded, sampler.backend)
    spec = EngineSpec(
        name,
        source,
        config,
        derive_seed(recipe.seed, "lora", name),
        recipe.learner,
        recipe.optimizer,
        sampler,
        recipe.rollout.max_context,
        asynchronous=recipe.rollout.max_staleness > 0,
        has_values=trains and algorithm.has_values,
        keeps_reference=trains and algorithm.has_reference and REFERENCE not in recipe.scorers,
        classifies=algorithm.classifies,
        scores=scores,
        samples=not (algorithm.is_offline or only_teaches),
        loads_snapshots=loads_snapshots,
        reports=_reports(recipe) if trains else SamplerReports(),
    )
    return _for_vllm(spec, meta_model.net) if sampler.backend == "vllm" else spec


def _reports(recipe: Recipe) -> SamplerReports:
    evaluation, rollout = recipe.eval, recipe.rollout
    samples = evaluation.temperature != 0 and (
        evaluation.temperature or evaluation.samples > 1 or recipe.measures_teacher_kl
    )
    plays = evaluation.opponents or any(config.past for config in recipe.models.values())
    always_cut = not (evaluation.every and (samples or plays)) or evaluation.top_k > 0
    return SamplerReports(rollout.router_replay, rollout.max_candidates, always_cut)


def _check_replay(recipe: Recipe, policies: Mapping[str, LoadedPolicy]) -> None:
    trained = [policy for policy in policies.values() if policy.trains]
    if recipe.rollout.router_replay and trained and not any(p.replays_routes for p in trained):
        raise InputError(
            "rollout.router_replay is on, but no policy that is trained is a mixture of experts "
            "whose routers can be replayed."
        )


def _for_vllm(spec: EngineSpec, net: Any) -> EngineSpec:
    """With the rank that vLLM must make room for."""
    config = spec.model
    if spec.has_adapter and spec.source.adapter:
        adapter = lora.Adapter.read(spec.source.adapter, meta=True)
        targets = adapter.layers
        if adapter.residual_init and 2 * config.lora_rank == adapter.rank:
            alpha = config.lora_alpha and 2 * config.lora_alpha
            config = config.model_copy(update={"lora_rank": adapter.rank, "lora_alpha": alpha})
    else:
        targets = config.lora_targets or []
    head = next(name for name, layer in net.named_modules() if layer is net.get_output_embeddings())
    if head in targets and head != HEAD:
        raise InputError(
            f"The adapter has the output head, {head}, which vLLM would sample without. Use the "
            "built-in sampler, or merge the adapter with `etude export`."
        )
    return replace(spec, model=config)


def _policy(spec: EngineSpec, engines: PolicyEngines, rollout: RolloutConfig) -> LoadedPolicy:
    config, source, facts, vision = spec.model, spec.source, engines.info, None
    template_text = read_text(Path(config.chat_template)) if config.chat_template else None
    tokenizer = weights.load_tokenizer(source)  # the rollouts' own: one is not safe across threads
    if facts.image_token is not None:
        processor = weights.read_processor(source, config.image_kwargs)
        # With no network it gives an image's tokens, which is all that a conversation needs.
        vision = Vision(
            SimpleNamespace(config=SimpleNamespace(image_token_id=facts.image_token)), processor
        )
        template_text = template_text or processor.chat_template
        processor.chat_template = processor.tokenizer.chat_template = (
            template_text or tokenizer.chat_template
        )
    if spec.classifies:
        score_head.choose_padding(source, tokenizer)
    if template_text is not None:
        tokenizer.chat_template = template_text
    template = ChatTemplate(
        tokenizer, facts.stop_ids, config.chat_template_kwargs, vision, facts.vocabulary
    )
    serving_files = None
    if spec.trains:
        published = weights.load_generation_config(source)
        serving_files = serving.ServingFiles(
            tokenizer,
            serving.generation_config(
                published,
                template.stop_ids,
                rollout.stop,
                rollout.temperature,
                rollout.max_candidates,
                rollout.top_p,
            ),
            weights.read_processor_files(source),
            vision.processor if vision and config.image_kwargs else None,
        )
    stored = ("device", "dtype", "vocabulary", "shares_prefixes", "trained_parameters", "kernels")
    about = {key: getattr(facts, key) for key in stored}
    return LoadedPolicy(
        tokenizer,
        template,
        facts.max_context,
        engines,
        spec.trains,
        vision,
        about,
        serving_files,
        spec.sampler.backend == "vllm",
        spec.has_adapter,
        spec.classifies,
    )
