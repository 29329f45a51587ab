"""A step of `speed.py`'s calculator, alone and beside one busy process, for each way of waiting.

python benchmarks/neighbour.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from common import measure, print_row
from speed import WORKLOADS, write_recipe

import etude

WAYS = {
    "Etude's default": {},
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "passive": {"OMP_WAIT_POLICY": "passive"},
}


def step_seconds(environment):
    with tempfile.TemporaryDirectory() as scratch:
        recipe, out = (
            write_recipe(WORKLOADS["calculator"], 4, 0, Path(scratch)),
            Path(scratch, "run"),
        )
        measure("-m", "etude", "train", recipe, "--out", out, **environment)
        return f"{fmean(row['seconds'] for row in etude.Run(out).metrics[1:]):.1f}"


if __name__ == "__main__":
    for i, (name, environment) in enumerate(WAYS.items()):
        row = {"threads wait": name, "alone": step_seconds(environment)}
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                row["beside a busy process"] = step_seconds(environment)
            finally:
                busy.kill()
        print_row(row, header=not i)
