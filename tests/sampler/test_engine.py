import math
from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import etude
from etude.core.engines import Request, SamplingParams
from etude.model.backend import Backend
from etude.sampler import cpu
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.sampling import Draw, sample_tokens
from tests import trees
from tests.tiny import FAMILIES, load, plain_scores, stock

pytestmark = pytest.mark.parity

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 1], [5, 6, 7, 1], [3]]


def letters(tokens):
    return "".join(chr(97 + token % 26) for token in tokens)


def engine_of(model, max_context=64, slots=None, **config):
    if model.backend.name == "cuda":  # its fallback is tested here, and the rest in tests/gpu
        model.backend = Backend(model.device)
    if slots:
        config["cache_gb"] = (slots + 0.5) * model.kv_bytes_per_token / 1e9
    return Engine(model, SamplerConfig(**config), max_context, letters)


def run(engine, requests):
    futures = engine.submit(requests)
    while engine.step():
        pass
    return [future.result(timeout=0) for future in futures]


def assert_plain_logprobs(net, request, sample):
    tokens, start = [*request.context, *sample.tokens], len(request.context)
    temperature = request.sampling.temperature or 1.0
    expected = plain_scores(net, tokens, range(start, len(tokens)), temperature)[0]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@cache
def loaded(folder):
    return load(folder), stock(folder)


@cache
def greedy_reply(net, context):
    ids = torch.tensor([context])
    output = net.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
    )
    return output[0, len(context) :].tolist()


