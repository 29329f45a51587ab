"""These tests run the CUDA back ends: emulated in `make test`, and for real in `make gpu-check`."""

from contextlib import nullcontext
from importlib.util import find_spec

import pytest

if not find_spec("triton"):  # it has no build for macOS
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="module", autouse=True)
def cuda_backends():
    import torch

    from tests.gpu.emulation import cuda_on_cpu
    from tests.tiny import DEVICE

    torch.backends.cudnn.allow_tf32 = False  # an image encoder's convolution would use it
    with cuda_on_cpu() if DEVICE == "cpu" else nullcontext():
        yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def fresh_notices(monkeypatch):
    monkeypatch.setattr("etude.model.cuda.checks._reported", set())
