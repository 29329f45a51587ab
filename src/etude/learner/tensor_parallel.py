"""Tensor parallelism, by the plan in the model's own configuration.

Each rank keeps plain slices, not DTensors, so LoRA, the fused MLP and fused AdamW work unchanged.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from etude.core.errors import InputError
from etude.learner.mesh import SumBackward, SumForward
from etude.model.language_model import LanguageModel, decoder_of
from etude.model.lora import LoRA
from etude.model.mlp import GatedMLP

COLUMNS = ("colwise", "unit_colwise")
ROWS = ("rowwise", "unit_rowwise")
SUMMED = "replicated_with_grad_allreduce"
WHOLE = (
    "colwise_gather_output",
    "colwise_rep",
    "rowwise_split_input",
    "rowwise_rep",
    "embedding_rowwise",
    "embedding_colwise",
    "replicate",
)
"""Such a layer takes and gives whole activations, so it may be left whole. So may experts."""


@dataclass
class TensorParallelPlan:
    """What tensor parallelism did to each parameter."""

    split: dict[str, int] = field(default_factory=dict)
    """By parameter, the dimension that was cut."""
    summed: set[str] = field(default_factory=set)
    """Whole parameters, of whose gradient each rank finds a term."""


def apply_tensor_parallel(model: LanguageModel, group: Any) -> TensorParallelPlan:
    """Slice the model's weights for this rank, and hook the all-reduces onto its layers."""
    plan = TensorParallelPlan()
    size = group.size()
    if size == 1:
        return plan
    decoder = decoder_of(model.net)
    prefix = next(name for name, module in model.net.named_modules() if module is decoder)
    for name, style in _layer_styles(model, size).items():
        layer = decoder.get_submodule(name)
        path = f"{prefix}.{name}".lstrip(".")
        if style == SUMMED:
            plan.summed |= {f"{path}.{key}" for key, _ in layer.named_parameters()}
            continue
        base = "base." if isinstance(layer, LoRA) else ""
        if style in COLUMNS:
            dim, sliced = 0, {f"{base}weight", f"{base}bias", "lora_B"}
            layer.register_forward_pre_hook(partial(_share_input, group))
        else:
            dim, sliced = 1, {f"{base}weight", "lora_A"}
            parent = model.net.get_submodule(path.rpartition(".")[0])
            # The fused MLP reads its last layer's weight, and never calls that layer.
            hooked = parent if isinstance(parent, GatedMLP) else layer
            hooked.register_forward_hook(partial(_sum_output, group))
        for key, parameter in layer.named_parameters():
            if key in sliced:
                features = parameter.shape[dim]
                if features % size:
                    raise _refusal(size, f"does not divide {path}'s {features} features")
                parameter.data = parameter.data.chunk(size, dim)[group.rank()]
                plan.split[f"{path}.{key}"] = dim
            elif key.startswith("lora_"):
                plan.summed.add(f"{path}.{key}")
    return plan


def _layer_styles(model: LanguageModel, size: int) -> dict[str, str]:
    """Each layer's style of parallelism, by its name in the model's decoder."""
    rules = getattr(model.config, "base_model_tp_plan", None) or {}
    rules = {k: v for k, v in rules.items() if v not in WHOLE and ".experts" not in k}
    if unknown := set(rules.values()) - {*COLUMNS, *ROWS, SUMMED}:
        raise _refusal(size, f"cannot follow this model's plan, which uses {min(unknown)!r}")
    plan = {
        name: style
        for name, _ in decoder_of(model.net).named_modules()
        for rule, style in rules.items()
        if fnmatchcase(name, rule) and name.count(".") == rule.count(".")
    }
    for name in dict(decoder_of(model.net).named_modules()):  # some plans forget a head's own norms
        parent, _, child = name.rpartition(".")
        if child in ("q_norm", "k_norm") and plan.get(f"{parent}.{child[0]}_proj") in COLUMNS:
            plan.setdefault(name, SUMMED)
    if not plan:
        raise _refusal(size, f"has no plan to follow in a {model.config.model_type} model")
    heads = getattr(model.config, "num_key_value_heads", None) or model.config.num_attention_heads
    if heads % size and any("attn" in name for name in plan):
        raise _refusal(size, f"does not divide the model's {heads} key-value heads")
    return plan


def _refusal(size: int, why: str) -> InputError:
    return InputError(f"cluster.tensor_parallel = {size} {why}.")


def _share_input(group: Any, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return SumBackward.apply(args[0], group), *args[1:]


def _sum_output(group: Any, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
    bias = getattr(layer.base if isinstance(layer, LoRA) else layer, "bias", None)
    total: Tensor = SumForward.apply(output if bias is None else output - bias, group)
    return total if bias is None else total + bias
