"""What a run needs of a vLLM server, whoever starts it: its model, and the flags that matter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from etude.sampler.config import SamplerReports

HEAD = "lm_head"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
LOGPROBS_MODE, GENERATION_CONFIG = "processed_logprobs", "vllm"
SAMPLING_FLAGS = ["--logprobs-mode", LOGPROBS_MODE, "--generation-config", GENERATION_CONFIG]
"""Log-probs after temperature, and none of the model's own sampling defaults."""
GRAMMAR_SETTINGS = {"backend": "guidance", "enable_in_reasoning": True}
"""llguidance, as in the built-in sampler, and from a reply's first token even with gpt-oss."""
GRAMMAR_FLAGS = ["--structured-outputs-config", json.dumps(GRAMMAR_SETTINGS)]
ROUTES_FLAG = "--enable-return-routed-experts"
FP8 = "fp8_per_channel"
"""A scale for each row of a weight and for each token, so it needs no calibration."""
TIES = 12
"""How many more log-probs than `top_k` are asked for, since vLLM keeps all that tie for last."""


@dataclass(frozen=True)
class VllmModelSpec:
    """The model that a vLLM server must serve."""

    base: str
    revision: str | None
    dtype: str
    device: torch.device
    max_context: int
    vocabulary: int
    lora_rank: int
    weight_bytes: int = 0
    sleeps: bool = False
    """Whether it sleeps while a learner uses its GPU."""
    tied: bool = False
    """Whether the output head is tied to the embeddings."""
    token_bytes: int = 0
    """What the KV cache holds for one token."""
    lora_layers: frozenset[str] = frozenset()
    """The last parts of the adapted layers' names, where they are not the default ones."""
    lora_alpha: float = 0.0
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The files of an untied export, without its weights."""
    expert_layers: tuple[int, ...] = ()
    """The decoder layers that hold experts."""
    reports: SamplerReports = field(default_factory=SamplerReports)
    fp8_weight_bytes: int = 0
    model_type: str = ""

    @property
    def max_lora_rank(self) -> int:
        """The lowest of vLLM's ranks that holds the adapter."""
        rank = self.lora_rank
        return next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)

    def logprobs_for(self, top_k: int) -> int:
        """How many top log-probs to ask for, so that they hold every candidate."""
        return min(top_k + TIES, self.vocabulary)
