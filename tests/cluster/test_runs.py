"""Whole runs on a local Ray. Those marked `cluster` repeat a theme with more processes."""

import ipaddress
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import etude
from etude.cluster.connection import NO_PROBE, import_ray
from tests.cluster import project
from tests.cluster.project import TRAIN, assert_ended, assert_whole, set_up, start_held
from tests.tiny import stock

cli = project.cli
slow = pytest.mark.cluster
APART = ["cluster.placement=disaggregated", "rollout.max_staleness=2"]


@pytest.fixture(autouse=True)
def folder(tiny, tmp_path):
    set_up(tmp_path, tiny())


def final_weights(path):
    files = max(path.glob("checkpoints/*")).glob("default/*model*.safetensors")
    return {name: weight for file in files for name, weight in load_file(file).items()}


def train_here(folder, out, **settings):
    return etude.train(folder / "recipe.toml", out=folder / out, quiet=True, **settings)


def assert_same_learning(run, expected):
    for found, wanted in zip(run.metrics, expected.metrics, strict=True):
        assert found["reward"] == wanted["reward"]
        assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=1e-3)
    ours, theirs = final_weights(run.path), final_weights(expected.path)
    assert ours.keys() == theirs.keys()
    assert all((ours[name] - theirs[name]).abs().mean() < 1e-4 for name in ours)


@pytest.mark.parametrize(
    "settings",
    [
        ["cluster.learners=2", "cluster.env_workers=1"],
        pytest.param(["cluster.address=local"], marks=slow),
        pytest.param(["cluster.learners=2", "cluster.tensor_parallel=2"], marks=slow),
        pytest.param(["cluster.learners=2", "cluster.context_parallel=2"], marks=slow),
        pytest.param(["cluster.learners=2", "cluster.transfer=files"], marks=slow),
        pytest.param(["cluster.placement=disaggregated", "cluster.samplers=2"], marks=slow),
    ],
    ids=" ".join,
)
def test_a_cluster_learns_what_one_process_does_and_each_carries_on_from_the_other(
    tmp_path, cli, settings
):
    own = {"algorithm": {"loss": f"{tmp_path}/env.py:loss"}}
    expected = train_here(tmp_path, "alone", **own)
    train_here(tmp_path, "run", steps=2, **own)
    cli(*TRAIN, "algorithm.loss=env.py:loss", "steps=4", *settings)
    train_here(tmp_path, "run", **own)
    assert_same_learning(assert_whole(tmp_path), expected)


@slow
@pytest.mark.parametrize("transfer", ["broadcast", "files"])
def test_with_lora_only_the_adapter_moves(tmp_path, cli, transfer):
    cli(*TRAIN, *APART, "model.lora_rank=2", f"cluster.transfer={transfer}", "steps=8")
    run = assert_whole(tmp_path, 8)
    adapter = sum(weight.nbytes for weight in final_weights(run.path).values())
    assert all(adapter <= row["transfer_bytes"] < adapter + 4000 for row in run.metrics[1:])
    assert run.metrics[-1]["logprob_gap"] is not None


@slow
def test_a_sampler_and_an_environment_worker_that_die_are_replaced(tmp_path, cli):
    kills = 'env.kills=["sampler 0", "rollout worker 0"]'
    said = cli(*TRAIN, *APART, "cluster.env_workers=1", "steps=12", kills).stderr
    assert "Sampler 0 on 127.0.0.1 died" in said
    assert "Rollout worker 0 on 127.0.0.1 died" in said
    run = assert_whole(tmp_path, 12)
    assert max(row["staleness_max"] for row in run.metrics) == 2
    assert run.metrics[-1]["logprob_gap"] is not None  # so the new sampler has today's weights


