"""Every use of vLLM's development routes and private modules, which may change in any release.

No other module names one, but for `receiver.py` and `reloader.py`, which run in vLLM's workers.
`tests/sampler/test_vllm_dev_api.py` checks each against the source of an installed vLLM.
"""

from pathlib import Path
from typing import Any, NamedTuple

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


class ServerSettings(NamedTuple):
    """Each is the part of `SERVER_INFO`'s configuration that has its name and `_config`."""

    model: dict[str, Any]
    lora: dict[str, Any]
    aux_output: dict[str, Any]
    weight_transfer: dict[str, Any]
    device: dict[str, Any]
    structured_outputs: dict[str, Any]

    @property
    def reports_routes(self) -> bool:
        return bool(self.aux_output.get("enable_return_routed_experts"))

    @property
    def reports_masks(self) -> bool:
        return bool(self.model.get("return_sampling_mask"))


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


def read_server_info(info: dict[str, Any]) -> ServerSettings:
    config = info.get("vllm_config", {})
    return ServerSettings(*(config.get(f"{part}_config") or {} for part in ServerSettings._fields))
