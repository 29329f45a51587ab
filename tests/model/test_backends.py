"""The device chooses a back end, and what is tuned for one stays behind it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import etude

SOURCE = Path(etude.__file__).parent
ASKS = re.compile(r"\.is_(cpu|cuda|mps)\b|\.type [!=]= \"|torch\.cuda\.|etude\.model\.(cpu|cuda)\b")
BACK_ENDS = (
    *("model/backends.py", "model/cpu/", "model/cuda/", "optim/devices.py"),
    *("optim/graphs.py", "sampler/cpu.py", "sampler/paged/", "sampler/vllm/"),
)


def test_no_module_outside_a_back_end_asks_which_device_it_is_on():
    packages = ("model", "sampler", "learner", "optim", "engines", "training", "service/models")
    paths = [path for package in packages for path in (SOURCE / package).rglob("*.py")]
    asking = [str(path.relative_to(SOURCE)) for path in paths if ASKS.search(path.read_text())]
    assert asking and [name for name in asking if not name.startswith(BACK_ENDS)] == []


NEIGHBOUR = """
import time, psutil, torch
from etude.model.backends import backend_for
from etude.model.cpu import threads

def spare_threads(wanted):
    while psutil.Process().num_threads() - idle != wanted:  # the test's limit ends a vain wait
        time.sleep(0.01)

others, cpus = 0, len(psutil.Process().cpu_affinity())
threads._cores_used_by_others = lambda cpus: time.sleep(0.01) or others
torch.set_num_threads(2)
x = torch.randn(500, 500)
before, backend = (x @ x).sum(), backend_for(torch.device("cpu"))
idle = psutil.Process().num_threads()
others = cpus
spare_threads(cpus + 1)
assert (x @ x).sum() == before and torch.get_num_threads() == 2
others = 0
spare_threads(0)
del backend
spare_threads(-1)
"""


@pytest.mark.skipif(not psutil.LINUX, reason="Only GNU OpenMP is held back.")
def test_a_spare_team_sleeps_only_while_a_neighbour_is_busy():
    own = {k: v for k, v in os.environ.items() if k not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    assert subprocess.run([sys.executable, "-c", NEIGHBOUR], env=own, timeout=120).returncode == 0


@pytest.mark.skipif(not psutil.LINUX, reason="Only GNU OpenMP is held back.")
def test_a_busy_process_is_seen():
    from etude.model.cpu import threads

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            cpus = os.sched_getaffinity(0)
            assert any(threads._cores_used_by_others(cpus) > threads.BUSY_CORES for _ in range(20))
        finally:
            busy.kill()
