import os
import subprocess
import sys

import pytest
import torch

from etude.model.cpu import layers
from etude.model.cpu.layers import CACHED_KERNELS

DECODE = """
import sys, torch
from etude.model import weights
from etude.model.cpu import layers
from etude.model.config import ModelConfig
from etude.model.source import Source

model = weights.load_model(Source.find(sys.argv[1]), ModelConfig(name=sys.argv[1], device="cpu"))
layer = layers.pack_for_decoding(model, {})[0]
with torch.no_grad():
    for rows in map(int, sys.argv[2:]):
        layer(torch.zeros(rows, layer.in_features))
"""


@pytest.mark.skipif(not layers.packing_works(torch.float32), reason="This torch has no oneDNN.")
def test_the_code_for_an_old_shape_is_let_go_and_that_for_a_recent_one_kept(tiny):
    old, recent = 5, CACHED_KERNELS + 10
    rows = [*range(old, recent + 5), old, recent]
    own = {key: value for key, value in os.environ.items() if "CACHE_CAPACITY" not in key}
    log = subprocess.check_output(
        [sys.executable, "-c", DECODE, tiny(), *map(str, rows)],
        env=own | {"ONEDNN_VERBOSE": "profile_create"},
        text=True,
    )
    compiled = [line for line in log.splitlines() if "cache_miss" in line]
    assert sum(f",mb{old}ic" in line for line in compiled) == 2
    assert sum(f",mb{recent}ic" in line for line in compiled) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_weights_are_packed_unless_the_copy_would_crowd_the_machine(dtype, monkeypatch):
    if not layers.packing_works(dtype):
        pytest.skip("This CPU cannot pack that dtype.")
    net = torch.nn.Sequential(torch.nn.Linear(32, 48)).to(dtype)
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected, size = net(x), 33 * 48 * dtype.itemsize
    monkeypatch.setattr(layers, "total_memory", lambda _: 5 * size)
    assert layers.pack_for_decoding(net, {}) == []
    monkeypatch.setattr(layers, "total_memory", lambda _: 7 * size)
    assert layers.pack_for_decoding(net, {}) == [net[0]]
    torch.testing.assert_close(net(x), expected, atol=0.02, rtol=0)
