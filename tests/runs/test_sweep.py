"""A sweep's grid and its table, and whole sweeps in each place."""

import csv
import json
import signal
import subprocess
import sys

import psutil
import pytest

import etude
from etude.cli.main import app
from etude.runs.sweep_grid import grid_of, split_values
from etude.runs.sweep_plot import draw_sweep
from etude.runs.sweep_table import tabulate, write_csv
from etude.system import files
from tests.service.running import Running, until

OWN = """
import os, pathlib, time
import etude

class Own(etude.Env):
    def __init__(self, pay: int = 1):
        self.pay = pay

    def step(self, action):
        if self.pay == 0 and not pathlib.Path("mended").exists():
            os.kill(os.getpid(), 9)
        while pathlib.Path("hold").exists():
            pathlib.Path("held").write_text(str(os.getpid()))
            time.sleep(0.1)
        if self.pay < 0:
            raise ValueError("no pay")
        return etude.Step(reward=self.pay + sum(map(str.islower, action.text)) / 10, done=True)
"""


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "tasks.csv").write_text("prompt,answer\nOne,a\nTwo,b\n")
    (tmp_path / "held.csv").write_text("prompt,answer\nThree,a\nFour,b\n")
    (tmp_path / "r.toml").write_text(
        f'steps = 1\n[model]\nname = "{tiny()}"\n[rollout]\nmax_tokens = 4\ntasks_per_step = 2\n'
        '[env]\nname = "own.py:Own"\ndata = "tasks.csv"\neval_data = "held.csv"\n'
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def swept(cli, *words, status=0):
    return json.loads(cli("sweep", *words, "--out", "s", "--json", status=status).stdout)["rows"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-5, 2e-5", ["1e-5", "2e-5"]),
        ("[0.9,0.99],[0.9,0.95]", ["[0.9,0.99]", "[0.9,0.95]"]),
        ('["a,]","b"]', ['["a,]","b"]']),
        ("{a=1,b=[2,3]},{}", ["{a=1,b=[2,3]}", "{}"]),
        (r'"Say \"a,b\", then",' + r"'c,\'", [r'"Say \"a,b\", then"', r"'c,\'"]),
        ("Don't,Won't", ["Don't", "Won't"]),
    ],
)
def test_values_are_split_only_outside_brackets_and_quotes(text, values):
    assert split_values(text) == values


def test_each_point_has_its_own_folder_which_more_values_leave_alone():
    names = [p.name for p in grid_of(["model.name=a/m,b/m,../M,m", "seed=1", "steps=3"])]
    assert len({name.lower() for name in names}) == 4 and not any("/" in name for name in names)
    assert set(names) < {p.name for p in grid_of(["seed=1,2", "model.name=m,n,a/m,b/m,../M"])}
    for point in grid_of(["env.api_key=hunter2,hunter3"]):
        assert "hunter" not in f"{point.name} {point.settings}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimizer.lr=1e-3,-1"], "With optimizer.lr=-1"),
        (["optimiser.lr=1,2"], "Did you mean"),
        (["rollout.group_size=4,1"], "at least 2"),
        (["env.data=tasks.csv,gone.csv"], "gone.csv"),
        (["optimizer.lr=1e-3,0.001"], "the same recipe"),
        (["seed=1,,2"], "empty value"),
        (["seed=1", "seed=2"], "given twice"),
        (["rollout.stop=[a,b"], "not closed"),
    ],
)
def test_a_bad_point_is_refused_before_any_runs(project, words, message):
    with pytest.raises(etude.InputError, match=message):
        app(["sweep", "r.toml", *words], standalone_mode=False)
    assert not (project / "runs").exists()


def test_the_table_averages_the_last_evaluation_over_the_seeds_that_finished(tmp_path):
    points = grid_of(["env.instruction==1+1,$\\nosuch$", "seed=1,2,3"])
    for point, score in zip(points, [1, -7, 2, 9, 3, 9], strict=True):
        rows = [{"step": 0, "reward": 0.5}, {"step": 1, "reward": 20}, {"step": 2, "reward": score}]
        files.write_lines(tmp_path / point.name / "evals.jsonl", rows)
    errors = {points[3].name: "@broke", points[5].name: "@broke"}
    whole, broken = rows = tabulate(points, tmp_path, errors)
    assert (whole["mean"], whole["start"], whole["seeds"]) == (2, 0.5, 3)
    assert whole["interval"] == pytest.approx([-0.484, 4.484], abs=1e-3)
    assert (broken["mean"], broken["interval"], broken["failed"]) == (-7, None, 2)
    write_csv(tmp_path / "t.csv", rows)
    first, second = csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert (first["env.instruction"], second["errors"], second["mean"]) == (
        "'=1+1",
        "'@broke",
        "-7.0",
    )
    draw_sweep(tmp_path / "p.png", rows)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("log", ["evals.jsonl", "metrics.jsonl"])
