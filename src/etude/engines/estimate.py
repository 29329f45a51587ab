"""The memory that a policy will take on each device, from its configuration alone."""

from dataclasses import dataclass

from etude.engines.config import ClusterConfig
from etude.engines.memory import token_bytes
from etude.engines.spec import EngineSpec
from etude.model import lora, weights
from etude.rollout.config import DEFAULT_CONTEXT
from etude.sampler.vllm.server import WORKSPACE_BYTES


@dataclass(frozen=True)
class Estimate:
    """In bytes. Buffers, fragmentation and a larger cache or micro-batch come on top."""

    parameters: int
    state: float
    """One rank's weights, gradients, optimiser and reference."""
    activations: float
    """For one episode of the longest context, with layers recomputed."""
    sampler: float
    """Its own weights, vLLM's workspace, and `sampler.cache_gb` or one such episode's cache."""
    colocated: bool

    @property
    def most(self) -> float:
        learner = self.state + self.activations
        return learner + self.sampler if self.colocated else max(learner, self.sampler)

    def __str__(self) -> str:
        return (
            f"{self.parameters / 1e6:,.0f}M parameters. Each learner needs about "
            f"{self.state / 1e9:.1f} GB, and {self.activations / 1e9:.1f} GB for its longest "
            "episode; each sampler, "
            f"{self.sampler / 1e9:.1f} GB{' more on the same device' * self.colocated}"
        )


def estimate(spec: EngineSpec, cluster: ClusterConfig, width: int) -> Estimate:
    """`width` is the bytes of a number that the model computes with."""
    model, config = weights.load_meta_model(spec.source), spec.model
    ranks = cluster.learners if cluster.address else 1
    total = sum(p.numel() for p in model.parameters())
    trained = 0 if config.frozen else total
    if config.lora_rank:
        lora.attach(model.net, config.lora_rank, 1.0, config.lora_targets)
        trained = sum(p.numel() for p in model.trainable().values())
    frozen = total if config.lora_rank or not spec.trains else 0
    trained *= spec.trains
    # An fp32 master, its gradient and two moments; unsharded, a narrow copy to compute with too.
    each = 16 + (width if ranks == 1 and width < 4 and not config.lora_rank else 0)
    reference = (total if ranks > 1 else trained) * width * spec.keeps_reference
    state = (frozen * width + trained * each + reference) / (
        ranks // cluster.replicas if ranks > 1 else 1
    )
    layers, text = model.layers, model.config
    layer = max((sum(p.numel() for p in one.parameters()) for one in layers), default=0)
    if ranks > 1:  # what is gathered at one time, and its gradient
        state += (total - layer * len(layers) + 2 * layer) * (
            width + 4 * bool(trained and not frozen)
        )
    usual = max(DEFAULT_CONTEXT, spec.longest_example or 0)
    tokens = spec.max_context or min(usual, model.context_limit or usual)
    inner = getattr(text, "intermediate_size", None)
    values = (len(layers) + 14) * text.hidden_size + 4 * (
        inner if isinstance(inner, int) else 4 * text.hidden_size
    )
    activations = (
        tokens * values * width / (cluster.context_parallel if ranks > 1 else 1) * bool(trained)
    )
    by_vllm = spec.sampler.backend == "vllm"
    aliased = cluster.colocated and ranks == 1 and not by_vllm
    own = (trained * spec.asynchronous if aliased else total) * width
    gpus, cache_gb = spec.sampler.gpus, spec.sampler.cache_gb
    sampler = own / gpus + (
        cache_gb * 1e9 if cache_gb else tokens * token_bytes(model, width) / gpus
    )
    if by_vllm:
        sampler += WORKSPACE_BYTES
    if not spec.samples:
        sampler = 0
    return Estimate(total, state, activations, sampler, cluster.colocated)
