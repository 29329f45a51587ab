"""What the viewer answers: filters, its guards, and damage."""

import json
import shutil

import pytest
from fastapi.testclient import TestClient

import etude
from etude.dashboard.viewer import make_app
from tests.service.running import until


@pytest.fixture
def folder(runs, tmp_path):
    shutil.copytree(runs / "slow", tmp_path / "root/run")
    return tmp_path / "root/run"


@pytest.fixture
def ask(folder):
    client = TestClient(make_app(folder.parent), base_url="http://127.0.0.1")

    def get(page, status=200, headers=None, **query):
        response = client.get(f"/view/api/{page}", params={"run": "run"} | query, headers=headers)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers["content-type"] else response.text

    return get


def found(ask, **query):
    page = until(lambda: not (own := ask("episodes", **query))["indexing"] and own)
    return page["rows"] + (
        found(ask, **query | {"before": page["before"]}) if page["before"] else []
    )


@pytest.mark.parametrize("few", [1, 2000])
def test_each_filter_finds_exactly_its_episodes(runs, ask, folder, monkeypatch, few):
    monkeypatch.setattr("etude.dashboard.index.FEW", few)
    every = [e for step in range(1, 7) for e in etude.Run(folder).episodes(step)][::-1]
    for query, passes in (
        ({}, lambda e: True),
        ({"step": 3}, lambda e: e["step"] == 3),
        ({"task": "=cmd"}, lambda e: e["task_id"] == "=cmd"),
        ({"least": 2.1, "most": 2.6}, lambda e: 2.1 <= e["reward"] <= 2.6),
        (
            {"text": "JASMINE tea", "least": 2.3},
            lambda e: e["task_id"] == "tea" and e["reward"] >= 2.3,
        ),
        ({"text": "喝茶"}, lambda e: e["task_id"] == "tea"),
        ({"text": 'tea" OR "Count'}, lambda e: False),
        ({"task": "' or 1 --"}, lambda e: False),
        ({"unscored": 1}, lambda e: False),
    ):
        rows = [(r["step"], r["task"], r["reward"]) for r in found(ask, kind="training", **query)]
        assert rows == [(e["step"], e["task_id"], e["reward"]) for e in every if passes(e)], query
    assert "least" in ask("episodes", 400, least="much")["detail"]


def test_a_groups_tree_has_each_distinct_token_once(runs, ask, folder):
    branches = [b for e in etude.Run(folder).episodes(1) if e["group"] == 0 for b in e["branches"]]
    tree = ask("group", step=1, evaluation=0, group=0)
    assert tree["flat"] == sum(map(len, branches))
    assert tree["distinct"] == len({tuple(b[: i + 1]) for b in branches for i in range(len(b))})
    assert tree["nodes"][0]["advantage"] == 0


def test_a_role_is_listed_and_filtered_by_its_own_reward(runs, ask, folder):
    shutil.copytree(runs / "duel", folder.with_name("duel"))
    shutil.copytree(runs / "skills/tea", folder.with_name("tea"))  # it hides no run
    earned = [e["rewards"]["bob"] for e in etude.Run(runs / "duel").episodes(1)][::-1]
    rows = found(ask, run="duel", role="bob", least=0.1)
    assert [row["reward"] for row in rows] == [reward for reward in earned if reward >= 0.1]
    assert {row["prompt"] for row in rows} == {"The secret of bob."}


def test_another_host_is_refused_and_nothing_outside_the_folder_is_read(
    runs, ask, folder, tmp_path
):
    ask("home", 400, {"Host": "attacker.example"})
    (outside := tmp_path / "outside.jsonl").write_text('{"step": 1, "secret": 7}\n')
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").symlink_to(outside)
    (folder.parent / "linked").symlink_to(runs / "duel")
    (folder / "images").symlink_to(runs / "pictures/images")
    assert [run["run"] for run in ask("home")["runs"]] == ["run"]
    assert "secret" not in json.dumps(ask("run")) + ask("metrics.csv")
    for name in ("linked", "../root/run", str(runs / "duel")):
        ask("run", 404, run=name)
    (picture,) = (runs / "pictures/images").iterdir()
    for name in (f"images/{picture.name}", str(picture), "images/../curve.png"):
        ask("image", 404, name=name)


def test_damage_is_a_note_and_a_resume_is_followed(runs, ask, folder):
    before = len(found(ask))
    path = folder / "episodes/step-000005.jsonl"
    path.write_bytes(b'\xff\n{"task_id": []}\n' + path.read_bytes()[:-40])
    (folder / "episodes/step-000006.jsonl").unlink()
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    assert ask("run")["step"] == 6
    (folder / "metrics.jsonl").write_text("".join([*lines[:2], "[]\n", *lines[3:5]]))
    (folder / "evals.jsonl").write_text('{"step": 0, "reward": "high", "reward_interval": 3}\n')
    assert len(found(ask)) == before - 13
    assert "Damaged episodes are left out: 3" in ask("episodes")["notes"][0]
    run = ask("run")
    assert run["metrics"]["step"] == [1, 2, 4, 5] and "Line 3 of metrics.jsonl" in run["notes"][0]
    assert "damaged" in ask("episode", 404, step=5, evaluation=0, line=0)["detail"]
    about = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(about | {"state": "running"}))
    assert ask("run")["state"] == "interrupted"
