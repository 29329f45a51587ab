"""Engines on the CUDA back ends, built once for all the tests that can share them."""

from functools import cache

import torch

from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from tests.sampler.test_engine import letters
from tests.tiny import DEVICE, load

FUSED_DTYPE = "float32" if DEVICE == "cpu" else "bfloat16"
"""What the learner's fused attention is tested in. The real FlashAttention has no float32."""
EXACT = FUSED_DTYPE == "float32"
MAX_CONTEXT = 64


def new_engine(model, max_batch=3, **settings):
    engine = Engine(model, SamplerConfig(max_batch=max_batch), MAX_CONTEXT, letters, **settings)
    assert engine.runner.kernels["sampler"] == "paged"
    return engine


@cache
def _engine(folder, max_batch):
    return new_engine(load(folder, compile=False), max_batch)


def shared_engine(folder, slots=1024, max_batch=3):
    """With an empty cache of this many slots, and eager layers."""
    engine = _engine(folder, max_batch).sibling()
    engine.runner.capacity = slots
    return engine


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
