"""The admin's settings: `service.toml` in the data folder, then `key=value` arguments."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from etude.core.settings import Settings
from etude.model.config import ModelConfig
from etude.runs.recipes import merge, parse_overrides, read_table, validate

FILE = "service.toml"
PORT = 8000


class ServiceConfig(Settings):
    models: list[str] = [ModelConfig().name]
    """The models that users may name, each `NAME` or `NAME=SOURCE` for a hub id or a folder."""
    endpoints: list[str] = []
    """The `base_url`s that users may name, each `URL` or `URL=VARIABLE` where that has its key."""
    environments: list[str] = [
        *("calculator", "chat", "choice", "code", "geometry", "gomoku"),
        *("browse", "judged", "math", "parcels", "qa", "scored", "search", "shop"),
    ]
    """The environments that any user may run. Their keys and rows must name no code or path."""
    control_environments: list[str] = [
        *("maintenance", "quadruped", "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0")
    ]
    """The same, for control jobs."""
    cpus: float | None = Field(None, gt=0)
    """Cores to hand out. By default, all."""
    memory_gb: float | None = Field(None, gt=0)
    """Memory to hand out. By default, 90% of what there is."""
    gpus: int | None = Field(None, ge=0)
    """GPUs to hand out. By default, all that `CUDA_VISIBLE_DEVICES` shows."""
    ray: str | None = Field(None, pattern=r"^(auto|\[?[\w.:-]+\]?:\d{1,5})$")
    """A Ray cluster for jobs' engines. The three keys above are then its totals at start-up."""
    vllm_venv: str | None = None
    """The virtual environment for jobs with `sampler.backend = "vllm"`."""
    job_cpus: float = Field(4, gt=0)
    """The cores of a job that does not say, and of a loaded model. At most all there are."""
    job_memory_gb: float = Field(6, gt=0)
    """The same, for memory."""
    worker_memory_gb: float = Field(1, gt=0)
    """The memory that comes with each rollout worker that a job borrows, beside one core."""
    drain_seconds: float = Field(30, ge=0)
    """How long a worker that is handed back may go on, before its episodes begin again."""
    half_life_hours: float = Field(24, gt=0)
    """How fast fair share forgets what a user has had."""
    turn_minutes: float = Field(60, gt=0)
    """After this long, a job gives way to one whose user has had less."""
    stop_seconds: float = Field(300, gt=0)
    """How long a job may take to save and stop, before it is killed."""
    lease_seconds: float = Field(30, gt=0)
    """How long a job waits for a client that plays its episodes, before it pauses."""
    idle_seconds: float = Field(600, gt=0)
    """After this long unused, an adapter goes to disk and a model is unloaded."""
    max_adapters: int = Field(16, ge=1)
    """Adapters in training that a model keeps in memory."""
    max_rank: int = Field(128, ge=1)
    """The highest LoRA rank of an adapter."""
    max_context: int = Field(8192, ge=2)
    """The longest sequence that the APIs take, if the model's own limit is not lower."""
    max_request_tokens: int = Field(2_000_000, ge=1)
    """The most tokens that one request may hold and ask for. Each top log-prob counts as one."""
    max_sequences: int = Field(8192, ge=1)
    """Samples and training requests that one user may have waiting."""
    requests_per_second: float = Field(200, gt=0)
    """Each user's rate limit. Ten seconds' worth may be used at once."""
    body_mb: float = Field(16, gt=0)
    """The largest request."""
    upload_mb: float = Field(1024, gt=0)
    """The largest upload of a job's files, packed or unpacked."""

    @property
    def sources(self) -> dict[str, str]:
        """Each model's hub id or folder, by its name."""
        pairs = (entry.partition("=") for entry in self.models)
        return {name: _anchored(source or name) for name, _, source in pairs}

    @property
    def key_variables(self) -> dict[str, str]:
        """The environment variable that has each endpoint's key, by the endpoint's URL."""
        pairs = (entry.partition("=") for entry in self.endpoints)
        return {url.rstrip("/"): variable for url, _, variable in pairs}


def load_config(data: Path, overrides: Sequence[str] = ()) -> ServiceConfig:
    stored = read_table(data / FILE) if (data / FILE).exists() else {}
    return validate(merge(stored, parse_overrides(overrides, ServiceConfig)), ServiceConfig)


def _anchored(source: str) -> str:
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else source