@slow
@pytest.mark.parametrize("transfer", ["broadcast", "files"])
def test_one_of_two_samplers_dies_at_a_transfer_and_the_other_gets_each_update(
    tmp_path, cli, transfer
):
    (tmp_path / "kill in the loss").touch()
    kills = "algorithm.loss=env.py:loss", f"cluster.transfer={transfer}"
    said = cli(
        *TRAIN, *APART, "cluster.samplers=2", "cluster.learners=2", "steps=12", *kills
    ).stderr
    assert "Sampler 1 on 127.0.0.1 died" in said and "Sampler 0" not in said
    assert assert_whole(tmp_path, 12).metrics[-1]["logprob_gap"] is not None


@slow
@pytest.mark.parametrize("apart", [[], APART[:1]], ids=["colocated", "disaggregated"])
def test_a_dead_rank_begins_again_from_the_last_checkpoint(tmp_path, cli, apart):
    expected = train_here(tmp_path, "alone")
    said = cli(*TRAIN, *apart, "cluster.learners=2", 'env.kills=["learner rank 1"]').stderr
    assert "Learner rank 1 on 127.0.0.1 died. The run begins again from step 2." in said
    assert_same_learning(assert_whole(tmp_path), expected)


@slow
@pytest.mark.timeout(900)
def test_experts_in_stages_are_killed_carry_on_in_another_layout_and_export(tmp_path, cli, tiny):
    set_up(tmp_path, tiny("qwen3_moe"))
    expected = train_here(tmp_path, "alone")
    split = ["cluster.expert_parallel=2", "cluster.pipeline_parallel=2", "cluster.samplers=1"]
    with start_held(tmp_path, "cluster.learners=4", *split) as killed:
        children = psutil.Process(killed.pid).children(recursive=True)
        killed.kill()
    assert_ended(children)
    assert len(list(tmp_path.glob("run/checkpoints/*2/default/optimizer/*"))) == 4
    (tmp_path / "go").touch()
    cli(*TRAIN, "env.holds=true", "cluster.learners=2", "cluster.tensor_parallel=2")
    run = assert_whole(tmp_path)
    assert_same_learning(run, expected)

    cli("export", "run", "model")
    assert not list(tmp_path.glob("model/optimizer*"))
    assert (
        final_weights(run.path).keys() == load_file(tiny("qwen3_moe") / "model.safetensors").keys()
    )
    exported, alone = (
        stock(folder) for folder in (tmp_path / "model", expected.export(tmp_path / "b"))
    )
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(exported(tokens).logits, alone(tokens).logits, atol=0.02, rtol=0)
    assert '"reward"' in cli("eval", "recipe.toml", "model.name=run@6", "--json").stdout


@slow
def test_with_no_restarts_a_dead_rank_is_a_clear_error(cli):
    done = cli(*TRAIN, "cluster.restarts=0", 'env.kills=["learner rank 0"]', status=1)
    assert "died. The same command carries on from step 2." in done.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=slow)])
def test_a_local_cluster_stays_on_loopback_and_ends_with_its_run(tmp_path, number):
    with start_held(tmp_path, "cluster.placement=disaggregated") as run:
        try:
            children = psutil.Process(run.pid).children(recursive=True)
            sockets = [s for p in (psutil.Process(run.pid), *children) for s in p.net_connections()]
            run.send_signal(number)
            run.wait(30)
        finally:
            run.kill()
        assert_ended(children)
    ends = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert ends and all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends)


@slow
def test_what_a_cluster_can_never_hold_is_refused_with_what_it_has(tmp_path, cli):
    said = cli(*TRAIN, "cluster.learners=2", "cluster.learner_gpu=H900", status=2).stderr
    assert re.search(
        r"never hold learners = 2 \(.* 1 GPU, H900 each\): 127.0.0.1 has \d+ CPU", said
    )
    assert not (tmp_path / "run/run.json").exists()


