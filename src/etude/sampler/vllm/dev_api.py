"""Every use of vLLM's development routes and private modules, which may change in any release.

No other module names one. `tests/sampler/test_vllm_dev_api.py` checks each against the source of
an installed vLLM.
"""

from pathlib import Path
from typing import Any

ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
"""The module that runs a server."""
DEV_MODE = "VLLM_SERVER_DEV_MODE"
"""The environment variable that turns these routes on. They have no authentication."""

SERVER_INFO = "/server_info?config_format=json"
PAUSE = "/pause?mode=abort&clear_cache=false"
RESUME = "/resume"
SLEEP = "/sleep?level=1"
WAKE_UP = "/wake_up"
RESET_PREFIX_CACHE = "/reset_prefix_cache?reset_running_requests=true"
COLLECTIVE_RPC = "/collective_rpc"


def reload_weights_call(folder: Path) -> dict[str, Any]:
    """The body for `COLLECTIVE_RPC` that has every worker load a model's folder."""
    return {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}


def read_server_info(info: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and LoRA's settings, from the answer to `SERVER_INFO`."""
    config = info.get("vllm_config", {})
    return config.get("model_config", {}), config.get("lora_config") or {}
