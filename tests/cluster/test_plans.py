"""What is decided before any worker starts, and the routing of requests."""

import re

import pytest

import etude
from etude.cluster import placement
from etude.cluster.file_sync import walk
from etude.cluster.router import Router
from etude.engines.config import ClusterConfig
from etude.engines.estimate import estimate
from etude.model.backend import Backend
from etude.model.cpu.backend import CpuBackend
from etude.training.recipe import load_recipe
from tests.cluster.real_configs import spec_of, write_configs

H100 = {"CPU": 96, "GPU": 8, "accelerator_type:H100": 1}
L4 = {"CPU": 16, "GPU": 4, "accelerator_type:L4": 1}


def fit(nodes, **settings):
    config = ClusterConfig(placement="disaggregated", **settings)
    wanted = placement.demands(config, nodes, "auto", config.sampler_count, 1)
    placement.check_fit(list(wanted.values()), nodes)
    return wanted


def test_each_pool_gets_its_own_kind_of_gpu():
    kinds = {"learner_gpu": "H100", "sampler_gpu": "L4"}
    wanted = fit({"a": H100, "b": L4}, learners=8, samplers=4, **kinds)
    assert wanted["samplers"].each == {"CPU": 4, "GPU": 1, "accelerator_type:L4": 0.001}
    fit({"a": H100, "b": L4}, learners=8, samplers=4, sampler_gpu="L4")
    has = "a has 96 CPU, 8 GPU, H100; b has 16 CPU, 4 GPU, L4"
    with pytest.raises(etude.InputError, match=f"samplers = 5 .*: {has}"):
        fit({"a": H100, "b": L4}, learners=2, samplers=5, **kinds)


def test_cores_are_divided_among_the_workers():
    assert fit({"a": {"CPU": 8}}, learners=2)["learners"].each == {"CPU": 2}
    assert fit({"a": {"CPU": 2}}, learners=2, samplers=2)["learners"].each == {"CPU": 0.5}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"cluster": {"learners": 3, "tensor_parallel": 2}}, "must be a multiple"),
        ({"cluster": {"samplers": 2}}, "at most cluster.learners"),
        ({"cluster": {"sampler_gpu": "L4"}}, "have no effect"),
        ({"cluster": {"transfer": "broadcast"}}, "cannot be used when colocated"),
        ({"cluster": {"address": "ray://host:10001"}}, "cluster.address"),
        ({"sampler": {"venv": "x"}}, "needs sampler.backend = 'vllm'"),
        ({"sampler": {"backend": "vllm"}, "deterministic": True}, "needs the built-in sampler"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(table, said):
    with pytest.raises(etude.InputError, match=re.escape(said)):
        load_recipe("calculator", table)


def test_a_family_stays_with_its_sampler_until_that_is_too_busy():
    router = Router(slack=8)
    groups = [[router.take(family, "ab") for _ in range(8)] for family in (1, 2)]
    assert groups == [["a"] * 8, ["b"] * 8]
    for sampler in "a" * 8 + "b" * 8:
        router.release(sampler)
    assert [router.take(2, "ab") for _ in range(10)] == ["b"] * 8 + ["a", "b"]
    assert router.take(2, "c") == "c"  # its holders have gone


def test_only_code_is_sent_with_code(tmp_path):
    sent = ["env.py", "prompts/system.txt"]
    for name in (*sent, ".env", ".git/config", "venv/pyvenv.cfg", "venv/x.py", "runs/a/run.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert sorted(str(path.relative_to(tmp_path)) for path in walk(tmp_path, code=True)) == sent


@pytest.mark.parametrize(
    ("name", "billions", "device"),
    [
        ("qwen3-16gb", 8.19, 16e9),
        ("qwen3-1gpu", 1.72, 40e9),
        ("qwen3-8gpu", 8.19, 80e9),
        ("qwen3-nodes", 32.76, 80e9),
    ],
)
def test_each_qwen3_recipe_is_estimated_to_fit_its_gpus(tmp_path, name, billions, device):
    folder = write_configs(tmp_path) / load_recipe(name, {}).model.name
    recipe = load_recipe(name, {"model": {"name": str(folder)}})
    found = estimate(spec_of(recipe), recipe.cluster, width=2)
    assert found.parameters / 1e9 == pytest.approx(billions, abs=0.01)
    assert found.parameters / 2 < found.most * recipe.cluster.learners and found.most < 0.8 * device
    print(found)


@pytest.mark.parametrize(("memory", "copy"), [(64e9, 4 * 1.72e9), (32e9, 0)])
def test_the_estimate_counts_the_copy_that_a_cpu_decodes_with(tmp_path, monkeypatch, memory, copy):
    monkeypatch.setattr("etude.model.cpu.layers.total_memory", lambda _: memory)
    folder = write_configs(tmp_path) / load_recipe("qwen3-1gpu", {}).model.name
    recipe = load_recipe("calculator", {"model": {"name": str(folder)}})
    plain, on_cpu = (estimate(spec_of(recipe), recipe.cluster, 4, b) for b in (Backend, CpuBackend))
    assert on_cpu.sampler - plain.sampler == pytest.approx(copy, rel=0.01)