@slow
def test_evaluation_sft_and_the_doctor_run_on_a_cluster(tmp_path, cli):
    alone = cli("eval", "recipe.toml", "--json").stdout
    apart = cli("eval", "recipe.toml", "--json", APART[0], "cluster.env_workers=1").stdout
    assert re.search(r'"reward": [\d.]+', alone)[0] in apart

    (tmp_path / "chats.csv").write_text("prompt,answer\n" + "".join(f"Q{i},A\n" for i in range(16)))
    model = re.search(r'model.name = "(.*)"', (tmp_path / "recipe.toml").read_text())[1]
    sft = ["chat", f"model.name={model}", "algorithm.name=sft", "env.data=chats.csv", "steps=2"]
    cli("train", *sft, "--out", "one")
    cli("train", *sft, "--out", "two", "cluster.learners=2")
    one, two = ([row["loss"] for row in etude.Run(tmp_path / n).metrics] for n in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-5)

    said = cli("doctor", "recipe.toml", APART[0]).stdout
    assert "gloo broadcasts" in said and "by broadcast" in said and "Each learner needs" in said


@slow
def test_ppo_a_reference_and_a_teacher_work_sharded(tmp_path, cli, tiny):
    for name, own in {
        "ppo": "algorithm.kl_weight=0.1",
        "distill": f"policies.teacher.name={tiny('qwen3')}",
    }.items():
        train = ["train", "recipe.toml", f"algorithm.name={name}", own, "steps=3", "--out"]
        cli(*train, f"{name}-one")
        cli(*train, f"{name}-two", "cluster.learners=2")
        assert_same_learning(*(etude.Run(tmp_path / f"{name}-{n}") for n in ("two", "one")))


@slow
def test_sandboxes_and_images_work_on_workers(tmp_path, cli, tiny, isolation):
    isolation()
    (tmp_path / "boxed.py").write_text(
        "import etude\n"
        "class Boxed(etude.Env):\n"
        "    needs_sandbox = True\n"
        "    async def step(self, action):\n"
        "        box = await self.sandbox()\n"
        "        result = await box.python('print(6 * 7)')\n"
        "        return etude.Step(reward=int(result.stdout), done=True)\n"
    )
    small = ["steps=1", "rollout.max_tokens=4", "rollout.group_size=2", "cluster.env_workers=1"]
    cli(
        "train",
        "boxed.py:Boxed",
        "env.data=tasks.csv",
        f"model.name={tiny()}",
        *small,
        "--out",
        "a",
    )
    assert etude.Run(tmp_path / "a").metrics[0]["reward"] == 42
    seeing = [f"model.name={tiny('idefics3')}", "eval.every=0", "rollout.max_context=1024"]
    cli(
        "train",
        "geometry",
        *seeing,
        *small,
        "algorithm.kl_weight=0.1",
        "cluster.learners=2",
        "--out",
        "b",
    )
    assert etude.Run(tmp_path / "b").metrics[0]["logprob_gap"] < 1e-4


def test_a_cluster_that_is_not_there_is_named(cli):
    said = cli(*TRAIN, "cluster.address=127.0.0.1:9", status=2).stderr
    assert "No Ray cluster could be used at cluster.address = '127.0.0.1:9'" in said


def test_ray_is_imported_so_that_it_stays_on_this_machine(monkeypatch):
    monkeypatch.delenv(NO_PROBE)
    program = "from etude.cluster.connection import import_ray; ray = import_ray('local'); "
    program += "print(ray._private.ray_constants.ENABLE_RAY_CLUSTER)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    monkeypatch.setitem(sys.modules, "ray", object())
    with pytest.raises(etude.InputError, match="would reach outside this machine"):
        import_ray("local")


@slow
def test_under_uv_run_the_working_folder_is_not_uploaded(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(600 << 20)  # Ray would refuse to upload so much
    uv = [Path(sys.executable).with_name("uv"), "run", "--offline", "--no-project"]
    command = [*uv, sys.executable, "-m", "etude", *TRAIN, "steps=1", "cluster.address=local"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(etude.Run(tmp_path / "run").metrics) == 1
