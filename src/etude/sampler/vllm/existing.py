"""Checks the settings of a vLLM server that its user has started."""

import math
import re

from etude.core.errors import InputError
from etude.sampler.config import SamplerConfig
from etude.sampler.vllm import dev_api
from etude.sampler.vllm.spec import (
    FP8,
    GENERATION_CONFIG,
    HEAD,
    LOGPROBS_MODE,
    ROUTES_FLAG,
    SAMPLING_FLAGS,
    VllmModelSpec,
)

NOT_RELOADED = {"gpt_oss": "experts and attention sinks", "mimo_v2_flash": "attention sinks"}
"""What vLLM's reload leaves as it was, by `model_type`. A managed server finds that out itself."""


def check_settings(
    url: str,
    config: SamplerConfig,
    spec: VllmModelSpec,
    settings: dev_api.ServerSettings,
    has_dev_mode: bool,
) -> None:
    """Refuse a server that would sample other than the weights that it is given."""
    model, lora = settings.model, settings.lora
    kept = NOT_RELOADED.get(spec.model_type)
    if spec.expert_layers and settings.device.get("device_type") == "cpu":
        kept = kept or "experts on a CPU"
    if kept and not spec.lora_rank:
        raise InputError(
            f"An existing vLLM server cannot take the weights of {spec.base}: it does not "
            f"reload a {spec.model_type} model's {kept}. Use LoRA, or no sampler.base_url."
        )
    missing = []
    if not has_dev_mode:
        missing.append(f"{dev_api.DEV_MODE}=1")
    sampling = model.get("logprobs_mode"), model.get("generation_config")
    if sampling != (LOGPROBS_MODE, GENERATION_CONFIG):
        missing.append(" ".join(SAMPLING_FLAGS))
    if model.get("max_model_len", math.inf) < spec.max_context:
        missing.append(f"--max-model-len {spec.max_context}")
    if spec.lora_rank and not lora:
        missing.append("--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    if lora.get("max_lora_rank", 0) < spec.lora_rank:
        missing.append(f"--max-lora-rank {spec.max_lora_rank}")
    targets_head = HEAD in (lora.get("target_modules") or ())
    ignores_head = lora.get("enable_embedding_modules") is False and not targets_head
    if HEAD in spec.lora_layers and ignores_head:
        missing.append("--enable-lora-embedding-modules")
    is_untied = re.search(r"tie_word_embeddings\W+[Ff]alse", str(model))
    if spec.tied and not spec.lora_rank and not is_untied:
        missing.append(
            "an untied model, as it would keep a tied head (or use LoRA, or no sampler.base_url)"
        )
    if spec.expert_layers and spec.reports.routes and not settings.reports_routes:
        missing.append(ROUTES_FLAG)
    logprobs = spec.logprobs_for(spec.reports.top_k) if spec.reports.top_k else 0
    if 0 <= model.get("max_logprobs", -1) < logprobs and not settings.reports_masks:
        missing.append(f"--max-logprobs {logprobs}")
    if config.quantization and not model.get("quantization"):
        missing.append(f"--quantization {FP8}")
    if model.get("quantization") and not (config.quantization or spec.lora_rank):
        missing.append("no quantisation (or set sampler.quantization)")
    if missing:
        raise InputError(f"The vLLM server at {url} must be started with: {'; '.join(missing)}.")
