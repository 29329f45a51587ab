"""A vLLM server: one that is started here on a private socket, or one that is already there."""

import math
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from etude.core.errors import InputError, describe
from etude.optim import devices
from etude.sampler.config import SamplerConfig
from etude.system.http import LOOPBACK, interface_of, is_loopback, secret
from etude.system.process import Child
from etude.system.scratch import Scratch

NAME = "etude"
ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
HEAD = "lm_head"
START_SECONDS = 1800.0
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MOST_MEMORY = 0.85
"""The share of a GPU that a server takes when it has it to itself."""
WORKSPACE_BYTES = 4e9
"""An allowance for a server's activations and CUDA graphs."""
USUAL_STOPS, OUR_STOPS = 4, 1024
"""The stop strings that a request may have: by vLLM's default, and on a server started here."""
FLAGS = ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
"""Log-probs after temperature, and none of the model's own sampling defaults."""
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_MAX_STOP_STRINGS": str(OUR_STOPS),
    # Without these it reports usage, and finds its address by aiming at a public DNS server.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": LOOPBACK,
}


@dataclass(frozen=True)
class VllmModelSpec:
    base: str
    revision: str | None
    dtype: str
    device: torch.device
    max_context: int
    vocabulary: int
    lora_rank: int
    weight_bytes: int = 0
    sleeps: bool = False
    tied: bool = False
    token_bytes: int = 0
    """What the KV cache holds for one token."""
    lora_layers: frozenset[str] = frozenset()
    """The last parts of the adapted layers' names, where they are not the default ones."""


def needs_half(device: torch.device, dtype: torch.dtype, lora_rank: int) -> bool:
    """Whether vLLM must sample at 16 bits from a float32 model: its LoRA kernels take no more."""
    return device.type == "cuda" and dtype == torch.float32 and lora_rank > 0


def python_of(config: SamplerConfig) -> str:
    """The Python that runs the server. Raises if it has no vLLM that is new enough."""
    python = str(Path(config.venv) / "bin" / "python") if config.venv else sys.executable
    where, package = config.venv or sys.prefix, ""
    if os.path.exists(python):
        # Importing vLLM takes many seconds, so only its folder is looked up.
        find = "from importlib.util import find_spec; print(find_spec('vllm').origin)"
        found = subprocess.run([python, "-P", "-c", find], capture_output=True, timeout=60)
        package = os.fsdecode(found.stdout).strip()
    if not package:
        raise InputError(
            f"There is no vLLM in {where}. It needs a torch of its own, so run "
            "`python -m venv vllm-env && vllm-env/bin/pip install vllm`, and set "
            "sampler.venv=vllm-env."
        )
    if (
        not Path(package)
        .parent.parent.joinpath(*ENTRY_POINT.split("."))
        .with_suffix(".py")
        .exists()
    ):
        raise InputError(f"The vLLM in {where} has no {ENTRY_POINT}. Install 0.32 or newer.")
    return python