def test_preferences_are_scored_by_accuracy_since_beta_scales_their_loss(tmp_path, log):
    (point,) = grid_of(["algorithm.beta=0.1"])
    files.write_lines(tmp_path / point.name / log, [{"step": 1, "loss": 0.6, "accuracy": 0.75}])
    (row,) = tabulate([point], tmp_path, {})
    assert row["mean"] == 0.75 and row["measure"].endswith("accuracy")


def test_self_play_is_scored_by_its_rating(tmp_path):
    (point,) = grid_of(["seed=1"])
    rows = [{"step": 0, "reward": 0.3, "rating": 0}, {"step": 5, "reward": 0, "rating": 120}]
    files.write_lines(tmp_path / point.name / "evals.jsonl", rows)
    (row,) = tabulate([point], tmp_path, {})
    assert (row["measure"], row["start"], row["mean"]) == ("rating", 0, 120)


@pytest.mark.slow
def test_a_killed_point_costs_only_itself_and_the_sweep_resumes(project, cli):
    killed, paid = swept(cli, "r.toml", "env.pay=0,2", status=1)
    assert "signal" in killed["runs"][0]["error"] and killed["mean"] is None
    run = etude.Run(paid["runs"][0]["folder"])
    assert paid["mean"] == run.evals[-1]["reward"] >= 2 and (project / "s/sweep.png").exists()
    before = run.metrics
    (project / "mended").touch()
    assert [row["failed"] for row in swept(cli, "r.toml", "env.pay=0,2")] == [0, 0]
    assert run.metrics == before
    refused = cli("sweep", "r.toml", "env.pay=3,2", "rollout.max_tokens=5", "--out", "s", status=2)
    assert "rollout.max_tokens: 4 -> 5" in refused.stderr and not (project / "s/env.pay-3").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_point_ends_with_its_sweep(project, number):
    (project / "hold").touch()
    command = [sys.executable, "-m", "etude", "sweep", "r.toml", "seed=1,2", "--kind", "eval"]
    with subprocess.Popen(command) as sweep:
        try:
            held = project / "held"
            point = psutil.Process(int(until(lambda: held.exists() and held.read_text())))
        finally:
            sweep.send_signal(number)
    until(lambda: not point.is_running() or point.status() == psutil.STATUS_ZOMBIE, 20)
    assert not (project / "runs/r-sweep/seed-2").exists()


@pytest.mark.slow
def test_a_control_recipe_is_swept(cli):
    (row,) = swept(cli, "cartpole", "seed=1,2", "steps=1", "--kind", "control", "--parallel", "2")
    assert row["seeds"] == 2 and row["interval"][0] <= row["mean"] <= row["interval"][1]


@pytest.mark.cluster
def test_on_ray(project, cli):
    (row,) = swept(cli, "r.toml", "seed=1,2", "cluster.address=local")
    assert row["seeds"] == 2
    assert json.loads((project / "s/seed-2/run.json").read_text())["workers"]


@pytest.mark.slow
def test_on_a_service(project, cli, tiny, monkeypatch):
    with Running(project / "service", f"models=tiny={tiny()}") as service:
        monkeypatch.setenv("ETUDE_URL", service.url)
        monkeypatch.setenv("ETUDE_API_KEY", service.key)
        monkeypatch.setenv("XDG_STATE_HOME", str(project / "state"))
        words = ["r.toml", "model.name=tiny", "env.pay=-1,2", "seed=1,2", "--service"]
        broken, paid = swept(cli, *words, status=1)
        assert broken["failed"] == 2 and "no pay" in broken["runs"][0]["error"]
        assert paid["seeds"] == 2 and paid["mean"] >= 2
        files.delete(project / "s/env.pay-2_seed-1")
        assert swept(cli, *words, status=1)[1] == paid and len(etude.Client().jobs()) == 4
        assert "another recipe" in cli("sweep", *words, "steps=2", "--out", "s", status=2).stderr

        words = ["r.toml", "model.name=tiny", "env.name=qa", "seed=5", "--service", "--kind=eval"]
        assert swept(cli, *words)[0]["seeds"] == 1
        assert etude.compare("s/seed-5", "s/env.pay-2_seed-1")["tasks"] == 2
        assert len((project / "s/seed-5/episodes.jsonl").read_text().splitlines()) == 2
