"""Against a real vLLM server, from the virtual environment that ETUDE_VLLM names."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

import etude
from etude.core.engines import Request, SamplingParams
from etude.core.formats import ReplyMarkup, Tag
from etude.sampler import buckets
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.transfer import TransferUnavailable
from tests.cluster import project
from tests.cluster.project import TRAIN, assert_ended, assert_whole, set_up, start_held
from tests.sampler.vllm_servers import (
    VENV,
    WIDE,
    OnPort,
    assert_logprobs_of_its_versions,
    letters,
    sample,
    server_for,
    servers_under,
    spec_for,
    stream_of,
)
from tests.tiny import DEVICE, plain_scores, save_model, stock

pytestmark = pytest.mark.vllm

cli = project.cli
MANAGED = ["sampler.backend=vllm", f"sampler.venv={VENV}"]
SHORT = Request([5, 6, 7], SamplingParams(8))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    untied = [save_model(root / str(seed), "qwen3", seed, **WIDE) for seed in (0, 1)]
    return [*untied, save_model(root / "tied", **WIDE)]


@pytest.fixture(scope="module")
def streams(models):
    return [stream_of(folder) for folder in models[:2]]


@pytest.fixture(scope="module")
def sampler(models):
    """Its buckets are small: the embeddings take several, and fused tensors come in two."""
    server = server_for(spec_for(models[0], SamplerReports(top_k=20)))
    with pytest.MonkeyPatch.context() as patch, closing(VllmSampler(server, letters)) as made:
        patch.setattr(buckets, "BUCKET_BYTES", 40_000)
        yield made


def test_log_probs_are_those_of_the_newest_weights_even_for_a_cached_prompt(
    sampler, models, streams, caplog
):
    requests = [Request(range(200), SamplingParams(8, t), seed=3) for t in (0.0, 0.7, 1.0, 1.5)]
    for version, folder in enumerate(models[:2]):
        sampler.update_weights(version, streams[version])
        sampler.sleep()  # on a GPU it sleeps, and must wake with the same weights
        sampler.update_weights(version)
        for request, found in zip(requests, sample(sampler, *requests), strict=True):
            assert found.versions == [version] * 8 and found.finish == "length"
            assert_logprobs_of_its_versions(request, found, {version: stock(folder)})
    assert "through host memory" not in caplog.text  # on a GPU, CUDA IPC has worked


def test_a_thinking_budget_is_kept(sampler, models, streams):
    sampler.update_weights(0, streams[0])
    markup = ReplyMarkup(Tag("<t>"), closing=Tag("</t>"), forced=(8, 9), begun=Tag("<t>"))
    sampling = SamplingParams(8, thinking_budget=3, markup=markup)
    (found,) = sample(sampler, Request([5, 6, 7], sampling))
    assert (found.forced, found.tokens[3:5], found.versions) == ((3, 5), [8, 9], [0] * 8)
    expected = plain_scores(stock(models[0]), [5, 6, 7, *found.tokens], range(3, 11))[0].tolist()
    assert found.logprobs == pytest.approx([*expected[:3], 0, 0, *expected[5:]], abs=1e-3)


def test_a_reply_ends_with_its_stop_token_or_string(sampler, streams):
    sampler.update_weights(0, streams[0])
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


def test_an_update_in_the_middle_of_a_reply_leaves_each_token_its_own_weights(
    sampler, models, streams
):
    sampler.update_weights(0, streams[0])
    requests = [Request([5, 6, seed], SamplingParams(1000), seed) for seed in range(4)]
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample, sampler, *requests)
        for version in range(1, 1000):
            time.sleep(0.3)
            if sampling.done():
                break
            sampler.update_weights(version, streams[version % 2])
    both = [stock(folder) for folder in models[:2]]
    for request, found in zip(requests, sampling.result(), strict=True):
        assert len(found.tokens) == 1000 and len(set(found.versions)) > 1
        assert_logprobs_of_its_versions(
            request, found, {v: both[v % 2] for v in set(found.versions)}
        )


def test_candidates_are_the_tokens_that_top_k_and_top_p_left(sampler, models, streams):
    sampler.update_weights(0, streams[0])
    net = stock(models[0])
    for top_p in (1.0, 0.5):
        asked = SamplingParams(6, 0.8, 20, top_p, reports_candidates=True)
        (found,) = sample(sampler, Request([5, 6, 7], asked))
        logits = net(torch.tensor([[5, 6, 7, *found.tokens]])).logits[0, 2:-1] / 0.8
        places = zip(logits, found.tokens, found.candidates, found.logprobs, strict=True)
        for row, token, kept, logprob in places:
            top = row.topk(20)
            shares = top.values.softmax(0)
            assert sorted(kept) == sorted(top.indices[shares.cumsum(0) - shares < top_p].tolist())
            expected = row[token] - row[kept].logsumexp(0)
            assert logprob == pytest.approx(expected.item(), abs=2e-4)
    with pytest.raises(etude.InputError, match="reports no routes"):
        sample(sampler, Request([5], SamplingParams(2, reports_routes=True)))


def test_nothing_is_sampled_after_an_update_that_broke_off(sampler, models, streams):
    def broken():  # between the keys and the values, which vLLM fuses
        yield from streams[1][:4]
        raise RuntimeError("a rank is gone")

    sampler.update_weights(0, streams[0])
    with pytest.raises(RuntimeError, match="a rank is gone"):
        sampler.update_weights(1, broken())
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample, sampler, SHORT)
        sampler.update_weights(1)
        time.sleep(1)
        assert sampler.needs_weights and not sampling.done()
        sampler.update_weights(2, streams[0])
    assert_logprobs_of_its_versions(SHORT, sampling.result()[0], {2: stock(models[0])})


def test_a_server_that_dies_is_started_again_and_waits_for_weights(sampler, models, streams):
    sampler.update_weights(0, streams[0])
    (server,) = servers_under(os.getpid())

    def killing():
        for i, item in enumerate(streams[1]):
            if i == 9:
                server.kill()
            yield item

    sampler.update_weights(1, stream := killing())
    assert next(stream, None) is None  # other ranks would be waiting in it
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample, sampler, SHORT)
        time.sleep(1)
        while not sampler.needs_weights:
            sampler.step()
            time.sleep(0.2)
        assert not sampling.done()
        sampler.update_weights(1, streams[1])
    (server,) = servers_under(os.getpid())
    assert not [s for s in server.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
    assert_logprobs_of_its_versions(SHORT, sampling.result()[0], {1: stock(models[1])})


def test_a_first_stream_that_lacks_a_tensor_gives_way_to_files(models, streams):
    with closing(VllmSampler(server_for(spec_for(models[0])), letters)) as sampler:
        with pytest.raises(TransferUnavailable, match=r"did not load.*1\.self_attn\.o_proj"):
            sampler.update_weights(0, [w for w in streams[0] if "1.self_attn.o_" not in w[0]])
        for version, folder in enumerate(models[:2]):
            sampler.update_weights(version, folder)
            (found,) = sample(sampler, SHORT)
            assert_logprobs_of_its_versions(SHORT, found, {version: stock(folder)})


def assert_every_update_was_checked(folder):
    rows = assert_whole(folder).metrics
    assert all(row["logprob_gap"] is not None and row["grad_norm"] for row in rows)
    return rows


ASYNC = "rollout.max_staleness=2"
APART = ["cluster.placement=disaggregated", "cluster.learners=2", "cluster.samplers=2", ASYNC]


@pytest.mark.parametrize(
    "settings", [[], [ASYNC, "cluster.learners=2", "cluster.samplers=1"], APART], ids=" ".join
)
def test_a_run_streams_its_weights_and_outlives_a_server(models, tmp_path, settings):
    """The model's embeddings are tied. Everything listens on loopback only."""
    set_up(tmp_path, models[2])
    with start_held(tmp_path, *MANAGED, *settings) as run:
        assert not list((tmp_path / "run").glob(".transfer*"))
        children = psutil.Process(run.pid).children(recursive=True)
        sockets = [s for child in children for s in child.net_connections()]
        servers_under(run.pid)[0].kill()
        (tmp_path / "go").touch()
        stderr = run.communicate()[1]
    assert "It is started again" in stderr, stderr
    assert "from files" not in stderr and "through host memory" not in stderr, stderr
    assert all(row["transfer_bytes"] for row in assert_every_update_was_checked(tmp_path)[1:])
    ends = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert ends <= {"127.0.0.1"}
    assert_ended(children)