class VllmServer:
    def __init__(self, config: SamplerConfig, served: VllmModelSpec) -> None:
        self.config, self.served = config, served
        self.url = (config.base_url or "http://localhost").rstrip("/").removesuffix("/v1")
        key = secret(config.api_key_env, "sampler.api_key_env")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.is_local = not config.base_url or is_loopback(httpx.URL(config.base_url).host)
        self.model = NAME
        self.most_stops = USUAL_STOPS if config.base_url else OUR_STOPS
        self.room = self.memory_limits[1]
        """The bytes that it may take of each GPU, from its next start."""
        self._python = None if config.base_url else python_of(config)
        self._process: Child | None = None
        self.socket: str | None = None
        """Where one that is started here listens. Its control routes have no authentication."""
        if config.base_url:
            self._inspect()
        else:
            self._folder = Scratch()  # which only this user can enter
            self.socket = str(self._folder.path / "vllm")

    @property
    def is_ours(self) -> bool:
        return self._python is not None

    @property
    def memory_limits(self) -> tuple[float, float]:
        """The fewest bytes of each GPU that it can work with, and the most that it would take."""
        config, served = self.config, self.served
        fixed = served.weight_bytes / config.gpus + WORKSPACE_BYTES
        if config.cache_gb:
            return fixed + config.cache_gb * 1e9, fixed + config.cache_gb * 1e9
        return fixed + served.max_context * served.token_bytes / config.gpus, math.inf

    @property
    def runs(self) -> bool:
        return not self.is_ours or (self._process is not None and self._process.status is None)

    def start(self, weights: Path) -> None:
        """On a model's folder; with LoRA, on its base."""
        self.stop()
        command = [str(self._python), "-P", "-m", ENTRY_POINT]
        command += [*self._arguments(weights), *self.config.vllm_args, *self._address()]
        self._process = Child(command, env=self._environment())
        deadline = time.monotonic() + START_SECONDS
        while self.runs and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if self._get("/health").is_success:
                    return
            time.sleep(0.5)
        self.stop()
        raise InputError(
            f"vLLM did not start. Check sampler.vllm_args. It said:\n{self.last_words()}"
        )

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
        if self.socket:
            Path(self.socket).unlink(missing_ok=True)

    def last_words(self) -> str:
        lines = self._process.log_tail() if self._process else []
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        return "\n".join(
            f"  {line[-300:]}" for line in list(dict.fromkeys(errors))[:4] or lines[-4:]
        )

    @property
    def _max_rank(self) -> int:
        """The lowest of vLLM's ranks that holds the adapter."""
        rank = self.served.lora_rank
        return next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)

    def _address(self) -> list[str]:
        return ["--uds", str(self.socket)]

    def _arguments(self, weights: Path) -> list[str]:
        served = self.served
        arguments = [
            "--model",
            served.base if served.lora_rank else str(weights),
            "--tokenizer",
            served.base,
        ]
        if served.revision:
            arguments += ["--tokenizer-revision", served.revision]
            if served.lora_rank:
                arguments += ["--revision", served.revision]
        arguments += ["--served-model-name", NAME, "--dtype", served.dtype, *FLAGS]
        arguments += [
            "--max-model-len",
            str(served.max_context),
            "--max-num-seqs",
            str(self.config.max_batch),
        ]
        arguments += [
            "--tensor-parallel-size",
            str(self.config.gpus),
            "--disable-uvicorn-access-log",
        ]
        # It is sent no images, so a multimodal model needs neither its towers nor its processor.
        arguments.append("--language-model-only")
        # Requests have no seeds: on a CPU, one ends the server when its prefill is split. So each
        # server has its own, or all would draw the same numbers.
        arguments += ["--seed", str(secrets.randbits(31))]
        if served.lora_rank:
            arguments += ["--enable-lora", "--max-lora-rank", str(self._max_rank)]
        if HEAD in served.lora_layers:  # or vLLM would ignore the adapter's part for it
            arguments += ["--lora-target-modules", *sorted(served.lora_layers)]
        if served.device.type != "cuda":
            return [*arguments, "--enforce-eager"]
        share = min(self.room / devices.total_memory(served.device), MOST_MEMORY)
        arguments += ["--gpu-memory-utilization", f"{share:.4f}"]
        if self.config.cache_gb:
            arguments += ["--kv-cache-memory-bytes", str(int(self.config.cache_gb * 1e9))]
        if served.sleeps:
            arguments.append("--enable-sleep-mode")
        return arguments

    def _environment(self) -> dict[str, str]:
        cache = str(max(round(self.config.cache_gb or 1), 1))
        defaults = {"VLLM_CPU_KVCACHE_SPACE": cache, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        inherited = {
            k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("RAY_")
        }
        inherited["PATH"] = os.pathsep.join(
            [os.path.dirname(str(self._python)), os.environ.get("PATH", "")]
        )
        if (index := self.served.device.index) and self.config.gpus == 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            inherited["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        if loopback := interface_of(LOOPBACK):
            inherited["GLOO_SOCKET_IFNAME"] = inherited["NCCL_SOCKET_IFNAME"] = loopback
        return defaults | inherited | ENVIRONMENT

    def _inspect(self) -> None:
        """What would make an existing server sample from other weights than it is given."""
        try:
            self.model = self._get("/v1/models").raise_for_status().json()["data"][0]["id"]
            answer = self._get("/server_info?config_format=json")
            about = answer.json() if answer.is_success else {}
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise InputError(
                f"No vLLM server answers at {self.url} ({describe(error).splitlines()[0]}). "
                "Start it, or check sampler.base_url and sampler.api_key_env."
            ) from error
        config, served = about.get("vllm_config", {}), self.served
        model, lora = config.get("model_config", {}), config.get("lora_config") or {}
        untied = (
            "an untied model, as it would keep a tied head (or use LoRA, or no sampler.base_url)"
        )
        needs = {
            "VLLM_SERVER_DEV_MODE=1": not about,
            " ".join(FLAGS): (model.get("logprobs_mode"), model.get("generation_config"))
            != (FLAGS[1], FLAGS[3]),
            f"--max-model-len {served.max_context}": model.get("max_model_len", 1 << 60)
            < served.max_context,
            "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": served.lora_rank and not lora,
            f"--max-lora-rank {self._max_rank}": lora.get("max_lora_rank", 0) < served.lora_rank,
            "--enable-lora-embedding-modules": HEAD in served.lora_layers
            and lora.get("enable_embedding_modules") is False
            and HEAD not in (lora.get("target_modules") or ()),
            untied: served.tied
            and not served.lora_rank
            and not re.search(r"tie_word_embeddings\W+[Ff]alse", str(model)),
        }
        if missing := [need for need, lacking in needs.items() if lacking]:
            raise InputError(
                f"The vLLM server at {self.url} must be started with: {'; '.join(missing)}."
            )

    def _get(self, path: str) -> httpx.Response:
        transport = httpx.HTTPTransport(uds=self.socket) if self.socket else None
        with httpx.Client(transport=transport, trust_env=not self.is_local) as client:
            return client.get(self.url + path, headers=self.headers, timeout=120)
