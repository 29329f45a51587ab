"""The real openenv and verifiers, each in its own virtual environment: `make test-peers`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import etude
from tests.envs.grading import call, graded, results, rewards, trained
from tests.servers import free_port, running, serving

pytestmark = pytest.mark.peers

HERE = Path(__file__).with_name("peers")
PEERS = Path(os.environ.get("ETUDE_PEERS", "peers"))
OPENENV = PEERS / "openenv/bin/python"


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("ETUDE_ENV_TOKEN", "a-secret")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")


def lines_of(command, given, **options):
    done = subprocess.run(
        command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True, **options
    )
    return list(map(json.loads, done.stdout.splitlines()))


def their_client(url, *episodes):
    return lines_of([OPENENV, HERE / "openenv_client.py", url], episodes)


@contextmanager
def their_server(kind, sessions=16):
    address = f"127.0.0.1:{(port := free_port())}"
    with running(
        OPENENV, HERE / "openenv_server.py", kind, port, sessions, ready=f"http://{address}/health"
    ):
        yield f"ws://{address}"


def test_the_openenv_client_drives_our_server():
    task = {"prompt": "6 by 7?", "answer": 42}
    actions = [{"message": "<calc>6*7</calc>"}, {"message": "<answer>42</answer>"}]
    with serving("calculator") as server:
        played, seeded = their_client(
            server.url, [{"task": task}, actions], [{"seed": 1}, actions[1:]]
        )
    seen = [(r["observation"]["text"], r["reward"], r["done"]) for r in played["results"]]
    assert seen == [("6 by 7?", 0, False), ("Result: 42", 0, False), ("", 1, True)]
    assert played["state"]["step_count"] == 2 and seeded["results"][1]["reward"] == 0


def test_an_openenv_server_with_one_place_gives_its_own_rewards_and_trains(tiny, tmp_path):
    with their_server("text", sessions=1) as url:
        actions = [{"text": "sixsix"}, {"text": "ab"}]
        theirs = their_client(url, *([{"seed": seed}, actions] for seed in range(6)))
        rows = [{"seed": str(seed), "replies": ["sixsix", "ab"]} for seed in range(6)]
        totals = [sum(result["reward"] or 0 for result in e["results"]) for e in theirs]
        assert rewards(tmp_path, url, rows) == totals and len(set(totals)) > 1
        assert (
            trained(tiny, tmp_path, url, algorithm={}, rollout={"group_size": 4}).metrics[0][
                "reward"
            ]
            > 0
        )
        with pytest.raises(etude.InputError, match="deterministic"):
            trained(tiny, tmp_path / "other", url, deterministic=True)


def test_an_openenv_server_with_object_actions_and_its_own_tasks(tmp_path, cli):
    replies = ["Hm", '{"x": 1}', '```json\n{"x": 90, "y": 9}\n```', '{"x": 90, "y": 9}']
    with their_server("object") as url:
        (episode,) = graded(tmp_path, url, [{"seed": 0, "replies": replies}], invalid_reward=-1)
        assert len(cli("env", "tasks", url).stdout.splitlines()) == 3
        assert (
            "Task 1 of test."
            in cli("env", "play", url, "--task=eval-1", status=0, stdin="{}\n").stdout
        )
    assert '"required": ["x", "y"]' in episode.messages[0]["content"] and -2 < episode.reward < -1.9
    assert [m["content"] for m in episode.messages[2:5:2]] == [
        "Error: the reply is not JSON",
        "Error: y: Field required",
    ]


def test_an_openenv_server_with_tools(tmp_path):
    with their_server("tools") as url:
        rows = [{"prompt": "Shout.", "replies": [call("echo", text="hi"), "Done"]}]
        (episode,) = graded(tmp_path, url, rows)
    assert (results(episode), episode.reward) == (["HI"], 0.5)


@pytest.fixture(scope="module")
def tally():
    venv = PEERS / "verifiers"
    install = ["env", "install", "--verifiers", venv, "--editable", HERE / "tally_tasks"]
    subprocess.run([sys.executable, "-m", "etude", *install], check=True)
    return {"id": "tally-tasks", "venv": venv}


def test_verifiers_gives_its_own_rewards(tmp_path, tally):
    function = {"name": "tally_double", "arguments": '{"number": 1}'}
    calling = {"tool_calls": [{"index": 0, "id": "a", "type": "function", "function": function}]}
    scripts = [[calling, {"content": "2"}], [{"content": "Two"}]]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # for uv
    theirs = lines_of(
        [tally["venv"] / "bin/python", HERE / "verifiers_alone.py"], scripts, env=os.environ | path
    )
    row = {"prompt": "Twice 1?", "answer": "2"}
    rows = [
        row | {"replies": replies} for replies in ([call("tally_double", number=1), "2"], ["Two"])
    ]
    episodes = graded(tmp_path, "verifiers", rows, options={"taskset": {"tools": True}}, **tally)
    assert [e.reward for e in episodes] == theirs == pytest.approx([1, 0.3])
    assert results(episodes[0]) == ["2"] and episodes[0].metrics["right"] == 1
    assert not [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]


def test_verifiers_trains(tiny, tmp_path, tally):
    run = trained(tiny, tmp_path, {"name": "verifiers", **tally})
    assert json.loads((run.path / "run.json").read_text())["environment"].startswith(
        "tally-tasks 1.2.3, verifiers 0.4"
    )


def test_a_verifiers_simulated_user_is_not_trained(tiny, tmp_path, tally):
    env = {"name": "verifiers", "options": {"id": "user-sim"}, **tally}
    rollout = {"tasks_per_step": 1, "max_turns": 2}
    for episode in trained(tiny, tmp_path, env, rollout=rollout).episodes(1):
        assert {(t["role"], t["end"] > 0) for t in episode["turns"]} == {
            ("assistant", True),
            ("user", False),
        }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "absent"}, "not found. Install it with: etude env install --verifiers"),
        ({"venv": "absent"}, "not a virtual environment"),
        ({"options": {"taskset": {"cuont": 1}}}, "cuont"),
        ({"options": {"agent": {"harness": {"id": "bash"}}}}, "trust_code"),
    ],
)
def test_a_verifiers_mistake_is_one_message(tally, change, message):
    with pytest.raises(etude.InputError, match=message):
        etude.evaluate(env={"name": "verifiers", **tally, **change})


def test_a_verifiers_episode_that_runs_into_a_limit_is_truncated(tmp_path, tally):
    row = {"prompt": "Twice 1?", "answer": "2", "replies": [call("tally_double", number=1)]}
    recipe = {"rollout": {"max_turns": 4}}  # the recorded replies run out, as a context does
    options = {"taskset": {"tools": True}}
    (episode,) = graded(tmp_path, "verifiers", [row], recipe, options=options, **tally)
    assert (episode.error, episode.truncated) == (None, True)