@pytest.mark.parametrize("settings", [[ASYNC], APART[:2]], ids=" ".join)
def test_an_adapter_goes_alone(models, tmp_path, cli, settings):
    set_up(tmp_path, models[2])
    cli(*TRAIN, *MANAGED, "model.lora_rank=4", "model.lora_alpha=12", *settings)
    adapter = next((tmp_path / "run").rglob("adapter_model.safetensors")).stat().st_size
    rows = assert_every_update_was_checked(tmp_path)
    assert all(adapter / 2 < row["transfer_bytes"] < adapter for row in rows[1:])


def test_a_run_samples_in_fp8_with_top_p(models, tmp_path, cli):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    set_up(tmp_path, models[2])
    settings = ["sampler.quantization=fp8", "model.dtype=bfloat16", "rollout.top_p=0.5"]
    cli(*TRAIN, *MANAGED, *settings, "steps=3", "optimizer.lr=1e-3")
    gaps = [row["logprob_gap"] for row in etude.Run(tmp_path / "run").metrics]
    assert len(gaps) == 3 and 0.01 < min(gaps) <= max(gaps) < 0.2  # over all tokens it would be 0.7


@pytest.mark.parametrize("index", [0, 2], ids=["untied", "tied"])
def test_an_adapter_on_the_head_trains(models, tmp_path, cli, index):
    set_up(tmp_path, models[index])
    targets = ["model.lora_rank=4", 'model.lora_targets=["q_proj", "lm_head"]']
    cli(*TRAIN, *MANAGED, *targets, "optimizer.lr=0.01")
    rows = assert_every_update_was_checked(tmp_path)
    assert max(row["logprob_gap"] for row in rows) < (5e-2 if DEVICE == "cuda" else 2e-4)