@pytest.mark.parametrize("pair_cost", [0, math.inf], ids=["sparse", "blocks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_sampling_equals_generate(tiny, family, pair_cost, monkeypatch):
    monkeypatch.setattr(cpu, "PAIR_COST", pair_cost)
    monkeypatch.setattr(cpu, "INITIAL_CPU_SLOTS", 1)  # so that the cache grows
    model, net = loaded(tiny(family))
    requests = [Request(prompt, SamplingParams(max_tokens=12, temperature=0)) for prompt in PROMPTS]
    for request, sample in zip(requests, run(engine_of(model), requests), strict=True):
        assert sample.tokens == greedy_reply(net, tuple(request.context))
        assert_plain_logprobs(net, request, sample)


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny("gemma3_text"))


@settings(max_examples=20)
@given(trees.sequences(), st.integers(0, 30), st.integers(1, 8))
def test_a_sample_depends_on_its_seed_and_not_on_batch_or_cache(tiny, model, prompts, spare, batch):
    requests = [Request(p, SamplingParams(9, 0.7), seed) for seed, p in enumerate(prompts * 2)]
    longest = max(map(len, prompts)) + 9
    tight = engine_of(model, longest, slots=longest + spare, max_batch=batch)
    roomy = run(engine_of(model, longest), requests)
    for _ in range(2):  # the second time, on whatever the first left in the cache
        for expected, found in zip(roomy, run(tight, requests), strict=True):
            assert found.tokens == expected.tokens
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_identical_continuations_are_computed_once_and_the_cache_lasts_across_turns(model):
    engine, greedy = engine_of(model), SamplingParams(max_tokens=10, temperature=0)
    samples = run(engine, [Request(PROMPTS[0], greedy)] * 8)
    assert engine.tokens_computed == 7 + 9
    run(engine, [Request(PROMPTS[0], greedy)])
    assert engine.tokens_computed == 7 + 9
    run(engine, [Request([*PROMPTS[0], *samples[0].tokens, 1, 2], SamplingParams(max_tokens=1))])
    assert engine.tokens_computed == 7 + 9 + 3


def test_a_request_joins_a_batch_that_is_under_way(model):
    engine = engine_of(model)
    (long,) = engine.submit([Request(PROMPTS[0], SamplingParams(max_tokens=30))])
    engine.step()
    (short,) = engine.submit([Request(PROMPTS[1], SamplingParams(max_tokens=2))])
    engine.step()
    engine.step()
    assert short.done() and not long.done()


def test_a_long_prompt_is_prefilled_over_several_steps(tiny):
    prompts = [[i % 200 for i in range(start, start + 700)] for start in (0, 1, 2)]
    requests = [Request(prompt, SamplingParams(3), seed) for seed, prompt in enumerate(prompts)]
    net = stock(tiny())
    for request, sample in zip(requests, run(engine_of(load(tiny()), 800), requests), strict=True):
        assert_plain_logprobs(net, request, sample)


def test_after_an_update_nothing_of_the_old_weights_is_left(tiny):
    model, net = load(tiny()), stock(tiny())
    engine, request = engine_of(model), Request(PROMPTS[0], SamplingParams(max_tokens=6), seed=1)
    run(engine, [request])
    (under_way,) = engine.submit([Request(PROMPTS[1], SamplingParams(max_tokens=4))])
    engine.step()
    with torch.no_grad():
        for parameter in (*model.parameters(), *net.parameters()):
            parameter *= 1.2
    engine.update_weights(7)
    (sample,) = run(engine, [request])
    assert sample.versions == [7] * 6
    assert_plain_logprobs(net, request, sample)
    crossed = under_way.result()
    assert crossed.versions == [0, 7, 7, 7]
    expected = plain_scores(net, PROMPTS[1] + crossed.tokens, [5, 6, 7])[0]
    assert crossed.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_reply_that_ended_just_before_an_update_stays_as_it_was(model):
    engine = engine_of(model)
    (ended,) = engine.submit([Request(PROMPTS[0], SamplingParams(max_tokens=1))])
    engine.step()
    engine.update_weights(1)
    assert not engine.step() and ended.result().versions == [0]


def test_stop_ids_and_strings_end_a_reply_and_stay_in_it(model):
    engine = engine_of(model)

    def sample(**stops):
        return run(engine, [Request(PROMPTS[0], SamplingParams(max_tokens=12, **stops), seed=3)])[0]

    whole = sample()
    assert whole.finish == "length" and len(whole.tokens) == 12
    by_id = sample(stop_ids=frozenset({999, whole.tokens[4]}))
    assert (by_id.tokens, by_id.finish) == (whole.tokens[:5], "stop")
    by_text = sample(stop=("never", letters(whole.tokens[5:8])))
    assert (by_text.tokens, by_text.finish) == (whole.tokens[:8], "stop")


@pytest.mark.parametrize(
    "shape", [{"temperature": 0.3}, {"top_k": 4}, {"temperature": 0.5, "top_p": 0.3}]
)
def test_tokens_follow_the_distribution_that_transformers_would_sample(tiny, shape):
    ids = torch.tensor([PROMPTS[0]])
    output = stock(tiny()).generate(
        ids,
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        return_dict_in_generate=True,
        **{"top_k": 0, **shape},
    )
    probs = output.scores[0][0].softmax(-1).tolist()
    requests = [Request(PROMPTS[0], SamplingParams(1, **shape), seed) for seed in range(4000)]
    samples = run(engine_of(load(tiny())), requests)
    counts = Counter(sample.tokens[0] for sample in samples)
    for token, p in enumerate(probs):
        assert abs(counts[token] - 4000 * p) <= 4 * math.sqrt(4000 * p) + (2 if p else 0)
    for sample in samples[:50]:
        assert sample.logprobs[0] == pytest.approx(math.log(probs[sample.tokens[0]]), abs=1e-4)


def test_a_token_of_probability_zero_is_never_drawn():
    logits = torch.full((1, 300), -math.inf)
    logits[0, [5, 127, 128, 290]] = 0
    uniforms = [0, 0.24, 0.25, 0.5, 0.76, 1 - 2**-53]
    drawn = sample_tokens(logits, [Draw(0, SamplingParams(), uniform) for uniform in uniforms])
    assert [token for token, _ in drawn] == [5, 5, 127, 128, 290, 290]


def test_a_cancelled_request_gives_up_its_place(model):
    engine = engine_of(model, max_batch=1)
    dropped, kept = engine.submit([Request(prompt, SamplingParams(5)) for prompt in PROMPTS[:2]])
    engine.step()
    dropped.cancel()
    for _ in range(5):
        engine.step()
    assert kept.done()


def test_a_cache_too_small_for_one_context_is_refused(model):
    with pytest.raises(etude.InputError, match="holds 10 tokens"):
        engine_of(model, slots=10)


def test_a_model_that_has_diverged_is_an_error(tiny):
    model = load(tiny())
    model.net.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(etude.RunError, match="not finite"):
        run(engine_of(model), [Request([1, 2], SamplingParams(2))])


def test_after_half_an_update_nothing_is_sampled_until_a_whole_one(tiny):
    engine = engine_of(load(tiny()))
    whole = [(name, weight.clone()) for name, weight in engine.trainable.items()]

    def cut_short():
        yield whole[0][0], torch.zeros_like(whole[0][1])
        raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.update_weights(1, cut_short())
    (future,) = engine.submit([request := Request(PROMPTS[0], SamplingParams(3))])
    engine.update_weights(1)
    assert not engine.step() and not future.done()
    engine.update_weights(2, whole)
    run(engine, [])
    assert future.result(0).versions == [2] * 3
    assert_plain_logprobs(stock(tiny()), request, future.result())
