"""What the benchmarks share: the public data, and running a command while measuring it."""

import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer it builds

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(10**11),
}
"""Etude does the like for itself. TRL does not, and is faster with it."""


def data_folder():
    folder = Path(os.environ.get("ETUDE_DATA", "no-data")).resolve()
    if not folder.is_dir():
        sys.exit("Set ETUDE_DATA to a folder of the public data sets (see docs/development.md).")
    return folder


def measure(*arguments, **environment):
    """Run Python. Returns its output, its seconds and its peak resident memory in GB."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return output, time.perf_counter() - started, usage.ru_maxrss * unit / 1e9


def print_row(row, header):
    """A line of a Markdown table."""
    if header:
        print(f"| {' | '.join(row)} |\n" + "|---" * len(row) + "|")
    print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
