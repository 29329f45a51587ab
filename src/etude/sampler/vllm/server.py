"""A vLLM server: a managed one, started here on a private socket, or one that already runs."""

import json
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import torch

from etude.core.errors import DiskFull, InputError, describe
from etude.model import serving
from etude.optim import devices
from etude.sampler.config import SamplerConfig
from etude.sampler.vllm import dev_api
from etude.sampler.vllm.existing import check_settings
from etude.sampler.vllm.spec import (
    FP8,
    GRAMMAR_FLAGS,
    GRAMMAR_SETTINGS,
    HEAD,
    ROUTES_FLAG,
    SAMPLING_FLAGS,
    VllmModelSpec,
)
from etude.system.files import writing
from etude.system.http import LOOPBACK, interface_of, is_loopback, secret
from etude.system.process import Child
from etude.system.scratch import Scratch

MODEL_NAME = "etude"
START_SECONDS = 1800.0
LEAST_FREE_BYTES = 1 << 20
MAX_MEMORY_UTILIZATION = 0.85
"""The share of a GPU that a server takes when it has it to itself."""
WORKSPACE_BYTES = 4e9
"""An allowance for a server's activations and CUDA graphs."""
DEFAULT_MAX_STOPS, MANAGED_MAX_STOPS = 4, 1024
"""The stop strings that a request may have: by vLLM's default, and on a server started here."""
EXTENSION = "etude_extension"
"""The package in which a server finds `receiver.py` and `reloader.py`."""
FOLDER_FLAGS = ["--worker-extension-cls", f"{EXTENSION}.reloader.FolderExtension"]
TRANSFER_FLAGS = [
    *("--load-format", "dummy", "--worker-extension-cls", f"{EXTENSION}.receiver.BufferExtension"),
    *("--weight-transfer-config", json.dumps({"backend": "etude"})),
]
PLAIN_ROTARY_FLAGS = ["--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}']
"""The CPU's rotary kernel is wrong for queries that are split into heads, as LFM2's are."""
FP8_CAPABILITY = (8, 9)
ENVIRONMENT = {
    dev_api.DEV_MODE: "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_RELOAD_MODE": "layerwise",  # the one that `reloader.py` can check; 0.32 has no other
    "VLLM_MAX_STOP_STRINGS": str(MANAGED_MAX_STOPS),
    # Without these it reports usage, and finds its address by aiming at a public DNS server.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": LOOPBACK,
}


def python_of(config: SamplerConfig) -> str:
    """The Python that runs the server. Raises if it has no vLLM that is new enough."""
    python = str(Path(config.venv) / "bin" / "python") if config.venv else sys.executable
    venv = config.venv or sys.prefix
    package = ""
    if os.path.exists(python):
        # Importing vLLM takes many seconds, so only its folder is looked up.
        find = "from importlib.util import find_spec; print(find_spec('vllm').origin)"
        found = subprocess.run([python, "-P", "-c", find], capture_output=True, timeout=60)
        package = os.fsdecode(found.stdout).strip()
    if not package:
        raise InputError(
            f"There is no vLLM in {venv}. It needs a torch of its own, so run "
            "`python -m venv vllm-env && vllm-env/bin/pip install vllm`, and set "
            "sampler.venv=vllm-env."
        )
    site_packages = Path(package).parent.parent
    if not (site_packages / f"{dev_api.ENTRY_POINT.replace('.', '/')}.py").exists():
        raise InputError(f"The vLLM in {venv} has no {dev_api.ENTRY_POINT}. Install 0.32 or newer.")
    return python


class VllmServer:
    """Starts and stops a managed server, or checks the settings of an existing one."""

    def __init__(self, config: SamplerConfig, spec: VllmModelSpec) -> None:
        self.config = config
        self.spec = spec
        self.is_managed = not config.base_url
        self.url = (config.base_url or "http://localhost").rstrip("/").removesuffix("/v1")
        key = secret(config.api_key_env, "sampler.api_key_env")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.is_local = self.is_managed or is_loopback(httpx.URL(self.url).host)
        self.model = MODEL_NAME
        self.max_stops = MANAGED_MAX_STOPS if self.is_managed else DEFAULT_MAX_STOPS
        self.max_bytes = self.memory_limits[1]
        """What it may take of each GPU, from its next start."""
        self.socket: str | None = None
        """Where a managed server listens. Its control routes have no authentication."""
        self.reports_routes = self.reports_masks = False
        """Whether it gives each token's experts, and its candidates without their log-probs."""
        self.takes_grammars = self.is_managed
        self.transfer_backend: str | None = None
        """An existing server's weight-transfer engine."""
        self._child: Child | None = None
        if self.is_managed:
            self._python = python_of(config)
            with writing(Path(tempfile.gettempdir())):
                self._folder = Scratch()  # which only this user can enter
                (package := self._folder.path / EXTENSION).mkdir()
                for name in ("receiver.py", "reloader.py"):
                    shutil.copy(Path(__file__).with_name(name), package)
            self.socket = str(self._folder.path / "vllm")
            self._check_fp8()
            self._choose_reports()
        else:
            self._inspect_existing()

    @property
    def memory_limits(self) -> tuple[float, float]:
        """The fewest bytes of each GPU that it can work with, and the most that it would take."""
        config, spec = self.config, self.spec
        weight_bytes = spec.fp8_weight_bytes if config.quantization else spec.weight_bytes
        fixed = weight_bytes / config.gpus + WORKSPACE_BYTES
        if config.cache_gb:
            return fixed + config.cache_gb * 1e9, fixed + config.cache_gb * 1e9
        return fixed + spec.max_context * spec.token_bytes / config.gpus, math.inf

    @property
    def is_running(self) -> bool:
        return not self.is_managed or (self._child is not None and self._child.status is None)

    @property
    def can_sleep(self) -> bool:
        return self.is_managed and self.spec.sleeps and self.spec.device.type == "cuda"

    @property
    def refused_arguments(self) -> bool:
        """Whether it ended as argparse does."""
        return self._child is not None and self._child.status == 2

    @property
    def gpus(self) -> list[torch.device]:
        """A managed server's GPUs, as this process knows them."""
        if self.spec.device.type != "cuda":
            return []
        count = self.config.gpus
        return [torch.device("cuda", i) for i in range(count)] if count > 1 else [self.spec.device]

    def world_size(self) -> int:
        try:
            return int(self._get(dev_api.WORLD_SIZE).raise_for_status().json()["world_size"])
        except httpx.HTTPError as error:
            raise ConnectionError(describe(error)) from error

    def start(self, weights: Path | None) -> None:
        """Start the server on a model's folder, or with LoRA on its base, and wait for it.

        With no folder it starts on dummy weights, and must be sent its own.
        """
        self.stop()
        folder = self._folder.path
        if weights is None:
            with writing(folder):
                (folder / "model").mkdir(exist_ok=True)
                serving.write_files(self.spec.files, folder / "model")
        command = [self._python, "-P", "-m", dev_api.ENTRY_POINT]
        command += [*self._arguments(weights), *self.config.vllm_args, *self._address()]
        self._child = Child(command, env=self._environment())
        deadline = time.monotonic() + START_SECONDS
        while self.is_running and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if self._get("/health").is_success:
                    return
            time.sleep(0.5)
        self.stop()
        if shutil.disk_usage(folder).free < LEAST_FREE_BYTES:  # Its log cannot have said so.
            raise DiskFull(f"vLLM did not start: the disk is full, at {folder.parent}.")
        suspects = {
            "sampler.vllm_args": True,
            "sampler.quantization": self.config.quantization,
            "rollout.router_replay": self.reports_routes,
        }
        keys = ", ".join(key for key, is_set in suspects.items() if is_set)
        raise InputError(f"vLLM did not start. Check {keys}. It said:\n{self.logged_errors()}")

    def stop(self) -> None:
        if self._child:
            self._child.kill()
        if self.socket:
            Path(self.socket).unlink(missing_ok=True)

    def close(self) -> None:
        """Stop it for good. A service's job ends without running Python's exit handlers."""
        self.stop()
        if self.is_managed:
            self._folder.close()

    def logged_errors(self) -> str:
        """The first few errors near the end of the server's log, or else its last lines."""
        lines = self._child.log_tail() if self._child else []
        found = (line for line in lines if re.search("[Ee]rror:|Value error,", line))
        errors = list(dict.fromkeys(line for line in found if " WARNING " not in line))
        return "\n".join(f"  {line[-300:]}" for line in errors[:4] or lines[-4:])

    def _check_fp8(self) -> None:
        if not self.config.quantization:
            return
        if self.spec.dtype == "float32":
            raise InputError("sampler.quantization = 'fp8' needs model.dtype = 'bfloat16'.")
        for gpu in self.gpus[:1]:
            if torch.cuda.get_device_capability(gpu) < FP8_CAPABILITY:
                raise InputError(
                    "sampler.quantization = 'fp8' needs a GPU of compute capability 8.9 or more, "
                    f"such as an L40S or an H100. This is a {torch.cuda.get_device_name(gpu)}."
                )

    def _choose_reports(self) -> None:
        """Routes and masks come from vLLM's second model runner, which needs Triton."""
        spec, arguments = self.spec, self.config.vllm_args
        chosen = os.environ.get("VLLM_USE_V2_MODEL_RUNNER")
        has_runner = chosen == "1" if chosen else bool(self.gpus)
        self.reports_masks = has_runner and spec.reports.top_k > 0 and spec.reports.always_cut
        obstacle = None if has_runner else "it runs on a CPU, or on its first model runner"
        for argument in arguments:
            if argument.startswith(("--pipeline-parallel", "-pp", "--no-enable-prefix-caching")):
                obstacle = f"sampler.vllm_args has {argument}"
        if spec.expert_layers and spec.reports.routes and obstacle:
            raise InputError(f"rollout.router_replay: vLLM reports no routes, since {obstacle}.")
        wanted = bool(spec.expert_layers) and spec.reports.routes is not False
        self.reports_routes = wanted and not obstacle

    def _address(self) -> list[str]:
        return ["--uds", str(self.socket)]

    def _arguments(self, weights: Path | None) -> list[str]:
        config, spec = self.config, self.spec
        if weights is None:
            arguments = ["--model", str(self._folder.path / "model"), *TRANSFER_FLAGS]
        elif spec.lora_rank:
            arguments = ["--model", spec.base]
        else:
            arguments = ["--model", str(weights), *FOLDER_FLAGS]
        arguments += ["--tokenizer", spec.base]
        if spec.revision:
            arguments += ["--tokenizer-revision", spec.revision]
            if spec.lora_rank:
                arguments += ["--revision", spec.revision]
        arguments += ["--served-model-name", MODEL_NAME, "--dtype", spec.dtype, *SAMPLING_FLAGS]
        arguments += ["--max-model-len", str(spec.max_context), *GRAMMAR_FLAGS]
        arguments += ["--max-num-seqs", str(config.max_batch)]
        arguments += ["--tensor-parallel-size", str(config.gpus)]
        arguments.append("--disable-uvicorn-access-log")
        # It is sent no images, so a multimodal model needs neither its towers nor its processor.
        arguments.append("--language-model-only")
        # Requests have no seeds: on a CPU, one ends the server when its prefill is split. So each
        # server has its own, or all would draw the same numbers.
        arguments += ["--seed", str(secrets.randbits(31))]
        if spec.lora_rank:
            arguments += ["--enable-lora", "--max-lora-rank", str(spec.max_lora_rank)]
        if HEAD in spec.lora_layers:  # or vLLM would ignore the adapter's part for it
            arguments += ["--lora-target-modules", *sorted(spec.lora_layers)]
        if config.quantization:
            arguments += ["--quantization", FP8]
        if self.reports_routes:
            arguments += [ROUTES_FLAG, "--enable-prefix-caching"]
        if self.reports_masks:
            arguments += ["--return-sampling-mask", "--enable-scale-out"]
        elif spec.reports.top_k:
            arguments += ["--max-logprobs", str(spec.logprobs_for(spec.reports.top_k))]
        if spec.device.type != "cuda":
            if spec.model_type.startswith("lfm2"):
                arguments += PLAIN_ROTARY_FLAGS
            return [*arguments, "--enforce-eager"]
        share = min(self.max_bytes / devices.total_memory(spec.device), MAX_MEMORY_UTILIZATION)
        arguments += ["--gpu-memory-utilization", f"{share:.4f}"]
        if config.cache_gb:
            arguments += ["--kv-cache-memory-bytes", str(int(config.cache_gb * 1e9))]
        if self.can_sleep:
            arguments.append("--enable-sleep-mode")
        return arguments

    def _environment(self) -> dict[str, str]:
        cache_gb = str(max(round(self.config.cache_gb or 1), 1))
        defaults = {"VLLM_CPU_KVCACHE_SPACE": cache_gb, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        inherited["PATH"] = os.path.dirname(self._python) + os.pathsep + os.environ.get("PATH", "")
        inherited["PYTHONPATH"] = str(self._folder.path)
        index = self.spec.device.index
        if index and self.config.gpus == 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            inherited["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        if loopback := interface_of(LOOPBACK):
            inherited["GLOO_SOCKET_IFNAME"] = inherited["NCCL_SOCKET_IFNAME"] = loopback
        return defaults | inherited | ENVIRONMENT

    def _inspect_existing(self) -> None:
        try:
            self.model = self._get("/v1/models").raise_for_status().json()["data"][0]["id"]
            answer = self._get(dev_api.SERVER_INFO)
            info = answer.json() if answer.is_success else {}
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise InputError(
                f"No vLLM server answers at {self.url} ({describe(error).splitlines()[0]}). "
                "Start it, or check sampler.base_url and sampler.api_key_env."
            ) from error
        settings = dev_api.read_server_info(info)
        check_settings(self.url, self.config, self.spec, settings, has_dev_mode=bool(info))
        self.reports_routes, self.reports_masks = settings.reports_routes, settings.reports_masks
        self.takes_grammars = GRAMMAR_SETTINGS.items() <= settings.structured_outputs.items()
        self.transfer_backend = settings.weight_transfer.get("backend")

    def _get(self, path: str) -> httpx.Response:
        transport = httpx.HTTPTransport(uds=self.socket) if self.socket else None
        with httpx.Client(transport=transport, trust_env=not self.is_local) as client:
            return client.get(self.url + path, headers=self.headers, timeout=120)
