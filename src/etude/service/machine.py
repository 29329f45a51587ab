"""What there is to hand out, and which GPUs someone else is using."""

import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor

import psutil

from etude.cluster.connection import connected
from etude.core.errors import InputError
from etude.service.config import ServiceConfig
from etude.service.planner import Size
from etude.system.threads import cores

USED_MB = 1024
"""In a container, an outside process shows only by its memory."""


class Machine:
    def __init__(self, config: ServiceConfig) -> None:
        self.gpus = [] if config.ray else _visible_gpus()[: config.gpus]
        """By UUID, since CUDA and nvidia-smi may number them differently."""
        has = Size(cores(), 0.9 * psutil.virtual_memory().total / 1e9, len(self.gpus))
        if config.ray:  # in another process, since Ray leaves threads behind
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                has = pool.submit(_cluster_size, config.ray).result()
        elif (config.gpus or 0) > has.gpus:
            raise InputError(f"gpus = {config.gpus}, but nvidia-smi shows {has.gpus}.")
        gpus = has.gpus if config.gpus is None else config.gpus
        self.capacity = Size(config.cpus or has.cpus, config.memory_gb or has.memory_gb, gpus)
        self.usual = Size(*map(min, self.capacity, (config.job_cpus, config.job_memory_gb, 1)))

    def unused_gpus(self) -> list[str]:
        """One that does not answer counts as used."""
        if not self.gpus:
            return []
        busy = {row[0] for row in _ask("compute-apps=gpu_uuid")}
        memory = {row[0]: row[-1] for row in _ask("gpu=uuid,memory.used")}
        idle = {gpu for gpu, mb in memory.items() if not mb.isdecimal() or int(mb) < USED_MB}
        return [gpu for gpu in self.gpus if gpu in idle - busy]


def _visible_gpus() -> list[str]:
    rows, shown = _ask("gpu=index,uuid"), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = None if shown is None else {name.strip() for name in shown.split(",")}
    return [row[-1] for row in rows if names is None or names.intersection(row)]


def _ask(query: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    try:
        said = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in said.stdout.splitlines() if line]


def _cluster_size(address: str) -> Size:
    with connected(address) as ray:
        has = ray.cluster_resources()
    return Size(has.get("CPU", 0), has.get("memory", 0) / 1e9, has.get("GPU", 0))
