"""Output formats on a real vLLM server, from the virtual environment that ETUDE_VLLM names."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

import etude
from etude.chat.markup import with_markup
from etude.chat.template import ChatTemplate
from etude.core.engines import Branch, Request
from etude.core.formats import FormatFailed
from etude.model import weights
from etude.model.source import Source
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer
from tests.sampler.test_formats import (
    END,
    SCHEMA,
    TOKENIZER,
    assert_constrained,
    held,
    mixed_requests,
)
from tests.sampler.vllm_servers import VENV, WIDE, OnPort, sample, server_for, spec_for, stream_of
from tests.tiny import load, save_model, stock

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "qwen3", 0, **WIDE)


@pytest.fixture(scope="module")
def server(folder):
    return server_for(spec_for(folder, SamplerReports(top_k=20)), OnPort)


@pytest.fixture(scope="module")
def sampler(server, folder):
    with closing(VllmSampler(server, TOKENIZER.decode, TOKENIZER.to_json)) as made:
        made.update_weights(0, stream_of(folder))
        yield made


def assert_the_learner_agrees(model, request, found):
    tokens = [*request.context, *found.tokens]
    targets = range(len(request.context), len(tokens))
    scores = model([Branch(tokens, targets, masks=found.masks)], 1.0)
    assert found.logprobs == pytest.approx(scores.logprobs.tolist(), abs=1e-3)


def test_replies_are_the_constrained_policys_and_have_its_masks(sampler, server, folder):
    mixed = mixed_requests()
    for (request, words), found in zip(mixed, sample(sampler, *(r for r, _ in mixed)), strict=True):
        assert_constrained(stock(folder), request, found, words)
    (cut,) = sample(sampler, Request([5], held(9, {"stop": ("y",)}, choice=["xy."])))
    assert (TOKENIZER.decode(cut.tokens), cut.finish) == ("xy", "length")
    existing = SamplerConfig(backend="vllm", base_url=server.url)
    assert VllmServer(existing, server.spec).takes_grammars


def test_the_masks_are_the_servers_with_thoughts_calls_and_several_stop_tokens(sampler, folder):
    model, template = load(folder), ChatTemplate(weights.load_tokenizer(Source(str(folder))))
    stops = {"stop_ids": frozenset([END, TOKENIZER.added["<|im_start|>"]])}
    samplings = [held(60, stops, json_schema=SCHEMA), held(9, stops, regex=r"\d{1,3}é?")]
    samplings.append(with_markup(template, held(20, regex="a+"), "", "", has_tools=True))
    samplings.append(with_markup(template, held(20, regex="a+"), "<think>\n", "", False))
    requests = [Request([5, 6, 7], sampling) for sampling in samplings for _ in range(4)]
    for request, found in zip(requests, sample(sampler, *requests), strict=True):
        assert_the_learner_agrees(model, request, found)

    prefilled = with_markup(template, held(regex="a+"), "a", "a", False)
    for sampling in (replace(samplings[-1], thinking_budget=2), prefilled):
        with pytest.raises(FormatFailed, match="cannot go on in mid-format"):
            sample(sampler, Request([5], sampling))


def test_an_update_waits_for_a_reply_that_has_a_format(sampler, folder):
    request = Request([5], held(300, regex="[xy]{200}"))
    with ThreadPoolExecutor() as pool:
        future = pool.submit(sample, sampler, request)
        while not (sampler._control._formats_in_flight or future.done()):
            time.sleep(0.001)
        sampler.update_weights(1)
        (found,) = future.result()
    assert (found.finish, found.versions) == ("stop", [0] * 201)
    assert_the_learner_agrees(load(folder), request, found)


def test_an_asynchronous_run_learns_from_the_policy_that_was_sampled(folder, tmp_path):
    def length(reply):
        assert re.fullmatch("[a-z]{2,30}", reply)
        return len(reply) / 30

    rollout = {"regex": "[a-z]{2,30}", "max_tokens": 40, "max_staleness": 1, "top_k": 8}
    run = etude.train(
        model=str(folder),
        env=length,
        data=[{"prompt": "Hi"}, {"prompt": "Well?"}],
        rollout=rollout | {"tasks_per_step": 2, "group_size": 4},
        sampler={"backend": "vllm", "venv": VENV, "cache_gb": 1},
        optimizer={"lr": 1e-7},
        steps=3,
        out=str(tmp_path / "run"),
    )
    assert [episode["error"] for episode in run.episodes(3)] == [None] * 8
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-3
