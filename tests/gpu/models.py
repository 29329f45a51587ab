"""Engines on the CUDA back ends, built once for all the tests that can share them."""

from functools import cache

import pytest
import torch

from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.paged import startup
from tests.sampler.test_engine import letters
from tests.tiny import DEVICE, load

FUSED_DTYPE = "float32" if DEVICE == "cpu" else "bfloat16"
"""What the learner's fused attention is tested in. A GPU uses it only in bfloat16."""
EXACT = FUSED_DTYPE == "float32"
MAX_CONTEXT = 64


def new_engine(model, max_batch=3, **settings):
    engine = Engine(model, SamplerConfig(max_batch=max_batch), MAX_CONTEXT, letters, **settings)
    assert engine.runner.kernels["sampler"] == "paged"
    return engine


def unchecked_engine(model, **settings):
    """For a family whose start-up checks another test passes: the interpreter takes long over them.

    Its graphs are then captured at their first use.
    """
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setattr(startup, "_check", lambda *_: None)
            patch.setattr(startup, "_check_attention", lambda *_: None)
        return new_engine(model, **settings)


@cache
def _engine(folder):
    build = unchecked_engine if folder.name == "qwen3" else new_engine  # test_training.py checks it
    return build(load(folder, compile=False))


def shared_engine(folder, slots=1024):
    """With an empty cache of this many slots, eager layers, and the graphs that it has so far."""
    engine = _engine(folder)
    engine.runner.capacity, engine.runner.tokens_computed = slots, 0
    engine.runner.decoder.uses_graphs = True
    engine.drop_cache()
    engine.runner._cache.table.zero_()
    return engine


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
