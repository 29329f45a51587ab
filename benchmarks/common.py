"""What the benchmarks share: the public data, and running a command while measuring it."""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
