"""What leaves the dashboard is whole, and lists count, sort and page without losing a row."""

import csv
import io
import json
import re

import pytest
from fastapi.testclient import TestClient

import etude
from etude.dashboard.logs import RunLogs
from etude.dashboard.registry import RunLocation
from etude.dashboard.report import write_report
from etude.dashboard.viewer import make_app
from tests.dashboard.written import episode, groups, steps_of, write_run


@pytest.fixture
def get(tmp_path):
    (tmp_path / "runs").mkdir()
    client = TestClient(make_app(tmp_path / "runs"), base_url="http://127.0.0.1")

    def ask(page, status=200, **query):
        response = client.get(f"/view/api/{page}", params={"run": "run"} | query)
        assert response.status_code == status, response.text
        if "json" in response.headers["content-type"]:
            return response.json()
        return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))

    return ask


def test_the_episodes_csv_has_every_match_from_any_page(get, tmp_path):
    write_run(tmp_path / "runs/run", episodes={1: groups(1001, 10), 2: groups(2, 4)})
    rows = get("episodes.csv", before=30, offset=50)
    assert len({(row["step"], row["line"]) for row in rows}) == len(rows) == 10_018
    assert rows[0]["text"] == "user: Question 1?\nassistant: Yes."
    assert len(get("episodes.csv", step=2, least=0.5, before=3)) == 2


def test_the_csv_says_who_spoke_and_what_each_role_earned(get, tmp_path):
    call = {"function": {"name": "run", "arguments": json.dumps({"code": 'x = "a\\n"\nprint(x)'})}}
    threads = {
        "ann": [{"role": "assistant", "content": "", "tool_calls": [call]}],
        "bob": [{"role": "user", "content": "Hi."}],
    }
    own = {"conversations": threads, "rewards": {"ann": 1, "bob": -1}}
    turns = [{"role": "ann"}, {"role": "bob"}]
    write_run(tmp_path / "runs/run", episodes={1: [episode("=cmd", 1, turns=turns, **own)]})
    (row,) = get("episodes.csv", role="bob")
    assert row["text"] == '[ann]\nassistant: run\ncode:\nx = "a\\n"\nprint(x)\n[bob]\nuser: Hi.'
    assert [row[key] for key in ("task", "role", "reward", "reward/ann")] == [
        "'=cmd",
        "bob",
        "-1",
        "1",
    ]


def test_an_episode_that_cannot_be_read_refuses_the_csv(get, tmp_path):
    write_run(tmp_path / "runs/run", episodes={1: [episode(0, 1), episode(1, 1, branches=7)]})
    assert "Line 2 of episodes/step-000001.jsonl" in get("episodes.csv", 404)["detail"]


def test_the_metrics_csv_has_evaluations_intervals_and_lists(get, tmp_path):
    metrics = [{"step": 1, "reward": 0.123456789012, "expert_load": [1.5, 2]}, {"step": 2}]
    evals = [
        {"step": 0, "reward": 0.25, "reward_interval": [0.125, 0.5], "failed": 3},
        {"step": 2, "reward": 1, "reward_interval": None, "baselines": {"random": {"reward": -2}}},
    ]
    write_run(tmp_path / "runs/run", metrics, evals)
    assert [{k: v for k, v in row.items() if v} for row in get("metrics.csv")] == [
        {
            "step": "0",
            "eval/reward": "0.25",
            "eval/reward_interval/low": "0.125",
            "eval/reward_interval/high": "0.5",
            "eval/failed": "3",
        },
        {"step": "1", "reward": "0.123456789012", "expert_load": "[1.5, 2]"},
        {"step": "2", "eval/reward": "1", "eval/baselines/random/reward": "-2"},
    ]


@pytest.mark.parametrize("sort", ["step", "task", "reward", "advantage"])
@pytest.mark.parametrize("ascending", [0, 1])
def test_sorted_pages_hold_each_episode_once_while_the_run_grows(get, tmp_path, sort, ascending):
    folder = write_run(tmp_path / "runs/run", episodes={1: groups(15, 4), 2: groups(15, 4)})
    get("episodes.csv")  # it waits for the index
    query, rows = {"sort": sort, "ascending": ascending, "text": "question"}, []
    while True:
        rows += (page := get("episodes", **query))["rows"]
        if not page["before"]:
            break
        query |= {"before": page["before"], "offset": page["offset"] or 0}
        folder.write_episodes(2 + len(rows), groups(2, 4))
    values = [float(row[sort]) for row in rows]
    assert len({(row["step"], row["line"]) for row in rows}) == len(rows) == 120
    assert values == sorted(values, reverse=not ascending)


