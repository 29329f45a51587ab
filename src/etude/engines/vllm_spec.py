"""Describing a policy's model to the vLLM server that samples it."""

import copy
from pathlib import Path

import torch

from etude.core.engines import vllm_needs_half
from etude.engines.memory import token_bytes, weight_bytes
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.language_model import LanguageModel
from etude.model.lora import Adapter
from etude.model.routing import expert_count
from etude.model.source import Source
from etude.optim import devices
from etude.sampler.config import SamplerReports
from etude.sampler.vllm.spec import VllmModelSpec


def vllm_spec(
    source: Source,
    config: ModelConfig,
    meta_model: LanguageModel,
    max_context: int,
    sleeps: bool,
    reports: SamplerReports,
    stored_adapter: Path | None = None,
) -> VllmModelSpec:
    """`stored_adapter` is the source's, if the policy keeps that as an adapter."""
    device, dtype = devices.choose(config.device, config.dtype)
    rank, layers = config.lora_rank, config.lora_targets or []
    alpha = config.lora_alpha or 2 * rank
    if stored_adapter:
        adapter = Adapter.read(stored_adapter, meta=True)
        rank, layers, alpha = adapter.rank, adapter.layers, adapter.alpha
    if vllm_needs_half(device.type, str(dtype).removeprefix("torch."), rank):
        dtype = torch.bfloat16 if devices.has_bfloat16(device) else torch.float16
    return VllmModelSpec(
        source.base.name,
        source.base.revision,
        str(dtype).removeprefix("torch."),
        torch.empty(0, device=device).device,  # with its index, as a loaded model has it
        max_context,
        len(meta_model.head.weight),
        rank,
        weight_bytes(meta_model, dtype.itemsize),
        sleeps,
        meta_model.head.weight is meta_model.net.get_input_embeddings().weight,
        token_bytes(meta_model, dtype.itemsize),
        frozenset(name.rpartition(".")[2] for name in layers),
        alpha,
        {} if rank else _untied_files(source, meta_model, dtype),
        tuple(
            index
            for index, layer in enumerate(meta_model.layers)
            if any(map(expert_count, layer.modules()))
        ),
        reports,
        weight_bytes(meta_model, dtype.itemsize, fp8=True),
        meta_model.net.config.get_text_config().model_type,
    )


def _untied_files(
    source: Source, meta_model: LanguageModel, dtype: torch.dtype
) -> dict[str, bytes]:
    """The configuration of the weights as the learner holds them, and any processor's files."""
    config = copy.deepcopy(meta_model.net.config)
    config.architectures = [type(meta_model.net).__name__]
    text = config.get_text_config()
    for part in (config, text):
        part.tie_word_embeddings, part.dtype = False, dtype
        vars(part).pop("quantization_config", None)
    files = {} if text is config else weights.read_processor_files(source)
    return files | {"config.json": config.to_json_string().encode()}
