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
from etude.model.language_model import LanguageModel, body_of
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
    split: dict[str, int] = field(default_factory=dict)
    """By parameter, the dimension that was cut."""
    summed: set[str] = field(default_factory=set)
    """Whole parameters, of whose gradient each rank finds a term."""


def cut_tensors(model: LanguageModel, group: Any) -> TensorParallelPlan:
    size, body, cuts = group.size(), body_of(model.net), TensorParallelPlan()
    if size == 1:
        return cuts
    prefix = next(name for name, module in model.net.named_modules() if module is body)
    for name, style in _plan(model, size).items():
        layer, name = body.get_submodule(name), f"{prefix}.{name}".lstrip(".")
        if style == SUMMED:
            cuts.summed |= {f"{name}.{own}" for own, _ in layer.named_parameters()}
            continue
        dim = int(style in ROWS)
        base = "base." if isinstance(layer, LoRA) else ""
        cut = {f"{base}weight", "lora_A"} if dim else {f"{base}weight", f"{base}bias", "lora_B"}
        for own, parameter in layer.named_parameters():
            if own in cut:
                if parameter.shape[dim] % size:
                    raise _refusal(
                        size, f"does not divide {name}'s {parameter.shape[dim]} features"
                    )
                parameter.data = parameter.data.chunk(size, dim)[group.rank()]
                cuts.split[f"{name}.{own}"] = dim
            elif own.startswith("lora_"):
                cuts.summed.add(f"{name}.{own}")
        parent = model.net.get_submodule(name.rpartition(".")[0])
        if not dim:
            layer.register_forward_pre_hook(partial(_share_input, group))
        else:  # the fused MLP reads its last layer's weight, and never calls it
            (parent if isinstance(parent, GatedMLP) else layer).register_forward_hook(
                partial(_sum_output, group)
            )
    return cuts


def _plan(model: LanguageModel, size: int) -> dict[str, str]:
    """Each layer's style, by its name in the model's body."""
    rules = getattr(model.config, "base_model_tp_plan", None) or {}
    rules = {k: v for k, v in rules.items() if v not in WHOLE and ".experts" not in k}
    for style in set(rules.values()) - {*COLUMNS, *ROWS, SUMMED}:
        raise _refusal(size, f"cannot follow this model's plan, which uses {style!r}")
    plan = {
        name: style
        for name, _ in body_of(model.net).named_modules()
        for rule, style in rules.items()
        if fnmatchcase(name, rule) and name.count(".") == rule.count(".")
    }
    for name in dict(body_of(model.net).named_modules()):  # some plans forget a head's own norms
        parent, _, own = name.rpartition(".")
        if own in ("q_norm", "k_norm") and plan.get(f"{parent}.{own[0]}_proj") in COLUMNS:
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
