"""The memory that a policy will take on each device, estimated from its configuration alone."""

from dataclasses import dataclass
from typing import NamedTuple

from etude.engines.config import ClusterConfig
from etude.engines.shape import Count, ModelShape, StageParts
from etude.engines.spec import EngineSpec
from etude.learner.config import ParallelDims
from etude.model.backend import Backend
from etude.model.quantized import BYTES_PER_WEIGHT
from etude.rollout.config import DEFAULT_CONTEXT
from etude.sampler.states import STATES_PER_REQUEST, CacheBudget
from etude.sampler.vllm.server import WORKSPACE_BYTES

FP32_BYTES = 4
GATHERED_LAYERS = 3
"""The one at work, the next one, and the buffer that it arrives in."""


class LearnerMemory(NamedTuple):
    """The bytes of a learner's fullest rank."""

    weights: float
    """With float32 masters and any reference."""
    moments: float
    gradients: float
    gathered: float
    """Weights that FSDP has gathered, or that a 4-bit layer has unpacked."""

    @property
    def resident(self) -> float:
        return self.weights + self.moments


class SamplerMemory(NamedTuple):
    """The bytes of each of a sampler's devices."""

    weights: float
    """Those that it does not share with a learner."""
    workspace: float
    cache: float
    """The least: `sampler.cache_gb`, or the longest episode's."""


def learner_memory(shape: ModelShape, dims: ParallelDims) -> LearnerMemory:
    spec, width = shape.spec, shape.width
    if dims.ranks > 1:
        return max((_stage_memory(shape, stage, dims) for stage in shape.stages(dims)), key=sum)
    count = shape.count
    # What is trained and narrower than float32 has a master beside it.
    own = FP32_BYTES if spec.model.lora_rank else width
    each = own * (1 + spec.keeps_reference) + FP32_BYTES * (own < FP32_BYTES)
    weights = _frozen_bytes(count, width) + count.trained * each
    unpacked = shape.unpacked_at_once * width if shape.is_4bit else 0
    return LearnerMemory(weights, _moment_bytes(count), count.trained * FP32_BYTES, unpacked)


def _stage_memory(shape: ModelShape, stage: StageParts, dims: ParallelDims) -> LearnerMemory:
    width, held = shape.width, stage.all.held(dims)
    each = FP32_BYTES + width * shape.spec.keeps_reference
    weights = _frozen_bytes(held, width) + held.trained * each + shape.tower * width
    root, layer = stage.root.gathered(dims), stage.largest_layer.gathered(dims)
    gathered = (root.all + GATHERED_LAYERS * layer.all) * width
    gathered += (root.trained + layer.trained) * (width + FP32_BYTES)  # gradients, to be reduced
    return LearnerMemory(weights, _moment_bytes(held), held.trained * FP32_BYTES, gathered)


def _frozen_bytes(count: Count, width: int) -> float:
    return (count.all - count.trained - count.packed) * width + count.packed * BYTES_PER_WEIGHT


def _moment_bytes(count: Count) -> float:
    """AdamW has two, and Muon one."""
    return (2 * count.trained - count.muon) * FP32_BYTES


def activations(shape: ModelShape, dims: ParallelDims, recomputed: bool, offloaded: bool) -> float:
    """A rank's bytes for each token of a micro-batch.

    A pipeline stage has a share of the layers, for as many micro-batches as there are stages.
    """
    each = shape.activations[recomputed] - offloaded * layer_inputs(shape)
    if dims.pipeline > 1:
        from etude.learner.pipeline import WAVE  # slow to import

        each += 2 * WAVE * dims.pipeline * shape.hidden_size * shape.width
    # Under context parallelism, every rank runs a hybrid's mixers on all of the tokens.
    return each / dims.context + shape.mixer_activations[recomputed] if shape.count.trained else 0.0


