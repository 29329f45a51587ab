"""Against a real vLLM server, from the virtual environment that ETUDE_VLLM names."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

import etude
from etude.core.engines import Request, SamplingParams
from etude.sampler.config import SamplerConfig
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.dev_api import ENTRY_POINT
from etude.sampler.vllm.server import VllmModelSpec, VllmServer
from etude.system.http import LOOPBACK, listen
from tests.cluster import project
from tests.cluster.project import TRAIN, assert_ended, assert_whole, set_up, start_held
from tests.tiny import DEVICE, VOCABULARY, plain_scores, save_model, stock

pytestmark = pytest.mark.vllm

cli = project.cli
VENV = os.environ.get("ETUDE_VLLM", "")
MANAGED = ["sampler.backend=vllm", f"sampler.venv={VENV}"]
WIDE = {"head_dim": 32, "hidden_size": 64, "initializer_range": 0.1}
"""vLLM has no attention for narrower heads."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    untied = [save_model(root / str(seed), "qwen3", seed, **WIDE) for seed in (0, 1)]
    return [*untied, save_model(root / "tied", **WIDE)]


class OnPort(VllmServer):
    """Stands for a server that its user has started."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        with listen() as listener:
            self.port = listener.getsockname()[1]
        self.socket, self.url = None, f"http://{LOOPBACK}:{self.port}"

    def _address(self):
        return ["--host", LOOPBACK, "--port", str(self.port)]


def server_for(folder, kind=VllmServer, **settings):
    spec = VllmModelSpec(
        str(folder),
        None,
        "float32",
        torch.device(DEVICE),
        1024,
        VOCABULARY,
        0,
        sleeps=DEVICE == "cuda",
    )
    return kind(SamplerConfig(backend="vllm", venv=VENV, cache_gb=1, **settings), spec)


def letters(tokens):
    return "".join(chr(97 + token % 26) for token in tokens)


@pytest.fixture(scope="module")
def sampler(models):
    with closing(VllmSampler(server_for(models[0]), letters)) as made:
        yield made


def sample(sampler, *requests):
    return asyncio.run(sampler.sample(requests))


def assert_logprobs_of_its_versions(request, found, nets):
    tokens, start = [*request.context, *found.tokens], len(request.context)
    temperature = request.sampling.temperature or 1.0
    scores = {
        v: plain_scores(net, tokens, range(start, len(tokens)), temperature)[0]
        for v, net in nets.items()
    }
    expected = [scores[version][i].item() for i, version in enumerate(found.versions)]
    assert found.logprobs == pytest.approx(expected, abs=2e-4)


def test_log_probs_are_those_of_the_newest_weights_even_for_a_cached_prompt(sampler, models):
    requests = [Request(range(200), SamplingParams(8, t), seed=3) for t in (0.0, 0.7, 1.0, 1.5)]
    for version, folder in enumerate(models[:2]):
        sampler.update_weights(version, folder)
        sampler.sleep()  # on a GPU it sleeps, and must wake with the same weights
        sampler.update_weights(version)
        for request, found in zip(requests, sample(sampler, *requests), strict=True):
            assert found.versions == [version] * 8 and found.finish == "length"
            assert_logprobs_of_its_versions(request, found, {version: stock(folder)})


def test_a_reply_ends_with_its_stop_token_or_string(sampler, models):
    sampler.update_weights(0, models[0])
    request = Request([5, 6, 7], SamplingParams(12, temperature=0))
    (whole,) = sample(sampler, request)
    text = letters(whole.tokens)
    for stops, end in (
        ({"stop_ids": frozenset(whole.tokens[4:5])}, whole.tokens.index(whole.tokens[4]) + 1),
        ({"stop": (text[2:5],)}, text.index(text[2:5]) + 3),
        ({"stop": (*"123456", text[2:5])}, text.index(text[2:5]) + 3),
    ):
        (cut,) = sample(sampler, replace(request, sampling=replace(request.sampling, **stops)))
        assert (cut.tokens, cut.finish) == (whole.tokens[:end], "stop")


def test_an_update_in_the_middle_of_a_reply_leaves_each_token_its_own_weights(sampler, models):
    sampler.update_weights(0, models[0])
    requests = [Request([5, 6, seed], SamplingParams(1000), seed) for seed in range(4)]
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample, sampler, *requests)
        for version in range(1, 1000):
            time.sleep(0.3)
            if sampling.done():
                break
            sampler.update_weights(version, models[version % 2])
    both = [stock(folder) for folder in models[:2]]
    for request, found in zip(requests, sampling.result(), strict=True):
        assert len(found.tokens) == 1000 and len(set(found.versions)) > 1
        assert_logprobs_of_its_versions(
            request, found, {v: both[v % 2] for v in set(found.versions)}
        )


def servers_under(pid):
    inside = psutil.Process(pid).children(recursive=True)
    return [p for p in inside if p.cmdline()[1:4] == ["-P", "-m", ENTRY_POINT]]


def test_a_server_that_dies_is_started_again_on_the_newest_weights(sampler, models):
    sampler.update_weights(0, models[0])
    sampler.update_weights(1, models[1])
    (server,) = servers_under(os.getpid())
    server.kill()
    (found,) = sample(sampler, request := Request([5, 6, 7], SamplingParams(8)))
    (server,) = servers_under(os.getpid())
    assert not [s for s in server.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
    assert_logprobs_of_its_versions(request, found, {1: stock(models[1])})


def assert_every_update_was_checked(folder):
    rows = assert_whole(folder).metrics
    assert all(row["logprob_gap"] is not None and row["grad_norm"] for row in rows)
    return rows


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["model.lora_rank=4", "rollout.max_staleness=2"],
        ["cluster.placement=disaggregated", "cluster.learners=2", "rollout.max_staleness=2"],
    ],
    ids=" ".join,
)
def test_a_model_with_tied_embeddings_trains(models, tmp_path, cli, settings):
    set_up(tmp_path, models[2])
    cli(*TRAIN, *MANAGED, *settings)
    assert_every_update_was_checked(tmp_path)


@pytest.mark.parametrize("index", [0, 2], ids=["untied", "tied"])
def test_an_adapter_on_the_head_trains(models, tmp_path, cli, index):
    set_up(tmp_path, models[index])
    targets = ["model.lora_rank=4", 'model.lora_targets=["q_proj", "lm_head"]']
    cli(*TRAIN, *MANAGED, *targets, "optimizer.lr=0.01")
    rows = assert_every_update_was_checked(tmp_path)
    assert max(row["logprob_gap"] for row in rows) < (5e-2 if DEVICE == "cuda" else 2e-4)


def test_an_existing_server_is_used_if_it_would_serve_what_it_is_given(models, tmp_path, cli):
    for model, status in ((models[2], 2), (models[0], 0)):
        set_up(tmp_path, model)
        server = server_for(model, OnPort)
        try:
            server.start(model)
            done = cli(
                *TRAIN, "sampler.backend=vllm", f"sampler.base_url={server.url}", status=status
            )
        finally:
            server.stop()
        assert ("must be started with: an untied model" in done.stderr) == bool(status)
    assert_every_update_was_checked(tmp_path)
    gone = cli(
        *TRAIN, "steps=7", "sampler.backend=vllm", f"sampler.base_url={server.url}", status=2
    )
    assert "No vLLM server answers at" in gone.stderr


@pytest.mark.parametrize("address", ["none", "local"])
def test_the_server_is_on_loopback_and_ends_with_its_run(models, tmp_path, address):
    set_up(tmp_path, models[2])
    with start_held(tmp_path, *MANAGED, f"cluster.address={address}") as run:
        children = psutil.Process(run.pid).children(recursive=True)
        sockets = [s for child in children for s in child.net_connections()]
        run.send_signal(signal.SIGKILL)
    assert_ended(children)
    assert {
        end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end
    } == {"127.0.0.1"}


def test_a_missing_vllm_and_a_bad_argument_are_named(models, tmp_path, cli):
    set_up(tmp_path, models[2])
    assert "There is no vLLM in" in cli(*TRAIN, MANAGED[0], "sampler.venv=nowhere", status=2).stderr
    stderr = cli(*TRAIN, *MANAGED, 'sampler.vllm_args=["--no-such"]', status=2).stderr
    assert "vLLM did not start" in stderr and "--no-such" in stderr
    assert not etude.Run(tmp_path / "run").metrics


def test_an_adapter_on_the_head_is_served_and_an_existing_servers_rank_is_checked(models, tmp_path):
    targets = ["q_proj", "lm_head"]
    config = LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    net = get_peft_model(stock(models[0]), config)
    net.save_pretrained(tmp_path, save_embedding_layers=False)
    server = server_for(models[0], OnPort)
    dtype, tolerance = ("float16", 2e-2) if DEVICE == "cuda" else ("float32", 2e-4)
    server.spec = replace(server.spec, dtype=dtype, lora_rank=4, lora_layers=frozenset(targets))
    with closing(VllmSampler(server, letters)) as sampler:
        sampler.update_weights(0, tmp_path)
        (found,) = sample(sampler, Request([5, 6, 7], SamplingParams(8)))
        existing = SamplerConfig(backend="vllm", base_url=server.url)
        assert VllmServer(existing, server.spec).max_stops == 4
        with pytest.raises(etude.InputError, match=r"started with: --max-lora-rank 32\."):
            VllmServer(existing, replace(server.spec, lora_rank=24))
    expected = plain_scores(net, [5, 6, 7, *found.tokens], range(3, 11))[0].tolist()
    assert found.logprobs == pytest.approx(expected, abs=tolerance)
