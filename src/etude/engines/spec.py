"""All that it takes to build one policy's engines, in this process or in a worker."""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from etude.chat.tokenizer import SafeTokenizer
from etude.core.errors import InputError
from etude.engines.memory import share_memory
from etude.engines.vllm_spec import vllm_spec
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.learner.mesh import Mesh
from etude.learner.streamed import StreamedModel
from etude.model import score_head, weights
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.model.head import ValueHead
from etude.model.language_model import LanguageModel
from etude.model.lora import LoRA
from etude.model.source import Source
from etude.model.weights import SharedWeights
from etude.optim.config import OptimizerConfig
from etude.rollout.config import DEFAULT_CONTEXT
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.engine import Engine
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer


@dataclass(frozen=True)
class ModelInfo:
    """What the trainer's process, which may hold no weights, needs to know of a model."""

    device: str
    dtype: str
    vocabulary: int
    shares_prefixes: bool
    trained_parameters: int
    max_context: int
    stop_ids: list[int]
    image_token: int | None
    no_vision_reason: str
    kernels: dict[str, str]
    """Which path each part of the engines takes."""
    replays_routes: bool = False


@dataclass
class Engines:
    """The engines that one process holds of a policy."""

    info: ModelInfo | None = None
    learner: LocalLearner | None = None
    sampler: Engine | VllmSampler | None = None
    shares_weights: bool = False
    """The sampler takes its weights from the learner's model by itself."""
    takes_turns: bool = False
    """The two share a device, and each must make room for the other."""
    sampler_sleeps: bool = False
    """The KV cache is freed while the learners work."""

    def update_weights(
        self, version: int, source: Path | Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        if self.takes_turns and self.learner:
            self.learner.sleep()
        if isinstance(self.sampler, VllmSampler):
            self.sampler.update_weights(version, source)
        elif self.sampler and isinstance(source, Path):
            stored = weights.read_trained(source, self.sampler.dtype)
            self.sampler.update_weights(
                version, ((name, stored[name]) for name in self.sampler.trainable)
            )
        elif self.sampler:
            self.sampler.update_weights(version, source)  # type: ignore[arg-type]
        elif not isinstance(source, Path):
            for _ in source or ():  # the other ranks gather them
                pass

    def sleep(self) -> None:
        if isinstance(self.sampler, Engine):
            self.sampler.sleep(with_weights=self.takes_turns)
        elif self.sampler:
            self.sampler.sleep()


def share_memory_of(policies: Collection[Engines]) -> None:
    """Budget the GPU that one process's engines share."""
    learners = [engines.learner for engines in policies if engines.learner]
    samplers = {
        engines.sampler: engines.sampler_sleeps
        for engines in policies
        if isinstance(engines.sampler, Engine) or (engines.sampler and engines.sampler.is_managed)
    }
    offloaded = {
        engines.sampler: engines.learner.moment_bytes
        for engines in policies
        if engines.takes_turns and engines.learner and isinstance(engines.sampler, VllmSampler)
    }
    share_memory(learners, samplers, offloaded)


@dataclass(frozen=True)
class EngineSpec:
    """A policy's settings, resolved. It is plain data, so it can be sent to a Ray worker."""

    name: str
    source: Source
    model: ModelConfig
    seed: int
    learner: LearnerConfig
    optimizer: OptimizerConfig
    sampler: SamplerConfig
    max_context: int | None
    asynchronous: bool
    has_values: bool
    keeps_reference: bool
    scores: bool
    """Whether it needs a learner."""
    samples: bool
    classifies: bool = False
    """Whether it is a reward model."""
    loads_snapshots: bool = False
    """Whether its weights are another policy's past ones, read from files."""
    longest_example: int | None = None
    """For SFT: a guess at the longest example's tokens, for the estimate of memory."""
    reports: SamplerReports = field(default_factory=SamplerReports)
    """What its requests will ask to have reported."""

    @property
    def trains(self) -> bool:
        return not (self.model.frozen or self.loads_snapshots)

    @property
    def has_adapter(self) -> bool:
        """A new one, or its source's. That one is merged instead, if all weights are trained."""
        return bool(self.model.lora_rank or (self.source.adapter and self.model.frozen))

    def build(
        self,
        learns: bool,
        samples: bool,
        shared_weights: SharedWeights,
        mesh: Mesh | None = None,
        pull: Callable[[Path], Path] = lambda path: path,
    ) -> Engines:
        """Build the learner, the sampler or both. `pull` brings a folder to this machine."""
        source = self._local_source(pull)
        engines = Engines()
        learns, samples = learns and self.scores, samples and self.samples
        by_vllm = self.sampler.backend == "vllm"
        streamed = StreamedModel(source, self.model, self.seed, mesh) if learns and mesh else None
        if learns or (samples and not by_vllm):
            model = (
                streamed.model if streamed else weights.load_model(source, self.model, self.seed)
            )
            engines.info = info = self._model_info(model, mesh)
            if not streamed:
                shared_weights.share(model)
        if samples:
            tokenizer = SafeTokenizer(weights.load_tokenizer(source))
            engines.shares_weights = learns and not mesh and not by_vllm
            beside = learns and not engines.shares_weights and not self.sampler.base_url
            engines.takes_turns = beside and not self.asynchronous
            engines.sampler_sleeps = learns and self.trains and not self.asynchronous
        if samples and not by_vllm:
            sampled_model = (
                weights.load_model(source, self.model, self.seed, by_tensor=True)
                if streamed
                else model
            )
            copy_weights = engines.shares_weights and self.asynchronous
            engines.sampler = Engine(
                sampled_model,
                self.sampler,
                info.max_context,
                tokenizer.decode,
                copy_weights,
                shared_weights.packed,
                tokenizer.to_json,
            )
            info.kernels.update(engines.sampler.runner.kernels)
        if learns:
            engines.learner = self._learner(model, streamed)
            info.kernels.update(model.backend.kernels)
        if samples and by_vllm:
            meta_model = weights.load_meta_model(source)
            context = self._max_context(meta_model)
            adapter = source.adapter if self.has_adapter else None
            served = vllm_spec(
                source, self.model, meta_model, context, engines.takes_turns, self.reports, adapter
            )
            server = VllmServer(self.sampler, served)
            engines.sampler = VllmSampler(server, tokenizer.decode, tokenizer.to_json)
        return engines

    def _learner(self, model: LanguageModel, streamed: StreamedModel | None) -> LocalLearner:
        if self.has_values or self.classifies:
            self._add_head(model)
        arguments = self.source, self.learner, self.optimizer, self.keeps_reference
        if streamed is None:
            learner = LocalLearner(model, *arguments)
        else:
            from etude.learner.sharded import ShardedLearner

            learner = ShardedLearner(streamed, *arguments)
        model.classifies = self.classifies  # only now: the learner's trials read log-probs
        return learner

    def _add_head(self, model: LanguageModel) -> None:
        name, width = self.model.name, model.head.weight.shape[1]
        if not model.has_linear_head:
            raise InputError(f"{name} has an unusual output head, so it can have no value head.")
        if not self.classifies:
            model.value_head = ValueHead(width).to(model.device)
            return
        output = model.net.get_output_embeddings()
        if isinstance(output, LoRA):
            raise InputError("A reward model has no output head for lora_targets to adapt.")
        if output.weight is not model.net.get_input_embeddings().weight:
            output.requires_grad_(False)
        weight = score_head.read(self.source, model.net.config)
        if weight is None:
            weight = score_head.random_weight(model.config, width, self.seed)
        head = score_head.ScoreHead(weight)
        model.value_head = head.to(model.device).requires_grad_(self.trains)

    def _local_source(self, pull: Callable[[Path], Path]) -> Source:
        def local(source: Source) -> Source:
            path = Path(source.name)
            return replace(source, name=str(pull(path))) if path.is_absolute() else source

        if self.source.over:
            return replace(local(self.source), over=local(self.source.over))
        return local(self.source)

    def _model_info(self, model: LanguageModel, mesh: Mesh | None) -> ModelInfo:
        trained = 0
        if self.trains:
            trained = sum(p.numel() for p in model.trainable().values())
            if self.has_values:
                trained += model.head.weight.shape[1] + 1
        return ModelInfo(
            str(mesh.device if mesh else model.device),
            str(model.head.weight.dtype).removeprefix("torch."),
            len(model.head.weight),
            model.shares_prefixes,
            trained,
            self._max_context(model),
            list(model.stop_ids),
            model.vision.token_id if model.vision else None,
            model.no_vision_reason,
            {},
            model.route_shape is not None,
        )

    def _max_context(self, model: LanguageModel) -> int:
        asked, limit = self.max_context, model.context_limit
        if asked and limit and asked > limit:
            whose = "the model" if self.name == DEFAULT_POLICY else f"policies.{self.name}"
            raise InputError(
                f"rollout.max_context = {asked} is more than {whose} can take: {limit}."
            )
        if not asked and self.longest_example is not None:  # no cache has to hold it
            return limit or sys.maxsize
        return asked or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
