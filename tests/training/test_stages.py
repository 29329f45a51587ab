"""Recipes with stages: what each stage is given, and whole runs of a tiny model."""

import gc
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import etude
from etude.cli.common import parsed, recipe_from
from etude.cli.main import app
from etude.dashboard.episode import describe
from etude.dashboard.records import StoredEpisode
from etude.dashboard.registry import RunRegistry
from etude.model.language_model import LanguageModel
from etude.model.source import Source
from etude.system.files import read_lines, write_lines
from etude.training import staged_run
from etude.training.api import recipe_of
from etude.training.plan import as_overrides
from etude.training.recipe import load_stages
from tests.cluster.real_configs import write_configs
from tests.training.toys import PAIRS, TASKS, lower_case, weights_of

pytestmark = pytest.mark.xdist_group("stages")

RECIPE = """
steps = 2
deterministic = true

[model]
name = "{model}"

[env]
name = "reward.py:lower_case"
data = "tasks.jsonl"
eval_data = "held.jsonl"

[rollout]
max_tokens = 6
max_context = 256
tasks_per_step = 3
group_size = 4

[optimizer]
lr = 1e-2

[checkpoint]
every = 1

[stages.sft]
algorithm.name = "sft"
env = {{ name = "chat", data = "chats.jsonl" }}

[stages.play]
trains = false

[stages.dpo]
algorithm.name = "dpo"
env = {{ name = "chat", data = "stage:play" }}

[stages.rl]
steps = 3
algorithm.kl_weight = 0.1
"""
REWARD = "def lower_case(reply):\n    return sum('a' <= c <= 'z' for c in reply) / 6\n"
CHATS = [{"prompt": f"Say {i}", "completion": "abc"} for i in range(6)]
HELD = [{"prompt": f"Held {i}"} for i in range(3)]


def write_project(folder, model):
    folder.mkdir(exist_ok=True)
    (folder / "r.toml").write_text(RECIPE.format(model=model))
    (folder / "reward.py").write_text(REWARD)
    for name, rows in (("tasks", TASKS), ("held", HELD), ("chats", CHATS)):
        write_lines(folder / f"{name}.jsonl", rows)
    return folder / "r.toml"


@pytest.fixture
def recipe(tiny, tmp_path):
    return write_project(tmp_path / "project", tiny())


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """An unbroken run, which no test changes."""
    recipe = write_project(tmp_path_factory.mktemp("whole"), tiny())
    return etude.train(recipe, out=recipe.parent / "run", quiet=True)


@pytest.fixture
def copy(whole, tmp_path):
    """That run's project, in another place."""
    return shutil.copytree(whole.path.parent, tmp_path / "moved")


def cli(*words):
    return app(list(map(str, words)), standalone_mode=False)


def about(path):
    return json.loads((path / "run.json").read_text())


def started_from(run, policy="default"):
    return about(run.path)["policies"][policy]["digest"]


def digest(name):
    return Source.find(str(name)).digest


def test_a_stage_overrides_the_shared_tables_and_the_command_line_overrides_both(recipe, tmp_path):
    words = ["optimizer.lr=0.5", "stages.rl.optimizer.lr=0.25", "steps=7", "model.name=2024"]
    stages = load_stages(recipe, parsed(words))
    sft, _, dpo, rl = (stages.recipe(stage, tmp_path) for stage in stages.by_name.values())
    assert [r.optimizer.lr for r in (sft, dpo, rl)] == [0.5, 0.5, 0.25]
    assert (rl.steps, rl.algorithm.kl_weight, sft.algorithm.kl_weight) == (7, 0.1, 0)
    assert [r.model.name for r in (sft, dpo, rl)] == ["2024", f"{tmp_path}/sft", f"{tmp_path}/dpo"]
    assert (sft.env.data, sft.env.eval_data) == (str(recipe.parent / "chats.jsonl"), None)
    assert rl.env.eval_data == str(recipe.parent / "held.jsonl")


