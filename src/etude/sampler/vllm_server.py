"""A vLLM server: one that is started here on loopback, or one that is already there."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from etude.core.children import tethered
from etude.core.errors import InputError, describe
from etude.core.network import LOOPBACK, is_loopback, listen, secret
from etude.sampler.config import SamplerConfig

NAME = "etude"
START_SECONDS = 1800.0
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
SHARED_MEMORY, OWN_MEMORY = 0.4, 0.85
FLAGS = ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
"""Log-probs after temperature, and none of the model's own sampling defaults."""
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # Without these it reports usage, and finds its address by aiming at a public DNS server.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Served:
    base: str
    revision: str | None
    dtype: str
    device: torch.device
    max_context: int
    vocabulary: int
    lora_rank: int
    beside_learner: bool = False
    sleeps: bool = False
    tied: bool = False


def python_of(config: SamplerConfig) -> str:
    """Raises if it has no vLLM."""
    python = str(Path(config.venv) / "bin" / "python") if config.venv else sys.executable
    check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if (
        not os.path.exists(python)
        or subprocess.run([python, "-P", "-c", check], timeout=60).returncode
    ):
        raise InputError(
            f"There is no vLLM in {config.venv or sys.prefix}. It needs a torch of its own, so run "
            "`python -m venv vllm-env && vllm-env/bin/pip install vllm`, and set "
            "sampler.venv=vllm-env."
        )
    return python


class VllmServer:
    def __init__(self, config: SamplerConfig, served: Served) -> None:
        self.config, self.served = config, served
        self.url = (config.base_url or "").rstrip("/").removesuffix("/v1")
        key = secret(config.api_key_env, "sampler.api_key_env")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.is_local = not config.base_url or is_loopback(httpx.URL(config.base_url).host)
        self.model = NAME
        self._python = None if config.base_url else python_of(config)
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        if config.base_url:
            self._inspect()

    @property
    def is_ours(self) -> bool:
        return self._python is not None

    @property
    def runs(self) -> bool:
        return not self.is_ours or (self._process is not None and self._process.poll() is None)

    def start(self, weights: Path) -> None:
        """On a model's folder; with LoRA, on its base."""
        self.stop()
        with listen() as listener:
            port = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        command = [str(self._python), "-P", "-m", "vllm.entrypoints.openai.api_server"]
        command += [
            *self._arguments(weights),
            *self.config.vllm_args,
            "--host",
            LOOPBACK,
            "--port",
            str(port),
        ]
        self._process = subprocess.Popen(
            tethered(command),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=self._environment(),
            process_group=0,
        )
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
        if (process := self._process) is not None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._process = None

    def last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        lines = (
            os.pread(self._log.fileno(), 1 << 16, max(size - (1 << 16), 0))
            .decode(errors="replace")
            .splitlines()
        )
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        return "\n".join(
            f"  {line[-300:]}" for line in list(dict.fromkeys(errors))[:4] or lines[-4:]
        )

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
            arguments += ["--revision", served.revision] * bool(served.lora_rank)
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
        # Requests have no seeds: on a CPU, one ends the server when its prefill is split. So each
        # server has its own, or all would draw the same numbers.
        arguments += ["--seed", str(secrets.randbits(31))]
        if served.lora_rank:
            rank = next((rank for rank in LORA_RANKS if rank >= served.lora_rank), served.lora_rank)
            arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
        if served.device.type != "cuda":
            return [*arguments, "--enforce-eager"]
        share = SHARED_MEMORY if served.beside_learner else OWN_MEMORY
        return [
            *arguments,
            "--gpu-memory-utilization",
            str(share),
            *["--enable-sleep-mode"] * served.sleeps,
        ]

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
        model = config.get("model_config", {})
        untied = (
            "an untied model, as it would keep a tied head (or use LoRA, or no sampler.base_url)"
        )
        needs = {
            "VLLM_SERVER_DEV_MODE=1": not about,
            " ".join(FLAGS): (model.get("logprobs_mode"), model.get("generation_config"))
            != (FLAGS[1], FLAGS[3]),
            f"--max-model-len {served.max_context}": model.get("max_model_len", 1 << 60)
            < served.max_context,
            "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": served.lora_rank
            and not config.get("lora_config"),
            untied: served.tied
            and not served.lora_rank
            and not re.search(r"tie_word_embeddings\W+[Ff]alse", str(model)),
        }
        if missing := [need for need, lacking in needs.items() if lacking]:
            raise InputError(
                f"The vLLM server at {self.url} must be started with: {'; '.join(missing)}."
            )

    def _get(self, path: str) -> httpx.Response:
        return httpx.get(
            self.url + path, headers=self.headers, timeout=120, trust_env=not self.is_local
        )
