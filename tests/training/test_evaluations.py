"""Evaluations that are kept as runs, and comparing them."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import etude
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import RunRegistry
from etude.service.jobs.runner import JobWork
from etude.service.schemas import JobSpec
from etude.training.recipe import load_recipe
from tests.runs.test_compare import RELEASED
from tests.service.running import until
from tests.training.toys import TASKS, lower_case

PLAYED = []
HELD = """
import pathlib, time

def reward(reply, task):
    while task.id == 5 and pathlib.Path("hold").exists():
        time.sleep(0.05)
    with open("played", "a") as file:
        print(task.id, file=file)
    return task.id / 10
"""


def noted(reply, task):
    PLAYED.append(task.id)
    return lower_case(reply, task)


class Marks(etude.Env):
    """It pays what the row's column `column` says, and raises where that is None."""

    def __init__(self, column="a"):
        self.column = column

    def reset(self, task):
        self.mark = task[self.column]
        return task.messages

    def step(self, action):
        return etude.Step(reward=float(self.mark), done=True)


@pytest.fixture
def evaluate(tiny, tmp_path):
    def run(out="kept", **settings):
        defaults = {"model": tiny(), "env": noted, "data": TASKS, "rollout": {"max_tokens": 4}}
        return etude.evaluate(out=out and tmp_path / out, quiet=True, **defaults | settings)

    PLAYED.clear()
    return run


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_kept_evaluation_is_a_run_with_the_same_figures(evaluate, tmp_path, deterministic):
    settings = {"eval": {"samples": 2}, "deterministic": deterministic}
    settings["rollout"] = {"max_tokens": 4, "concurrency": 4}
    row, plain = evaluate(**settings), evaluate(None, **settings)
    assert plain["reward"] > 0 and {key: row[key] for key in plain} == plain
    run = etude.Run(tmp_path / "kept")
    assert run.evals == [row]
    assert [e["group"] for e in run.episodes(0, True)] == [i // 2 for i in range(24)]
    shown = Pages(RunRegistry.under(tmp_path), PageCache()).run("kept")
    assert shown["state"] == "finished" and shown["notes"] == []
    assert etude.compare(run, run)["a"]["score"] == pytest.approx(row["reward"])


def test_only_the_tasks_that_are_not_whole_are_played_again(evaluate, tmp_path):
    whole = evaluate(eval={"samples": 2})
    path = tmp_path / "kept/eval_episodes/step-000000.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:9]) + b'{"step": 0, "g')
    (tmp_path / "kept/evals.jsonl").write_text("")
    with pytest.raises(etude.InputError, match="has not finished"):
        etude.compare(tmp_path / "kept", tmp_path / "kept")
    PLAYED.clear()
    again = evaluate(eval={"samples": 2})
    assert again | {"seconds": 0} == whole | {"seconds": 0}
    assert evaluate(eval={"samples": 2}) == again
    assert sorted(PLAYED) == sorted([*range(4, 12)] * 2)


def test_other_settings_data_code_or_weights_are_refused_by_name(evaluate, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    row = evaluate(model=model)
    for change, named in (
        ({"rollout": {"max_tokens": 5}}, "rollout.max_tokens: 4 -> 5"),
        ({"data": TASKS[1:]}, "evaluation tasks are not the same"),
        ({"env": lower_case}, "environment's code"),
    ):
        with pytest.raises(etude.InputError, match=named):
            evaluate(model=model, **change)
    assert evaluate(model=model.rename(tmp_path / "moved")) == row
    shutil.copytree(tiny("qwen3"), model)
    with pytest.raises(etude.InputError, match="has other weights"):
        evaluate(model=model)
    assert etude.Run(tmp_path / "kept").evals == [row]


def test_an_edited_skill_library_is_refused(evaluate, tmp_path):
    library = shutil.copytree(RELEASED / "skills", tmp_path / "skills")
    env = {"name": noted, "skills": {"library": library}}
    assert evaluate(env=env) == evaluate(env=env)
    with (library / "tea/SKILL.md").open("a") as file:
        file.write("Warm the pot.")
    with pytest.raises(etude.InputError, match="skill library"):
        evaluate(env=env)


def test_an_evaluation_job_that_the_release_began_carries_on(tmp_path):
    job = shutil.copytree(RELEASED / "service/jobs/456cbfc17d", tmp_path / "job")
    path = job / "run/episodes.jsonl"
    first = json.loads(path.read_text().splitlines()[0]) | {"reward": 1.0}
    path.write_text(json.dumps(first) + '\n{"task')
    table = {"model": {"name": str(RELEASED / "model")}, "rollout": {"max_tokens": 3}}
    spec = JobSpec(kind="eval", recipe=table)
    work = JobWork(spec, load_recipe("qa", table), None, job / "run", job / "socket")
    assert work()["reward"] == work()["reward"] == 0.5
    episodes = etude.Run(job / "run").episodes(0, evaluation=True)
    assert [(e["group"], e["reward"]) for e in episodes] == [(0, 1), (1, 0)]
    assert list(map(json.loads, path.read_text().splitlines())) == episodes


def test_a_run_and_an_evaluation_keep_out_of_each_others_folder(evaluate, train):
    train(steps=1), evaluate()
    with pytest.raises(etude.InputError, match="holds a training run"):
        evaluate("run")
    with pytest.raises(etude.InputError, match="is an evaluation"):
        train("kept")


def test_one_that_scored_nothing_begins_afresh_with_any_settings(evaluate):
    rows = [{"prompt": "Go.", "a": None, "b": 1}]
    with pytest.raises(etude.RunError, match="TypeError"):
        evaluate(env=Marks, data=rows)
    assert evaluate(env={"name": Marks, "column": "b"}, data=rows)["reward"] == 1


def test_tasks_are_paired_by_content_and_failures_count(evaluate, tmp_path):
    marks = [(0, 1), (0, 1), (1, None), (1, 1), (0, 0), (1, 0)]
    rows = [{"prompt": f"Q{i}", "a": a, "b": b} for i, (a, b) in enumerate(marks)]
    evaluate("a", env=Marks, data=rows)
    others = [
        {"prompt": "New", "b": 1},
        *({"prompt": r["prompt"], "b": r["b"]} for r in rows[4::-1]),
    ]
    evaluate("b", env={"name": Marks, "column": "b"}, data=others, eval={"samples": 2})
    found = etude.compare(tmp_path / "a", tmp_path / "b")
    assert (found["tasks"], found["only_a"], found["only_b"]) == (5, 1, 1)
    assert found["difference"] == pytest.approx(3 / 5 - 2 / 5) and found["b"]["failed"] == 2
    assert [(w["task_id"], w["b_episodes"]) for w in found["won"]] == [(0, [10, 11]), (1, [8, 9])]
    assert [(lost["task_id"], lost["a"], lost["b"]) for lost in found["lost"]] == [(2, 1, 0)]
    differs = {own["key"] for own in found["differs"]}
    assert differs == {"env.column", "eval.samples", "data.eval"}


def test_the_same_ids_and_prompts_with_other_answers_are_other_tasks(evaluate, tmp_path):
    evaluate("a")
    evaluate("b", data=[task | {"answer": "y"} for task in TASKS])
    with pytest.raises(etude.InputError, match="no task in common"):
        etude.compare(tmp_path / "a", tmp_path / "b")


def test_a_runs_steps_pair_with_an_evaluation_of_a_sample(evaluate, train, tmp_path, cli):
    held = [{"prompt": f"Held {i}"} for i in range(8)]
    run = train(eval_data=held, eval={"every": 1, "samples": 2})
    found = json.loads(cli("compare", "run@0", "run", "--json").stdout)
    first, *later = (row["reward"] for row in run.evals)
    assert found["difference"] == pytest.approx(later[-1] - first) and found["differs"] == []
    assert etude.compare(f"{run.path}@0", f"{run.path}@best")["b"]["score"] == pytest.approx(
        max(later)
    )
    evaluate(eval_data=held, eval={"tasks": 3})
    assert "0 tasks are only in A and 5 only in B" in cli("compare", "kept", "run@1").stdout
    with pytest.raises(etude.InputError, match="It has: best, 0, 1, 2"):
        etude.compare(f"{run.path}@7", run)


def test_sft_is_compared_by_its_loss(evaluate, train, tmp_path):
    run = train(
        env="chat", algorithm="sft", eval_data=[{"prompt": p, "answer": "x"} for p in "abc"]
    )
    found = etude.compare(f"{run.path}@0", run)
    assert found["measure"] == "loss" and not found["paired"]
    assert found["interval"][0] < found["difference"] < found["interval"][1]
    assert found["difference"] == run.evals[-1]["loss"] - run.evals[0]["loss"] < 0
    evaluate()
    with pytest.raises(etude.InputError, match="judged by loss"):
        etude.compare(run, tmp_path / "kept")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_evaluation_carries_on(cli, tiny, tmp_path, number):
    (tmp_path / "own.py").write_text(HELD)
    (tmp_path / "tasks.csv").write_text("prompt\n" + "".join(f"Q{i}\n" for i in range(6)))
    (tmp_path / "hold").touch()
    words = ["eval", "own.py:reward", "env.data=tasks.csv", f"model.name={tiny()}"]
    words += ["rollout.max_tokens=2", "--out", "kept", "--json"]
    path = tmp_path / "kept/eval_episodes/step-000000.jsonl"
    with subprocess.Popen([sys.executable, "-m", "etude", *words], cwd=tmp_path) as process:
        try:
            until(lambda: path.exists() and path.read_text().count("\n") == 5)
        finally:
            process.send_signal(number)
    (tmp_path / "hold").unlink()
    assert json.loads(cli(*words).stdout)["reward"] == pytest.approx(0.25)
    assert sorted((tmp_path / "played").read_text().split()) == list("012345")
