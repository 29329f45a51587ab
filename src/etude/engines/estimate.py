"""The memory that a policy will take on each device, estimated from its configuration alone."""

from dataclasses import dataclass

from torch import nn

from etude.engines.config import ClusterConfig
from etude.engines.memory import token_bytes
from etude.engines.spec import EngineSpec
from etude.learner.memory import activation_bytes
from etude.model import lora, weights
from etude.rollout.config import DEFAULT_CONTEXT
from etude.sampler.vllm.server import WORKSPACE_BYTES

FP32_BYTES = 4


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


def estimate(spec: EngineSpec, cluster: ClusterConfig, width: int) -> Estimate:
    """Estimate one policy. `width` is the bytes of a number that the model computes with."""
    model = weights.load_meta_model(spec.source)
    uses_lora = spec.model.lora_rank > 0
    sharded = bool(cluster.address) and cluster.learners > 1
    total = trained = _size(model)
    if uses_lora:
        lora.attach(model.net, spec.model.lora_rank, 1.0, spec.model.lora_targets)
        trained = sum(p.numel() for p in model.trainable().values())
    if not spec.trains:
        trained = 0
    trains_all = spec.trains and not uses_lora

    state: float = trained * 4 * FP32_BYTES  # a master, its gradient and two moments
    if not trains_all or (not sharded and width < FP32_BYTES):
        state += total * width  # frozen weights, or a narrow copy to compute with
    if spec.keeps_reference:
        state += (total if sharded else trained) * width
    if sharded:
        state /= cluster.learners // cluster.replicas
        layer = max(map(_size, model.layers), default=0)
        gathered = total - layer * len(model.layers) + 2 * layer  # at one time
        state += gathered * (width + FP32_BYTES if trains_all else width)

    usual_context = max(DEFAULT_CONTEXT, spec.longest_example or 0)
    tokens = spec.max_context or min(usual_context, model.context_limit or usual_context)
    activations = tokens * activation_bytes(model, width, recomputed=True) if trained else 0.0
    if sharded:
        activations /= cluster.context_parallel

    sampler = 0.0
    if spec.samples:
        uses_vllm = spec.sampler.backend == "vllm"
        copied = total
        if cluster.colocated and not sharded and not uses_vllm:  # it reads the learner's weights
            copied = trained if spec.asynchronous else 0
        sampler = copied * width / spec.sampler.gpus
        if spec.sampler.cache_gb:
            sampler += spec.sampler.cache_gb * 1e9
        else:
            sampler += tokens * token_bytes(model, width) / spec.sampler.gpus
        if uses_vllm:
            sampler += WORKSPACE_BYTES
    return Estimate(total, state, activations, sampler, cluster.colocated)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
