"""The resources that the service can allocate, and which GPUs another process is using."""

import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor

import psutil

from etude.cluster.connection import connected
from etude.core.errors import InputError
from etude.service.config import ServiceConfig
from etude.service.planner import Resources
from etude.system.threads import cores

BUSY_MB = 1024
"""A GPU with this much memory in use is busy: in a container, other processes show no other way."""


class Machine:
    def __init__(self, config: ServiceConfig) -> None:
        self.gpus = [] if config.ray else _visible_gpus()[: config.gpus]
        """The GPUs' UUIDs, since CUDA and nvidia-smi may number them differently."""
        found = Resources(cores(), 0.9 * psutil.virtual_memory().total / 1e9, len(self.gpus))
        if config.ray:  # Ask in another process, since Ray leaves threads behind.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(_cluster_resources, config.ray).result()
        elif (config.gpus or 0) > found.gpus:
            raise InputError(f"gpus = {config.gpus}, but nvidia-smi shows {found.gpus}.")
        self.capacity = Resources(
            config.cpus or found.cpus,
            config.memory_gb or found.memory_gb,
            found.gpus if config.gpus is None else config.gpus,
        )
        self.per_job = self.capacity.capped(Resources(config.job_cpus, config.job_memory_gb, 1))
        """What a job gets if it does not say."""

    def unused_gpus(self) -> list[str]:
        """The GPUs that no process is using. One that does not answer counts as used."""
        if not self.gpus:
            return []
        busy = {row[0] for row in _nvidia_smi("compute-apps=gpu_uuid")}
        memory = {row[0]: row[-1] for row in _nvidia_smi("gpu=uuid,memory.used")}
        idle = {gpu for gpu, mb in memory.items() if not mb.isdecimal() or int(mb) < BUSY_MB}
        return [gpu for gpu in self.gpus if gpu in idle - busy]


def _visible_gpus() -> list[str]:
    rows = _nvidia_smi("gpu=index,uuid")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = {name.strip() for name in visible.split(",")}
        rows = [row for row in rows if names.intersection(row)]
    return [row[-1] for row in rows]


def _nvidia_smi(query: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if line]


def _cluster_resources(address: str) -> Resources:
    with connected(address) as ray:
        totals = ray.cluster_resources()
    return Resources(totals.get("CPU", 0), totals.get("memory", 0) / 1e9, totals.get("GPU", 0))
