"""All that it takes to build one policy's engines, in this process or in a worker."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from etude.chat.tokenizer import SafeTokenizer
from etude.cluster.file_sync import FileSync
from etude.core.errors import InputError
from etude.engines.memory import share_memory, token_bytes
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.learner.mesh import Mesh
from etude.model import weights
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.model.head import ValueHead
from etude.model.language_model import LanguageModel
from etude.model.source import Source
from etude.model.weights import SharedWeights
from etude.optim import devices
from etude.optim.config import OptimizerConfig
from etude.rollout.config import DEFAULT_CONTEXT
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmModelSpec, VllmServer, needs_half


@dataclass(frozen=True)
class ModelInfo:
    """What a driver, which may hold no weights, needs to know of a model."""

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


@dataclass
class Engines:
    facts: ModelInfo | None = None
    learner: LocalLearner | None = None
    sampler: Engine | VllmSampler | None = None
    shares_weights: bool = False
    """The sampler takes its weights from the learner's model by itself."""
    takes_turns: bool = False
    """They have a device in common, and each must make room for the other."""
    sampler_sleeps: bool = False
    """Its KV cache is freed while the learners work."""

    def update_weights(
        self, version: int, source: Path | Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        if self.takes_turns and self.learner:
            self.learner.sleep()
        if isinstance(self.sampler, VllmSampler):
            self.sampler.update_weights(version, source if isinstance(source, Path) else None)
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
    learners = [one.learner for one in policies if one.learner]
    samplers = {
        one.sampler: one.sampler_sleeps
        for one in policies
        if isinstance(one.sampler, Engine) or (one.sampler and one.sampler.is_ours)
    }
    share_memory(learners, samplers)


@dataclass(frozen=True)
class EngineSpec:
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
    """It needs a learner."""
    samples: bool
    loads_snapshots: bool = False
    """Its weights come from files, as another policy's past ones."""
    longest_example: int | None = None
    """For SFT: a guess at the longest example's tokens, for the estimate of memory."""

    @property
    def trains(self) -> bool:
        return not (self.model.frozen or self.loads_snapshots)

    def build(
        self,
        learns: bool,
        samples: bool,
        bases: SharedWeights,
        mesh: Mesh | None = None,
        files: FileSync | None = None,
    ) -> Engines:
        source, engines = self._source_here(files or FileSync()), Engines()
        learns, samples = learns and self.scores, samples and self.samples
        by_vllm = self.sampler.backend == "vllm"
        if learns or (samples and not by_vllm):
            model = weights.load_model(
                source, self.model, self.seed, to_shard=bool(learns and mesh)
            )
            engines.facts = facts = self._facts(model, mesh)
            if not (learns and mesh):
                bases.share(model)
        if samples:
            decode = SafeTokenizer(weights.load_tokenizer(source)).decode
            engines.shares_weights = learns and not mesh and not by_vllm
            engines.takes_turns = learns and not engines.shares_weights and not self.asynchronous
            engines.sampler_sleeps = learns and self.trains and not self.asynchronous
        if samples and not by_vllm:
            own = weights.load_model(source, self.model, self.seed) if learns and mesh else model
            apart = engines.shares_weights and self.asynchronous
            engines.sampler = Engine(
                own, self.sampler, facts.max_context, decode, apart, bases.packed
            )
            facts.kernels.update(engines.sampler.runner.kernels)
        if learns:
            engines.learner = self._learner(model, mesh)
            facts.kernels.update(model.backend.kernels)
        if samples and by_vllm:
            server = VllmServer(self.sampler, self._served(source, engines.takes_turns))
            engines.sampler = VllmSampler(server, decode)
        return engines

    def _learner(self, model: LanguageModel, mesh: Mesh | None) -> LocalLearner:
        if self.has_values:
            if not model.plain_head:
                raise InputError(
                    f"{self.model.name} has an unusual output head, so it can have no value head."
                )
            model.value_head = ValueHead(model.head.weight.shape[1]).to(model.device)
        arguments = model, self.source, self.learner, self.optimizer, self.keeps_reference
        if mesh is None:
            return LocalLearner(*arguments)
        from etude.learner.sharded import ShardedLearner

        return ShardedLearner(*arguments, mesh)

    def _served(self, source: Source, sleeps: bool) -> VllmModelSpec:
        from etude.model.lora import Adapter

        device, dtype = devices.choose(self.model.device, self.model.dtype)
        meta_model = weights.load_meta_model(source)
        rank, layers = self.model.lora_rank, self.model.lora_targets or []
        if source.adapter and (rank or self.model.frozen):
            adapter = Adapter.read(source.adapter)
            rank, layers = adapter.rank, [name.rpartition(".")[0] for name in adapter.weights]
        if needs_half(device, dtype, rank):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = torch.bfloat16 if native else torch.float16
        device = torch.empty(0, device=device).device  # with its index, as a loaded model has it
        return VllmModelSpec(
            source.base.name,
            source.base.revision,
            str(dtype).removeprefix("torch."),
            device,
            self._max_context(meta_model),
            len(meta_model.head.weight),
            rank,
            sum(p.numel() for p in meta_model.parameters()) * dtype.itemsize,
            sleeps and device.type == "cuda",
            meta_model.head.weight is meta_model.net.get_input_embeddings().weight,
            token_bytes(meta_model, dtype.itemsize),
            frozenset(name.rpartition(".")[2] for name in layers),
        )

    def _source_here(self, files: FileSync) -> Source:
        def here(source: Source) -> Source:
            path = Path(source.name)
            return replace(source, name=str(files.pull(path))) if path.is_absolute() else source

        own = here(self.source)
        return replace(own, over=here(self.source.over)) if self.source.over else own

    def _facts(self, model: LanguageModel, mesh: Mesh | None) -> ModelInfo:
        values = (model.head.weight.shape[1] + 1) * self.has_values
        return ModelInfo(
            str(mesh.device if mesh else model.device),
            str(model.head.weight.dtype).removeprefix("torch."),
            len(model.head.weight),
            model.shares,
            (sum(p.numel() for p in model.trainable().values()) + values) * self.trains,
            self._max_context(model),
            list(model.stop_ids),
            model.vision.token_id if model.vision else None,
            model.no_vision_reason,
            {},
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