def test_a_reward_is_filtered_as_it_is_shown(get, tmp_path):
    rewards = [1 / 3, 2 / 3, 0.1 + 0.2, 0.9996, 1, -1 / 3, 1234.4, 0.334]
    write_run(tmp_path / "runs/run", episodes={1: [episode(i, r) for i, r in enumerate(rewards)]})
    shown = [0.333, 0.667, 0.3, 0.9996, 1, -0.333, 1234, 0.334]
    for task, value in enumerate(shown):
        assert [row["task"] for row in get("episodes.csv", least=value, most=value)] == [str(task)]
    assert get("matches", most=0.333) == {"matching": 3, "total": 8}


def test_a_long_runs_spikes_are_drawn_at_their_steps(get, tmp_path):
    rewards = [0.5] * 5003
    rewards[1233], rewards[4000], rewards[17] = 90.0, -7.0, None
    write_run(tmp_path / "runs/run", steps_of(rewards))
    run = get("run")
    drawn = dict(zip(run["metric_steps"]["reward"], run["metrics"]["reward"], strict=True))
    assert len(drawn) <= 502 and all(rewards[step - 1] == value for step, value in drawn.items())
    assert {1, 1234, 4001, 5003} <= drawn.keys()
    assert {value for _, value in run["spark"]} == {-7, 0.5, 90}


def test_a_link_is_listed_or_named(get, tmp_path):
    runs = tmp_path / "runs"
    write_run(runs / ".store/kept")
    write_run(tmp_path / "elsewhere/far")
    links = {"latest": ".store/kept", "far": "../elsewhere/far", "all": "../elsewhere"}
    for name, target in (links | {"gone": "nowhere", "loop": ".", "file": "far/run.json"}).items():
        (runs / name).symlink_to(target)
    home = get("home")
    assert [run["run"] for run in home["runs"]] == ["latest"]
    assert "are not followed: all, far, gone." in home["notes"][0]


def test_a_comparison_follows_no_link_out_of_the_folder(get, tmp_path):
    for path in (tmp_path / "runs/run", tmp_path / "private"):
        write_run(path, evals=[{"step": 0, "reward": 0.3}], evaluated={0: groups(2, 3)})
    assert get("comparison", a="run", b="run")["difference"] == 0
    assert str(tmp_path) not in get("comparison", 400, a="run", b="run", b_step=4)["detail"]
    (own := tmp_path / "runs/run/eval_episodes/step-000000.jsonl").unlink()
    own.symlink_to(tmp_path / "private/eval_episodes/step-000000.jsonl")
    assert "not followed" in get("comparison", 404, a="run", b="run")["detail"]


def test_a_report_has_whole_groups_and_every_skill_edit(tmp_path):
    write_run(tmp_path / "runs/run", steps_of([0.5]), episodes={1: groups(4, 64)})
    skills = etude.Skills(tmp_path / "runs/skills")
    for i in range(105):
        skills.insert(f"skill-{i}", "Do it.")
    write_report(tmp_path / "runs", tmp_path / "report.html")
    text = re.search('id="answers">(.*?)</script>', (tmp_path / "report.html").read_text())[1]
    answers = [(json.loads(key)[0], value) for key, value in json.loads(text).items()]
    listed, library = dict(answers)["episodes"], dict(answers)["library"]
    assert [row["line"] for row in listed["rows"]] == list(range(255, 63, -1))
    assert sum(name == "episode" for name, _ in answers) == 192
    assert len(library["edits"]) == len(library["skills"]) == 105


def test_a_killed_jobs_run_shows_the_reason_that_only_the_service_knows(tmp_path):
    path = write_run(tmp_path / "run", steps_of([0.5] * 6), state="running").path
    summary = RunLogs().summary(RunLocation(path, path, "job", "failed", "It took 3 GB."))
    assert (summary["error"], summary["health_line"]) == ("It took 3 GB.", "the run failed")
