"""Every use of vLLM's development routes and private modules, which may change in any release.

No other module names one, but for `receiver.py` and `reloader.py`, which run in vLLM's workers.
`tests/sampler/test_vllm_dev_api.py` checks each against the source of an installed vLLM.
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
WAKE_WEIGHTS, WAKE_CACHE = "/wake_up?tags=weights", "/wake_up?tags=kv_cache"
RESET_PREFIX_CACHE = "/reset_prefix_cache?reset_running_requests=true"
COLLECTIVE_RPC = "/collective_rpc"
WORLD_SIZE = "/get_world_size"
INIT_TRANSFER = "/init_weight_transfer_engine"
START_UPDATE = "/start_weight_update"
UPDATE_WEIGHTS = "/update_weights"
FINISH_UPDATE = "/finish_weight_update"
GENERATE = "/inference/v1/generate"
"""The only route that gives sampling masks. It needs `--enable-scale-out`."""

SERVER_SETTINGS = ("model", "lora", "aux_output", "weight_transfer", "device", "structured_outputs")


def reload_weights_call(folder: Path) -> dict[str, Any]:
    """The body for `COLLECTIVE_RPC` that has every worker load a model's folder."""
    return {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}


def nccl_init_info(unique_id: str, world_size: int) -> dict[str, Any]:
    """For the `nccl` engine. No bucket is larger than its buffer, so each is one broadcast."""
    return {
        "nccl_unique_id_b64": unique_id,
        "rank_offset": 1,
        "world_size": world_size,
        "packed": True,
        "packed_buffer_size_bytes": 1 << 40,
    }


def read_server_info(info: dict[str, Any]) -> list[dict[str, Any]]:
    """From the answer to `SERVER_INFO`: each of `SERVER_SETTINGS`."""
    config = info.get("vllm_config", {})
    return [config.get(f"{part}_config") or {} for part in SERVER_SETTINGS]