def test_a_revision_is_only_the_first_models_and_a_reward_model_is_no_policy(tmp_path):
    tables = {
        "model": {"name": "a/b", "revision": "v1"},
        "env": {"name": "calculator"},
        "stages": {
            "sft": {"algorithm": {"name": "sft"}},
            "rm": {"algorithm": {"name": "reward"}},
            "rl": {
                "algorithm": {"name": "distill"},
                "policies": {"teacher": {"name": "stage:start"}},
                "env": {"reward_models": {"a": {"name": "stage:rm@best"}}},
            },
            "rm2": {"algorithm": {"name": "reward"}},
        },
    }
    stages = load_stages(None, tables)
    rl = stages.recipe(stages.by_name["rl"], tmp_path)
    assert (rl.model.name, rl.model.revision) == (f"{tmp_path}/sft", None)
    assert (rl.policies["teacher"].name, rl.policies["teacher"].revision) == ("a/b", "v1")
    assert rl.env.reward_models["a"].name == f"{tmp_path}/rm@best" and stages.final.name == "rl"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stages.rll.steps=1", "no stage 'rll'.*rl"),
        ("stages.rl.optimiser.lr=1", "In stages.rl: Unknown setting optimiser"),
        ("stages.rl.rollout.group_size=1", "In stages.rl: grpo compares"),
        ("stages.rl.env.data=none.jsonl", "In stages.rl: .*none.jsonl"),
        ("stages.rl.env.name=none.py:f", "In stages.rl: There is no file"),
        ("stages.rl.model.name=./nowhere", "In stages.rl: There is no model folder"),
        ("stages.dpo.env.eval_data=none.jsonl", "In stages.dpo: .*none.jsonl"),
        ("stages.sft.model.name=stage:rl", "names no earlier stage"),
        ("stages.dpo.env.data=stage:play/", "names no stage"),
        ("stages.rl.model.name=stage:play", "needs weights"),
        ("stages.rl.model.name=stage:sft@9", "a step from 1 to 2"),
        ("stages.dpo.env.data=stage:sft", "a whole stage that plays episodes"),
        ("stages.rl.env.data=stage:play", "grpo takes tasks"),
        ("stages.dpo.env.eval_data=stage:play", "are for training"),
        ("stages.rl.episodes.per_task=2", "no effect unless env.data"),
        ("stages.sft.trains=false", "plays episodes, which sft does not"),
        ("model.lora_rank=4 stages.rl.model.lora_rank=8", "stages.rl: .*lora_rank must stay 4"),
        ("common_eval.env.eval_data=none.jsonl", "In common_eval: .*none.jsonl"),
        ("stages.dpo.algorithm.name=reward stages.rl.model.name=stage:dpo", "cannot be a policy"),
        ("stages.rl.env.reward_models.a.name=stage:dpo", "algorithm.name = .reward."),
        ("stages.rl.env.reward_models.a.name=./nowhere", "In stages.rl: There is no model folder"),
    ],
)
def test_a_fault_in_any_stage_is_refused_before_the_first_trains(recipe, tmp_path, words, message):
    with pytest.raises(etude.InputError, match=message):
        cli("train", recipe, *words.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stages", [{}, [{}], {"evals": {}}, {"../a": {}}, {"a": {}, "A": {}}])
def test_stages_need_names_that_can_be_folders(stages):
    with pytest.raises(etude.InputError, match="stages"):
        load_stages(None, {"env": {"name": "calculator"}, "stages": stages})


def test_each_stage_starts_from_the_one_before_which_is_its_reference(whole, tiny):
    sft, play, dpo, rl = whole.stages.values()
    assert started_from(sft) == digest(tiny())
    assert started_from(play) == started_from(dpo) == digest(sft.path)
    assert started_from(rl) == digest(dpo.path) != digest(sft.path)
    assert dpo.metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert rl.metrics[0]["kl"] < 1e-6 < rl.metrics[-1]["kl"]


def test_a_stage_learns_from_an_earlier_ones_training_tasks(whole):
    (pairs,) = map(read_lines, whole.path.glob("data/play/*.jsonl"))
    assert all(row["prompt"][-1]["content"].startswith("Task") for row in pairs)
    assert all(row["chosen_reward"] > row["rejected_reward"] for row in pairs)
    assert whole.stages["play"].evals[0]["episodes"] == 2 * 3 * 4


def test_every_policy_has_the_final_stages_evaluation(whole):
    scores, own = whole.common_evals, whole.stages["rl"].evals
    assert list(scores) == ["start", "sft", "dpo", "rl"]
    assert (scores["dpo"]["reward"], scores["rl"]["reward"]) == (
        own[0]["reward"],
        own[-1]["reward"],
    )
    for name in ("sft", "dpo", "rl"):
        assert started_from(etude.Run(whole.path / "evals" / name)) == digest(whole.path / name)
    result = etude.compare(whole.path / "sft", whole)
    assert result["paired"]
    assert result["difference"] == pytest.approx(scores["rl"]["reward"] - scores["sft"]["reward"])


def test_the_folder_stands_for_its_final_stage(whole, tmp_path, capsys):
    assert digest(whole.path) == digest(whole.path / "rl") != digest(f"{whole.path}@2")
    cli("export", whole.path, tmp_path / "model")
    assert digest(tmp_path / "model") == digest(whole.path)
    capsys.readouterr()
    cli("eval", whole.path / "recipe.toml", f"model.name={whole.path}/sft", "--json")
    assert json.loads(capsys.readouterr().out)["reward"] == whole.common_evals["sft"]["reward"]
    assert {"sft", "rl", "evals/start"} <= RunRegistry.under(whole.path).runs.keys()
    assert recipe_from(f"{whole.path}/recipe.toml@rl", []).model.name == f"{whole.path}/dpo"


def test_the_dashboard_names_the_sides_of_a_pair(whole):
    record = StoredEpisode.model_validate(whole.stages["dpo"].episodes(1)[0])
    threads = describe(RunRegistry.under(whole.path).run("dpo"), record)["threads"]
    assert [thread["side"].partition(", scored")[0] for thread in threads] == ["chosen", "rejected"]


def test_a_plan_has_keys_for_each_stage(recipe, capsys):
    cli("plan", recipe, "--gpus", "2xH100", "stages.rl.cluster.learners=2", "--json")
    plan = json.loads(capsys.readouterr().out)
    assert list(plan["stages"]) == ["sft", "play", "dpo", "rl"]
    assert plan["keys"]["stages.rl.cluster.learners"] == 2


def test_a_sweep_and_the_service_take_one_stage_at_a_time(recipe, tmp_path):
    with pytest.raises(etude.InputError, match=r"A sweep takes one stage.*r\.toml@sft"):
        cli("sweep", recipe, "seed=1,2", "--out", tmp_path / "sweep")
    with pytest.raises(etude.InputError, match="The service takes one stage"):
        recipe_of(recipe, None, None, None, None, {})
    alone, _ = recipe_of(f"{recipe}@rl", "job:abc", None, None, None, {})
    assert (alone.model.name, alone.steps, alone.algorithm.kl_weight) == ("job:abc", 3, 0.1)
    with pytest.raises(etude.InputError, match="names a stage, and there is no run"):
        recipe_of(f"{recipe}@dpo", None, None, None, None, {})


@pytest.mark.slow
def test_a_moved_run_goes_on_and_only_its_last_stage_may(copy, whole):
    out = copy / "run"
    for change, message in (
        ({"steps": 3}, "sft has steps to make, and play has already begun"),
        ({"seed": 1}, "(?s)In stages.sft: .*seed: 0 -> 1"),
    ):
        with pytest.raises(etude.InputError, match=message):
            etude.train(copy / "r.toml", out=out, stages={"sft": change})
    run = etude.train(copy / "r.toml", out=out, stages={"rl": {"steps": 4}}, quiet=True)
    assert run.metrics[:3] == whole.metrics and len(run.metrics) == 4
    assert run.stages["dpo"].metrics == whole.stages["dpo"].metrics
    assert started_from(etude.Run(out / "evals/rl")) == digest(out) != digest(whole.path)
    metrics, again = run.metrics, copy.rename(copy.with_name("again"))
    assert etude.train(again / "run/recipe.toml", quiet=True).metrics == metrics


@pytest.mark.slow
def test_a_stop_between_stages_ends_with_the_same_weights(recipe, whole, monkeypatch):
    out, stops = recipe.parent / "run", []

    def stop_once(real):
        def call(*arguments, **keywords):
            path = next(a for a in arguments if isinstance(a, type(out)))
            if path not in stops and path.name in ("sft", "dpo"):
                stops.append(path)
                raise KeyboardInterrupt
            return real(*arguments, **keywords)

        return call

    for name in ("run_training", "evaluate_into"):
        monkeypatch.setattr(staged_run, name, stop_once(getattr(staged_run, name)))
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            etude.train(recipe, out=out, quiet=True)
        with pytest.raises(etude.InputError, match="has not reached its stage rl"):
            Source.find(str(out))
    run = etude.train(recipe, out=out, quiet=True)
    assert weights_of(run.stages["rl"]) == weights_of(whole.stages["rl"])


@pytest.mark.slow
def test_a_kill_in_each_stage_ends_with_the_same_weights(recipe, whole):
    out = recipe.parent / "run"
    command = [sys.executable, "-m", "etude", "train", recipe, "--out", out]
    for moment in ("sft/metrics.jsonl", "evals/sft", "play/run.json", "data", "rl/episodes"):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
            while child.poll() is None and not (out / moment).exists():
                time.sleep(0.002)
            child.kill()
        assert child.returncode == -9
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    run = etude.Run(out)
    assert weights_of(run.stages["rl"]) == weights_of(whole.stages["rl"])
    assert list(run.common_evals) == list(whole.common_evals)


@pytest.mark.slow
def test_an_adapter_is_carried_on_and_then_merged_with_objects_from_python(tiny, tmp_path, caplog):
    gc.collect()
    before = sum(type(o) is LanguageModel for o in gc.get_objects())
    run = etude.train(
        model={"name": tiny(), "lora_rank": 4, "lora_targets": ["v_proj"]},
        env=lower_case,
        data=TASKS,
        eval_data=HELD,
        steps=2,
        rollout={"max_tokens": 6, "max_context": 256, "tasks_per_step": 2},
        optimizer={"lr": 1e-2},
        stages={
            "sft": {"algorithm": "sft", "env": "chat", "data": [*CHATS, HELD[0] | {"reply": "a"}]},
            "rl": {"algorithm": {"kl_weight": 0.1}},
            "best": {
                "algorithm": "sft",
                "env": "chat",
                "data": "stage:rl",
                "model": {"lora_rank": 0},
            },
        },
        common_eval={"env": lower_case, "data": TASKS, "eval_data": HELD},
        out=tmp_path / "run",
        quiet=True,
    )
    sft, rl, best = run.stages.values()
    assert started_from(rl) == digest(sft.path) and started_from(best) == digest(rl.path)
    assert rl.metrics[0]["kl"] < 1e-6 and rl.evals[0]["reward"] == run.common_evals["sft"]["reward"]
    assert Source.find(str(rl.path)).adapter and not Source.find(str(best.path)).adapter
    assert "1 training tasks of the stage sft ask a question of the common" in caplog.text
    assert sum(type(o) is LanguageModel for o in gc.get_objects()) <= before


@pytest.mark.slow
def test_earlier_stages_as_a_reward_model_and_as_a_teacher(tiny, tmp_path):
    scored = {"name": "scored", "reward_models": {"liked": {"name": "stage:rm"}}}
    played = {"env": scored, "data": TASKS, "eval_data": HELD}
    teacher = {"teacher": {"name": "stage:rl"}}
    run = etude.train(
        model=tiny(),
        steps=2,
        rollout={"max_tokens": 6, "max_context": 256, "tasks_per_step": 2, "group_size": 4},
        optimizer={"lr": 1e-2},
        stages={
            "sft": {"algorithm": "sft", "data": CHATS},
            "rm": {"algorithm": "reward", "data": PAIRS},
            "rl": played,
            "student": played
            | {"algorithm": "distill", "model": "stage:start", "policies": teacher},
        },
        out=tmp_path / "run",
        quiet=True,
    )
    sft, rm, rl, student = run.stages.values()
    assert started_from(rm) == started_from(rl) == digest(sft.path)
    assert digest(rm.path)[:16] in about(rl.path)["environment"] and rl.metrics[0]["grad_norm"] > 0
    assert started_from(student) == digest(tiny())
    assert started_from(student, "teacher") == digest(rl.path)
    assert list(run.common_evals) == ["start", "sft", "rl", "student"]


@pytest.mark.slow
def test_intellect_3_is_planned_for_its_cluster(tmp_path, monkeypatch, capsys):
    configs = write_configs(tmp_path) / "zai-org"
    (configs / "GLM-4.5-Air").rename(configs / "GLM-4.5-Air-Base")
    monkeypatch.chdir(tmp_path)
    cli("plan", "intellect-3", "--gpus", "512xH200", "--json")
    keys = json.loads(capsys.readouterr().out)["keys"]
    stages = load_stages("intellect-3", parsed(as_overrides(keys)))
    reasoning, agentic, rl = (stage.settings.cluster for stage in stages.by_name.values())
    assert reasoning.learners == agentic.learners == 512 > rl.learners


@pytest.mark.slow
def test_the_manuals_examples(tiny, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/stages.md").read_text()
    shutil.copytree(tiny(), tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    Path("post.toml").write_text(re.findall(r"```toml\n(.*?)```", text, re.S)[0])
    write_lines(Path("chats.jsonl"), CHATS)
    write_lines(Path("pairs.jsonl"), PAIRS)
    small = ["steps=1", "eval.tasks=2", "rollout.tasks_per_step=2", "rollout.max_context=1024"]
    cli("train", "post.toml", *small)
    cli("compare", "runs/post/sft", "runs/post/rl")
    assert list(etude.Run("runs/post").common_evals) == ["start", "sft", "dpo", "rl"]
    found = {}
    exec(*re.findall(r"```python\n(.*?)```", text, re.S), found)
    assert list(found["run"].stages) == ["sft", "rl"]
