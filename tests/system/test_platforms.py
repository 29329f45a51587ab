"""What differs on macOS and Windows, with their answers put in place of Linux's."""

import subprocess
import sys

import psutil
import torch

from etude.sampler.config import SamplerConfig
from etude.sampler.vllm import server as vllm_server
from etude.sampler.vllm.spec import VllmModelSpec


def test_vllm_is_given_the_loopback_interface_by_its_own_name(monkeypatch):
    (loopback,) = (
        addresses
        for addresses in psutil.net_if_addrs().values()
        if any(a.address == "127.0.0.1" for a in addresses)
    )
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"en0": [], "lo0": loopback})
    monkeypatch.setattr(vllm_server, "python_of", lambda _: "python")
    served = VllmModelSpec("m", None, "float32", torch.device("cpu"), 8, 8, 0)
    server = vllm_server.VllmServer(SamplerConfig(backend="vllm"), served)
    assert server._environment()["GLOO_SOCKET_IFNAME"] == "lo0"


def test_windows_is_told_to_use_wsl():
    program = "import etude, importlib, sys; sys.platform = 'win32'; importlib.reload(etude)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].endswith("On Windows, install it inside WSL 2.")
