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
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import torch

from etude.core.errors import DiskFull, InputError, describe
from etude.model import serving
from etude.optim import devices
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm import dev_api
from etude.system.files import writing
from etude.system.http import LOOPBACK, interface_of, is_loopback, secret
from etude.system.process import Child
from etude.system.scratch import Scratch

MODEL_NAME = "etude"
HEAD = "lm_head"
START_SECONDS = 1800.0
LEAST_FREE_BYTES = 1 << 20
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_MEMORY_UTILIZATION = 0.85
"""The share of a GPU that a server takes when it has it to itself."""
WORKSPACE_BYTES = 4e9
"""An allowance for a server's activations and CUDA graphs."""
DEFAULT_MAX_STOPS, MANAGED_MAX_STOPS = 4, 1024
"""The stop strings that a request may have: by vLLM's default, and on a server started here."""
LOGPROBS_MODE, GENERATION_CONFIG = "processed_logprobs", "vllm"
SAMPLING_FLAGS = ["--logprobs-mode", LOGPROBS_MODE, "--generation-config", GENERATION_CONFIG]
"""Log-probs after temperature, and none of the model's own sampling defaults."""
GRAMMAR_SETTINGS = {"backend": "guidance", "enable_in_reasoning": True}
"""llguidance, as in the built-in sampler, and from a reply's first token even with gpt-oss."""
GRAMMAR_FLAGS = ["--structured-outputs-config", json.dumps(GRAMMAR_SETTINGS)]
EXTENSION = "etude_extension"
"""The package in which a server finds `receiver.py` and `reloader.py`."""
FOLDER_FLAGS = ["--worker-extension-cls", f"{EXTENSION}.reloader.FolderExtension"]
TRANSFER_FLAGS = [
    *("--load-format", "dummy", "--worker-extension-cls", f"{EXTENSION}.receiver.BufferExtension"),
    *("--weight-transfer-config", json.dumps({"backend": "etude"})),
]
NOT_RELOADED = {"gpt_oss": "experts and attention sinks", "mimo_v2_flash": "attention sinks"}
"""What vLLM's reload leaves as it was, by `model_type`. A managed server finds that out itself."""
PLAIN_ROTARY_FLAGS = ["--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}']
"""The CPU's rotary kernel is wrong for queries that are split into heads, as LFM2's are."""
ROUTES_FLAG = "--enable-return-routed-experts"
FP8 = "fp8_per_channel"
"""A scale for each row of a weight and for each token, so it needs no calibration."""
FP8_CAPABILITY = (8, 9)
TIES = 12
"""How many more log-probs than `top_k` are asked for, since vLLM keeps all that tie for last."""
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
            self._check_existing()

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

    def logprobs_for(self, top_k: int) -> int:
        """How many top log-probs to ask for, so that they hold every candidate."""
        return min(top_k + TIES, self.spec.vocabulary)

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

    @property
    def _max_lora_rank(self) -> int:
        """The lowest of vLLM's ranks that holds the adapter."""
        rank = self.spec.lora_rank
        return next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)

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
            arguments += ["--enable-lora", "--max-lora-rank", str(self._max_lora_rank)]
        if HEAD in spec.lora_layers:  # or vLLM would ignore the adapter's part for it
            arguments += ["--lora-target-modules", *sorted(spec.lora_layers)]
        if config.quantization:
            arguments += ["--quantization", FP8]
        if self.reports_routes:
            arguments += [ROUTES_FLAG, "--enable-prefix-caching"]
        if self.reports_masks:
            arguments += ["--return-sampling-mask", "--enable-scale-out"]
        elif spec.reports.top_k:
            arguments += ["--max-logprobs", str(self.logprobs_for(spec.reports.top_k))]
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

    def _check_existing(self) -> None:
        """Refuse a server whose settings would have it sample other than the weights given."""
        try:
            self.model = self._get("/v1/models").raise_for_status().json()["data"][0]["id"]
            answer = self._get(dev_api.SERVER_INFO)
            info = answer.json() if answer.is_success else {}
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise InputError(
                f"No vLLM server answers at {self.url} ({describe(error).splitlines()[0]}). "
                "Start it, or check sampler.base_url and sampler.api_key_env."
            ) from error
        spec = self.spec
        model, lora, outputs, transfer, device, formats = dev_api.read_server_info(info)
        kept = NOT_RELOADED.get(spec.model_type)
        if spec.expert_layers and device.get("device_type") == "cpu":
            kept = kept or "experts on a CPU"
        if kept and not spec.lora_rank:
            raise InputError(
                f"An existing vLLM server cannot take the weights of {spec.base}: it does not "
                f"reload a {spec.model_type} model's {kept}. Use LoRA, or no sampler.base_url."
            )
        self.reports_routes = bool(outputs.get("enable_return_routed_experts"))
        self.reports_masks = bool(model.get("return_sampling_mask"))
        self.takes_grammars = GRAMMAR_SETTINGS.items() <= formats.items()
        self.transfer_backend = transfer.get("backend")
        missing = []
        if not info:
            missing.append(f"{dev_api.DEV_MODE}=1")
        sampling = model.get("logprobs_mode"), model.get("generation_config")
        if sampling != (LOGPROBS_MODE, GENERATION_CONFIG):
            missing.append(" ".join(SAMPLING_FLAGS))
        if model.get("max_model_len", math.inf) < spec.max_context:
            missing.append(f"--max-model-len {spec.max_context}")
        if spec.lora_rank and not lora:
            missing.append("--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        if lora.get("max_lora_rank", 0) < spec.lora_rank:
            missing.append(f"--max-lora-rank {self._max_lora_rank}")
        targets_head = HEAD in (lora.get("target_modules") or ())
        ignores_head = lora.get("enable_embedding_modules") is False and not targets_head
        if HEAD in spec.lora_layers and ignores_head:
            missing.append("--enable-lora-embedding-modules")
        is_untied = re.search(r"tie_word_embeddings\W+[Ff]alse", str(model))
        if spec.tied and not spec.lora_rank and not is_untied:
            missing.append(
                "an untied model, as it would keep a tied head "
                "(or use LoRA, or no sampler.base_url)"
            )
        if spec.expert_layers and spec.reports.routes and not self.reports_routes:
            missing.append(ROUTES_FLAG)
        logprobs = self.logprobs_for(spec.reports.top_k) if spec.reports.top_k else 0
        if 0 <= model.get("max_logprobs", -1) < logprobs and not self.reports_masks:
            missing.append(f"--max-logprobs {logprobs}")
        if self.config.quantization and not model.get("quantization"):
            missing.append(f"--quantization {FP8}")
        if model.get("quantization") and not (self.config.quantization or spec.lora_rank):
            missing.append("no quantisation (or set sampler.quantization)")
        if missing:
            raise InputError(
                f"The vLLM server at {self.url} must be started with: {'; '.join(missing)}."
            )

    def _get(self, path: str) -> httpx.Response:
        transport = httpx.HTTPTransport(uds=self.socket) if self.socket else None
        with httpx.Client(transport=transport, trust_env=not self.is_local) as client:
            return client.get(self.url + path, headers=self.headers, timeout=120)
