"""One GPU's memory is divided with no setting from the user."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu_workloads import config_of
from etude.core.engines import Branch, Datum, Request, SamplingParams
from etude.engines.memory import CacheLimits, divide, share_memory
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.learner.packing import PassResults
from etude.model import lora, parity
from etude.model.cuda import attention, backend, checks
from etude.model.language_model import LanguageModel
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.paged import runner, startup
from tests.tiny import DEVICE

GB = 1e9


def test_in_turns_each_has_nearly_all_and_together_each_has_half():
    learner = (10, 1000)
    assert divide(100, learner, [CacheLimits(1, 1000, sleeps=True)]) == (90, [81])
    assert divide(100, learner, [CacheLimits(1, 1000, sleeps=False)]) == (45, [36])
    assert divide(100, (10, 20), [CacheLimits(1, 1000, sleeps=False)]) == (20, [61])
    assert divide(100, (0, 0), [CacheLimits(1, 1000, sleeps=False)] * 2) == (0, [40.5, 40.5])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99), st.booleans()), max_size=4))
def test_what_is_in_use_at_one_time_fits(wanted):
    caches = [CacheLimits(least, least + more, sleeps) for least, more, sleeps in wanted]
    learner, sizes = divide(100, (10, 60), caches)
    pairs = list(zip(caches, sizes, strict=True))
    assert all(cache.least <= size <= cache.most for cache, size in pairs)
    assert learner >= 10 and sum(sizes) <= 81 + 1e-9
    assert learner + sum(size for cache, size in pairs if not cache.sleeps) <= 90 + 1e-9


class Card(TorchDispatchMode):
    """Counts the bytes that tensors on the meta device would take."""

    def __init__(self):
        super().__init__()
        self.used = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.etude.tree_attention_backward.default:  # for its terms
            with self:
                return attention._backward._init_fn(*arguments)
        output = function(*arguments, **options or {})
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return output

    def _count(self, storage):
        if storage not in self._known:
            self._known.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


@pytest.mark.skipif(DEVICE != "cpu", reason="There the benchmark measures it.")
@pytest.mark.parametrize(
    ("shape", "card_bytes", "in_turns"),
    [
        ("1.7B", 24 * GB, True),
        pytest.param("1.7B", 24 * GB, False, marks=pytest.mark.slow),
        pytest.param("8B", 80 * GB, True, marks=pytest.mark.slow),
        pytest.param("8B", 80 * GB, False, marks=pytest.mark.slow),
    ],
)
def test_lora_at_a_real_size_fits_its_card_with_the_defaults(
    monkeypatch, shape, card_bytes, in_turns
):
    """The real passes, on tensors with no data. Eager layers keep more than compiled ones."""
    card, usable = Card(), card_bytes - 1 * GB  # CUDA's context
    monkeypatch.setattr(backend.devices, "total_memory", lambda device: int(card_bytes))
    monkeypatch.setattr(backend.CudaBackend, "free_memory", lambda self: usable - card.used)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **options: None)
    monkeypatch.setattr(
        checks, "noise", lambda size, dtype, *_: torch.empty(size, dtype=dtype, device="meta")
    )
    for owner, name in (
        (checks, "require_close"),
        (startup, "_check"),
        (startup, "_check_attention"),
        (PassResults, "fetch"),
    ):
        monkeypatch.setattr(owner, name, lambda *arguments, **options: None)
    monkeypatch.setattr(parity, "_close", lambda *_: True)
    with card:
        with torch.device("meta"):
            net = AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16)
        lora.attach(net, 32, 64, None)
        model = LanguageModel(net, backend.CudaBackend(net.device, compiles=False))
        net.set_attn_implementation(parity.IMPLEMENTATION)
        model.shares_prefixes = model.has_linear_head = True
        parity._check_tree(model, parity._probe(100), None, None)
        model.backend.prepare(model, sharded=False)
        assert model.backend.kernels["attention"] == "fused"
        engine = Engine(model, SamplerConfig(), 4096, str, copy_weights=not in_turns)
        learner = LocalLearner(model, Source(shape), LearnerConfig(), OptimizerConfig())
        share_memory([learner], {engine: in_turns})

        engine.submit([Request([i] * 4000, SamplingParams(8)) for i in range(3)])
        with torch.inference_mode():
            engine.scheduler.schedule()
            engine.runner._prefill_chunk()
        assert engine.tokens_computed == runner.PREFILL_TOKENS
        if in_turns:
            engine.sleep()
        tokens = np.random.default_rng(0).integers(0, 150_000, (6, 8, 2048 + 256))
        tokens[:, :, :2048], tokens[:, :, :1536] = tokens[:, :1, :2048], tokens[0, 0, :1536]
        documents, apart = tokens.reshape(48, -1), tokens[:2, :, -256:].reshape(16, -1)
        for rows in (documents, np.tile(apart, 2)):
            data = [Datum([Branch(row, range(len(row) - 255, len(row)))]) for row in rows]
            learner.forward_backward(data, 1.0, lambda scores, _: scores.logprobs.sum())
    print(f"{card.peak / GB:.1f} GB, {learner.token_budget} and {engine.runner.capacity} tokens")
    assert 0.5 * usable < card.peak < 0.95 * usable
    assert learner.token_budget > 1000 and engine.runner.capacity > 10 * 4096
