"""Installed as a user would, away from the checkout. Needs a package index and the real model."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import etude
from tests.envs.test_packages import publish

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_calculator_and_a_new_package_each_train_for_a_step(tmp_path, source):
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

    run("venv/bin/etude", "env", "new", "number-games")
    publish(tmp_path / "number-games", tmp_path / "index", "0.1.0")
    shutil.rmtree(tmp_path / "number-games")
    index = f"--index-url={(tmp_path / 'index').as_uri()}"
    run("venv/bin/etude", "env", "install", index, "number-games==0.1.0")
    run("venv/bin/etude", "train", "number-games", "steps=1")
    (row,) = etude.Run(tmp_path / "runs" / "number-games").metrics
    assert row["grad_norm"] > 0 and row["unscored"] == 0