def test_an_existing_server_that_cannot_be_streamed_to_takes_files(models, tmp_path, cli):
    set_up(tmp_path, models[0])
    server = server_for(spec_for(models[0]), OnPort)
    existing = ["sampler.backend=vllm", f"sampler.base_url={server.url}"]
    try:
        server.start(models[1])
        for settings in ([], ["cluster.placement=disaggregated", "cluster.samplers=1"]):
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            stderr = cli(*TRAIN, *existing, *settings).stderr
            assert stderr.count("from files, since they cannot be streamed: the server was") == 1
            assert_every_update_was_checked(tmp_path)
    finally:
        server.stop()
    assert "No vLLM server answers at" in cli(*TRAIN, "steps=7", *existing, status=2).stderr


def test_an_existing_server_that_would_keep_a_tied_head_is_refused(models):
    server = server_for(spec_for(models[2]), OnPort)
    try:
        server.start(models[2])
        with pytest.raises(etude.InputError, match="must be started with: an untied model"):
            VllmServer(SamplerConfig(backend="vllm", base_url=server.url), server.spec)
    finally:
        server.stop()


@pytest.mark.parametrize("address", ["none", "local"])
def test_the_server_ends_with_a_run_that_is_killed(models, tmp_path, address):
    set_up(tmp_path, models[2])
    with start_held(tmp_path, *MANAGED, f"cluster.address={address}") as run:
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGKILL)
    assert_ended(children)


def test_a_missing_vllm_and_a_bad_argument_are_named(models, tmp_path, cli):
    set_up(tmp_path, models[2])
    assert "There is no vLLM in" in cli(*TRAIN, MANAGED[0], "sampler.venv=nowhere", status=2).stderr
    stderr = cli(*TRAIN, *MANAGED, 'sampler.vllm_args=["--no-such"]', status=2).stderr
    assert "vLLM did not start" in stderr and "--no-such" in stderr and "from files" not in stderr
    assert not etude.Run(tmp_path / "run").metrics


def test_an_adapter_on_the_head_is_served_and_an_existing_servers_rank_is_checked(models, tmp_path):
    peft, targets = pytest.importorskip("peft"), ["q_proj", "lm_head"]
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    net = peft.get_peft_model(stock(models[0]), config)
    net.save_pretrained(tmp_path, save_embedding_layers=False)
    server = server_for(spec_for(models[0]), OnPort)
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
