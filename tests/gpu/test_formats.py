"""Output formats and thinking budgets across the CUDA sampler's bursts, and in the fused head."""

import pytest
import torch

from etude.core.engines import Branch, Request, SamplingParams
from etude.sampler.guide import Grammars
from etude.sampler.paged import decoder
from tests.gpu.models import shared_engine
from tests.sampler.test_engine import assert_plain_logprobs, run
from tests.sampler.test_formats import (
    QWEN,
    TOKENIZER,
    WORDS,
    assert_constrained,
    budgeted,
    engine_of,
    mixed_requests,
    thinker,
)
from tests.tiny import DEVICE, VOCABULARY, load, stock

pytestmark = pytest.mark.xdist_group("paged") if DEVICE == "cpu" else []  # they share engines


@pytest.fixture
def paged(tiny, monkeypatch):
    def with_tokenizer(tokenizer):
        engine = shared_engine(tiny("qwen3"))
        grammars = Grammars(tokenizer.to_json, VOCABULARY, tokenizer.decode)
        monkeypatch.setattr(engine, "grammars", grammars)
        return engine

    monkeypatch.setattr(decoder, "BURST", 3)
    return with_tokenizer


def test_held_and_free_replies_share_a_graph_and_the_fused_head_agrees(tiny, paged):
    net, engine, mixed = stock(tiny("qwen3")), paged(TOKENIZER), mixed_requests()[:3]
    free = Request([5, 6, 7], SamplingParams(4))
    unheld, *samples = run(engine, [free, *(request for request, _ in mixed)])
    assert engine.runner.kernels["decode"] == "graphs"
    assert_plain_logprobs(net, free, unheld)
    for (request, words), sample in zip(mixed, samples, strict=True):
        assert_constrained(net, request, sample, words)

    tokens = [5, 6, 7, *samples[0].tokens]
    model = load(tiny("qwen3"), compile=False)
    scores = model([Branch(tokens, range(3, len(tokens)), masks=samples[0].masks)], 1.0)
    assert model.backend.kernels["head"] == "fused"
    assert scores.logprobs.tolist() == pytest.approx(samples[0].logprobs, abs=1e-4)
    (scores.logprobs.sum() + scores.entropy.sum()).backward()
    gradient = model.head.weight.grad
    assert gradient.isfinite().all() and not gradient[TOKENIZER.encode("z")].any()


@pytest.mark.slow
@pytest.mark.on_gpu
def test_a_budget_that_runs_out_within_a_burst_forces_what_the_plain_sampler_does(tiny, paged):
    template = thinker("qwen3", QWEN)
    samplings = [budgeted(template, "<think>", 4, choice=WORDS), budgeted(template, "<think>", 5)]
    requests = [Request([5, 6], sampling, 1) for sampling in samplings]
    expected = run(engine_of(tiny("qwen3"), template.tokenizer), requests)
    for found, plain in zip(run(paged(template.tokenizer), requests), expected, strict=True):
        assert found.forced and (found.tokens, found.forced) == (plain.tokens, plain.forced)
        assert found.masks == plain.masks
        torch.testing.assert_close(found.logprobs, plain.logprobs, atol=1e-4, rtol=0)
