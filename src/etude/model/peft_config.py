"""peft's adapter_config.json. An option that Etude does not know is refused, if it is set."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from etude.core.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
CLASSIFIER_TASK, SCORE = "SEQ_CLS", "score"
"""A reward model's adapter holds its head whole, under that name."""
KNOWN = {
    *("peft_type", "r", "lora_alpha", "init_lora_weights", "base_model_name_or_path", "revision"),
    # Labels, and how peft runs the model.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out"),
    # Which layers are adapted, which the weights' names say too.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # Details that only count when another option is set.
    *("megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config"),
}
PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
"""With these, peft loads the base as it is."""
RESIDUAL_INITS = ("pissa", "olora")
"""With these, peft takes the adapter's first value out of the base, which alone determines it."""


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder / ADAPTER_CONFIG} is damaged ({error}).") from error


def check_plain(
    folder: Path, config: dict[str, Any], inits: Collection[str] = (), options: Collection[str] = ()
) -> str:
    """Refuse all but plain LoRA and what the caller allows. Returns the initialisation's name."""
    kind = config.get("peft_type", "LORA")
    if kind != "LORA":
        refuse(folder, f"peft_type = {kind!r}")
    init = config.get("init_lora_weights", True)
    if str(init).lower() not in (*PLAIN_INITS, *inits):
        refuse(folder, f"init_lora_weights = {init!r}")
    known = {*KNOWN, *options}
    if unknown := [k for k, v in config.items() if k not in known and v and v != "none"]:
        refuse(folder, ", ".join(unknown))
    return str(init).lower()


def read_lora_config(folder: Path) -> tuple[int, float, str | None]:
    """The rank, alpha, and any initialisation that changes the base."""
    config = read_config(folder)
    if config.get("task_type") == CLASSIFIER_TASK:
        config["modules_to_save"] = {*(config.get("modules_to_save") or ())} - {SCORE, "classifier"}
    init_name = check_plain(folder, config, inits=RESIDUAL_INITS)
    if not {"r", "lora_alpha"} <= config.keys():
        raise InputError(f"{folder / ADAPTER_CONFIG} must give r and lora_alpha.")
    residual = init_name if init_name in RESIDUAL_INITS else None
    return config["r"], config["lora_alpha"], residual


def refuse(folder: Path | str, feature: str) -> NoReturn:
    raise InputError(
        f"{folder} is not a plain LoRA adapter: it has {feature}. "
        "Merge it with peft's merge_and_unload, and name the merged folder."
    )
