"""What `make gpu-check` selects, and what its report says of what it could not run."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("ETUDE_TEST_DEVICE", "cpu")
    return importlib.import_module("gpu_check")


def test_the_report_names_what_was_left_out(gpu_check, tmp_path):
    report = gpu_check.Report(tmp_path / "report.md")
    gpu_check.check_transfer(report, None)
    gpu_check.check_go2(report, tmp_path, "cuda")
    program = "import os; print('SKIPPED [1] a.py:3: needs', os.environ['NEED'])"
    report.finish(report.start("Tests", "-c", program, NEED="peft"), 60)
    text = report.path.read_text()
    assert "FP8 on vLLM | NOT RUN: there is no vLLM" in text
    assert "Go2 in Genesis | NOT RUN: there is no simulator" in text
    assert "## Skipped tests\n\n- [1] a.py:3: needs peft" in text


@pytest.mark.parametrize(
    ("fault", "fails"),
    [({}, False), ({"agent/gap": 0.03}, True), ({"rounding/learner": 0.03}, True)],
)
def test_an_engine_or_a_gap_beyond_rounding_fails(gpu_check, tmp_path, fault, fails):
    report = gpu_check.Report(tmp_path / "report.md")
    report.figures = {"rounding/transformers": 0.0235, "rounding/sampler": 0.019}
    report.figures |= {"rounding/learner": 0.019, "maths/gap": 0.0205} | fault
    assert report.is_inexact() == fails


@pytest.mark.slow
def test_it_selects_what_needs_one_gpu_and_nothing_that_needs_ray(gpu_check):
    def selected(marks, tests):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", marks, *tests]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    found = selected(gpu_check.MARKS, gpu_check.TESTS)
    assert "test_a_sampler_in_another_process" not in found
    assert "test_the_learner_uses_the_experts_that_the_sampler_chose" in found
    for family in ("lfm2", "qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid"):
        assert f"test_log_probs_entropy_and_gradients_on_random_trees[{family}]" in found
    assert selected("vllm", gpu_check.VLLM_TESTS).count("::") == 4