def layer_inputs(shape: ModelShape) -> float:
    """A token's bytes that recomputation keeps, and that offloading moves to the host."""
    return shape.layer_count * shape.hidden_size * shape.width


def sampler_memory(
    shape: ModelShape, by_vllm: bool, gpus: int, shares_weights: bool
) -> SamplerMemory:
    spec, width = shape.spec, shape.width
    if not spec.samples:
        return SamplerMemory(0, 0, 0)
    tokens, token_bytes = longest_context(shape), cache_token_bytes(shape, by_vllm, gpus)
    given = (spec.sampler.cache_gb or 0) * 1e9
    adapter = shape.count.trained * width if spec.model.lora_rank else 0
    if by_vllm:
        cache = tokens * token_bytes + STATES_PER_REQUEST * shape.state_bytes / gpus
        return SamplerMemory((shape.vllm_bytes + adapter) / gpus, WORKSPACE_BYTES, given or cache)
    budget = CacheBudget(int(token_bytes), shape.state_bytes, tokens, spec.sampler.max_batch)
    weights = shape.count.trained * width
    if not shares_weights:
        weights += _frozen_bytes(shape.count, width)
    elif not spec.asynchronous:
        weights = adapter * (width < FP32_BYTES)
    return SamplerMemory(weights, 0, given or budget.bytes(tokens))


def cache_token_bytes(shape: ModelShape, by_vllm: bool, gpus: int) -> float:
    """On each GPU. vLLM repeats heads that its GPUs outnumber, and a latent is one head."""
    heads = 1 if getattr(shape.model.config, "kv_lora_rank", None) else shape.kv_heads
    return float(shape.token_bytes[by_vllm] / min(gpus, heads))


def longest_context(shape: ModelShape) -> int:
    spec = shape.spec
    usual = max(DEFAULT_CONTEXT, spec.longest_example or 0)
    return spec.max_context or min(usual, shape.model.context_limit or usual)


@dataclass(frozen=True)
class Estimate:
    """A policy's memory in bytes. Buffers, fragmentation and larger batches come on top."""

    parameters: int
    state: float
    """One rank's weights, gradients, optimiser and reference."""
    activations: float
    """For one episode of the longest context, with layers recomputed."""
    sampler: float
    """Its own weights, vLLM's workspace, and `sampler.cache_gb` or one such episode's KV cache."""
    colocated: bool

    @property
    def most(self) -> float:
        """The most that any one device holds."""
        learner = self.state + self.activations
        return learner + self.sampler if self.colocated else max(learner, self.sampler)

    def __str__(self) -> str:
        where = " more on the same device" if self.colocated else ""
        return (
            f"{self.parameters / 1e6:,.0f}M parameters. Each learner needs about "
            f"{self.state / 1e9:.1f} GB, and {self.activations / 1e9:.1f} GB for its longest "
            f"episode; each sampler, {self.sampler / 1e9:.1f} GB{where}"
        )


def estimate(
    spec: EngineSpec, cluster: ClusterConfig, width: int, backend: type[Backend] = Backend
) -> Estimate:
    """Estimate one policy. `width` is the bytes of a number that the model computes with."""
    shape, dims = ModelShape(spec, width), cluster.dims
    state = sum(learner_memory(shape, dims)) if spec.scores else 0
    each = activations(shape, dims, True, spec.learner.activation_offload)
    shares_weights = spec.scores and cluster.colocated and dims.ranks == 1
    by_vllm, count = spec.sampler.backend == "vllm", shape.count
    sampler = sum(sampler_memory(shape, by_vllm, spec.sampler.gpus, shares_weights))
    weight_bytes = _frozen_bytes(count, width) + count.trained * width
    if spec.samples and not by_vllm and backend.copies_for_decoding(weight_bytes):
        sampler += max(count.all - count.packed - shape.expert_parameters, 0) * width
    longest = longest_context(shape) * each
    return Estimate(shape.parameters, state, longest, sampler, cluster.colocated)
