"""Installed as a user would, away from the checkout. Needs a package index and the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import etude

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_calculator_recipe_trains_for_a_step(tmp_path, source):
    inherited = {k: v for k, v in os.environ.items() if k not in ("HF_HUB_OFFLINE", "PYTHONPATH")}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=inherited, check=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)
    run("venv/bin/etude", "train", "calculator", "steps=1")
    (row,) = etude.Run(tmp_path / "runs" / "calculator").metrics
    assert row["step"] == 1 and row["logprob_gap"] < 1e-3
