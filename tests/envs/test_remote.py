"""`etude env serve`, and Etude as its client. tests/envs/test_peers.py has the real openenv."""

import asyncio
import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import etude
from etude.envs.remote import client
from etude.rollout.policies.scripted import TextPolicy
from tests.envs.grading import call, graded, trained
from tests.envs.in_process import cli_in_process  # noqa: F401
from tests.servers import serving

OWN = Path(__file__).with_name("served_envs.py")
HEADERS = {"Authorization": "Bearer a-secret"}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("ETUDE_ENV_TOKEN", "a-secret")


def dial(url, **options):
    return connect(f"{url}/ws", proxy=None, **{"additional_headers": HEADERS, **options})


def send(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return json.loads(socket.recv(30))["data"]


def soon(condition):
    for _ in range(300):
        if condition():
            return True
        time.sleep(0.1)
    return False


def comparable(episode):
    return json.loads(json.dumps(episode.record(), default=repr))


def test_a_served_episode_equals_the_one_that_is_played_locally(tmp_path):
    scripts = [
        [call("price", count=2), "<tool_call>{</tool_call>", "<think>Hm</think>Five", "Yes"],
        ["Five", "?"],
        ["Five"],
        ["fail"],
    ]
    rows = [{"prompt": "Go", "colour": "red", "replies": replies} for replies in scripts]
    with serving(f"{OWN}:Shop") as server:
        *served, failed = graded(tmp_path, server.url, rows)
    assert list(map(comparable, served)) == list(
        map(comparable, graded(tmp_path, f"{OWN}:Shop", rows)[:3])
    )
    assert served[0].rewards == {"buyer": -0.75, "seller": 1} and served[2].truncated
    assert failed.reward is None and "no stock" in failed.error


def test_roles_that_act_at_once_are_served_too(tmp_path):
    meeting = f"{OWN.parents[2]}/examples/meeting.py:Meeting"
    row = {"host": ["Monday"], "guest": ["Monday"], "answer": "Monday"}
    rows = [row | {"replies": ["Hi.", "Hello.", "Monday", last]} for last in ("Monday", "No")]
    with serving(meeting) as server:
        served = graded(tmp_path, server.url, rows)
    assert list(map(comparable, served)) == list(map(comparable, graded(tmp_path, meeting, rows)))
    assert [episode.rewards["guest"] for episode in served] == [1, 0]


@pytest.mark.slow
def test_a_steps_choice_holds_the_replies_to_a_served_environment(tiny, tmp_path):
    with serving("gomoku", "env.view=moves", "env.legal_only=true", "env.eval_tasks=0") as server:
        assert trained(tiny, tmp_path, server.url).metrics[0]["env/valid_actions"] == 1


def test_it_trains_on_the_servers_tasks_and_notices_a_change(tiny, tmp_path, caplog):
    small = ["env.train_tasks=8", "env.eval_tasks=2"]
    settings = {"rollout": {"max_context": 1024}, "eval": {"every": 1}}
    with serving("calculator", *small) as server:
        assert trained(tiny, tmp_path, server.url, **settings).evals[0]["tasks"] == 2
        listed = httpx.post(
            f"http{server.url[2:]}/env/tasks",
            json={"split": "eval"},
            headers=HEADERS,
            trust_env=False,
        )
        assert "answer" not in listed.json()["tasks"][0]
    with serving("calculator", *small) as server:  # at another port
        run = trained(tiny, tmp_path, server.url, steps=2, **settings)
    assert len(run.metrics) == 2 and "has changed" not in caplog.text
    assert "a-secret" not in "".join(
        (run.path / name).read_text() for name in ("run.json", "recipe.toml")
    )
    with (
        serving("calculator", "env.train_tasks=9") as server,
        pytest.raises(etude.InputError, match="not the same"),
    ):
        trained(tiny, tmp_path, server.url, steps=3, **settings)


def test_a_servers_version_covers_its_settings_and_its_turn_limit_is_the_trainers(tmp_path):
    versions = set()
    for prompt in ("One", "Two"):
        with serving(
            f"{OWN}:Marks", "rollout.max_turns=1", f"env.system_prompt={prompt}"
        ) as server:
            versions.add(
                client.ServerInfo.at(server.url, "ETUDE_ENV_TOKEN").fetch("metadata")["version"]
            )
            rows = [{"mark": str(tmp_path / "mark"), "replies": ["a"] * 3}]
            assert graded(tmp_path, server.url, rows)[0].reward == 3
    assert len(versions) == 2


def test_asks_and_group_scores_cross_the_wire(tiny, tmp_path):
    judge = {"policies": {"j": {"name": tiny()}}, "roles": {"judge": "j"}}
    with serving(f"{OWN}:Ranked") as server:
        with pytest.raises(etude.InputError, match="asks the role judge"):
            trained(tiny, tmp_path, server.url, [{"prompt": "Go"}])
        run = trained(tiny, tmp_path, server.url, [{"prompt": "Go"}], **judge)
    assert [len(e["turns"]) for e in run.episodes(1)] == [1] * 4
    assert sorted(e["reward"] for e in run.episodes(1)) == [0, 0, 1, 1]
    assert all(len(e["turns"][0]["info"]["verdict"]) <= 6 for e in run.episodes(1))


def test_an_agent_can_be_served(tiny, tmp_path):
    with serving(f"{OWN}:summariser") as server:
        for episode in trained(tiny, tmp_path, server.url, [{"prompt": "Go"}]).episodes(1):
            assert [(t["role"], t["thread"], t["end"] > 0) for t in episode["turns"]] == [
                ("agent", 0, True),
                ("user", 0, False),
                ("agent", 1, True),
            ]
            assert episode["reward"] == len(episode["turns"][0]["text"])


def test_a_token_is_needed_and_a_mistake_leaves_the_connection_open(tmp_path, monkeypatch, cli):
    with serving("qa", "--message-mb=1") as server:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            with pytest.raises(InvalidStatus), dial(server.url, additional_headers=headers):
                pass
        with dial(server.url) as socket:
            for text in ("{", "[]", '{"type": "step", "data": 1}', "[" * 100_000):
                socket.send(text)
                assert json.loads(socket.recv())["data"]["code"] == "INVALID_JSON"
            assert send(socket, "dance")["code"] == "UNKNOWN_TYPE"
            assert send(socket, "step", message="Hi")["code"] == "SESSION_ERROR"
            assert "no train tasks" in send(socket, "reset")["message"]
            assert "no answer" in send(socket, "reset", task={"prompt": "Who?"})["message"]
            task = {"prompt": "Who?", "answer": "Ada"}
            assert "data URL" in send(socket, "reset", task=task | {"images": ["a.png"]})["message"]
            assert send(socket, "reset", task=task)["observation"]["text"].startswith("Who?")
            assert send(socket, "step", text="Ada")["code"] == "VALIDATION_ERROR"
            assert send(socket, "step", message="Ada")["reward"] == 1
            with pytest.raises(ConnectionClosed):
                send(socket, "reset", task={"prompt": "x" * (2 << 20)})
        monkeypatch.setenv("ETUDE_ENV_TOKEN", "wrong")
        assert "ETUDE_ENV_TOKEN" in cli("env", "tasks", server.url, status=2).stderr
        taken = cli("env", "serve", "qa", f"--port={server.url.rpartition(':')[2]}", status=2)
        assert "already in use" in taken.stderr
    said = cli("train", server.url, status=2).stderr
    assert "etude env serve" in said and len(said.splitlines()) == 1
    assert (
        "only for loopback"
        in cli("env", "serve", "qa", "--no-token", "--host=0.0.0.0", status=2).stderr
    )


def test_with_no_token_set_one_is_made_and_without_one_no_web_page_gets_in(monkeypatch):
    monkeypatch.delenv("ETUDE_ENV_TOKEN")
    with serving("calculator") as server:
        made = {"Authorization": f"Bearer {server.stdout.readline().strip().partition('=')[2]}"}
        with dial(server.url, additional_headers=made) as socket:
            assert send(socket, "reset", seed=3) == send(socket, "reset", split="train", index=3)
    with serving("calculator", "--no-token") as server:
        with dial(server.url, additional_headers={}) as socket:
            assert not send(socket, "reset")["done"]
        with pytest.raises(InvalidStatus), dial(server.url, origin="http://localhost:9"):
            pass


def test_an_abandoned_episode_expires_and_a_dropped_one_is_closed(tmp_path):
    with (
        serving(f"{OWN}:Marks", "--idle-seconds=1", "--max-episodes=2") as server,
        ExitStack() as stack,
    ):
        idle, dropped = (stack.enter_context(dial(server.url)) for _ in range(2))
        for socket, name in ((idle, "idle"), (dropped, "dropped")):
            send(socket, "reset", task={"mark": str(tmp_path / name)})
        with dial(server.url) as third:
            assert json.loads(third.recv())["data"]["code"] == "CAPACITY_REACHED"
        dropped.close_socket()
        with pytest.raises(ConnectionClosed, match="expired"):
            idle.recv(30)
        assert soon((tmp_path / "idle").exists) and soon((tmp_path / "dropped").exists)


def test_episodes_wait_for_a_slot_and_outlast_a_slow_model(tmp_path, monkeypatch):
    reply = TextPolicy.reply

    async def slowly(*arguments):
        await asyncio.sleep(1.5 if arguments[1][0]["content"].startswith("Slow") else 0.1)
        return await reply(*arguments)

    monkeypatch.setattr(TextPolicy, "reply", slowly)
    rows = [{"prompt": prompt, "answer": "a", "reply": "a"} for prompt in ["Slow"] + ["Quick"] * 9]
    with serving("qa", "--max-episodes=2", "--idle-seconds=1") as server:
        assert [episode.reward for episode in graded(tmp_path, server.url, rows)] == [1] * 10


def test_a_dropped_connection_costs_only_its_own_episode(tmp_path, monkeypatch):
    exchange = client.EnvConnection.exchange

    async def cutting(connection, kind, data=None):
        if data and data.get("message") == "cut":
            connection._socket.transport.abort()
        return await exchange(connection, kind, data)

    monkeypatch.setattr(client.EnvConnection, "exchange", cutting)
    rows = [{"mark": str(tmp_path / reply), "replies": ["a", reply]} for reply in ("b", "cut", "c")]
    with serving(f"{OWN}:Marks") as server:
        episodes = graded(tmp_path, server.url, rows)
        assert [episode.reward for episode in episodes] == [2, None, 2]
        assert "was lost" in episodes[1].error and soon((tmp_path / "cut").exists)
        (episode,) = graded(tmp_path, server.url, [{"mark": "x", "replies": ["a", "crash"]}])
        assert episode.reward is None


def test_tls(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with serving("qa", f"--tls-cert={certificate}", f"--tls-key={key}") as server:
        (episode,) = graded(tmp_path, server.url, [{"prompt": "Who?", "answer": "a", "reply": "a"}])
    assert server.url.startswith("wss://") and episode.reward == 1


@pytest.mark.parametrize("address", ["ws://", "ws://a:b@127.0.0.1:1", "ws://127.0.0.1:port"])
def test_a_malformed_address(address):
    with pytest.raises(etude.InputError, match="ws://HOST:PORT"):
        etude.evaluate(env=address)


def test_the_usual_token_goes_only_to_a_server_that_asks_for_one(monkeypatch):
    monkeypatch.setenv("OTHER", "named")
    with serving("calculator", "--no-token") as open_one, serving("calculator") as guarded:
        assert client.ServerInfo.at(open_one.url, "ETUDE_ENV_TOKEN").token == ""
        assert client.ServerInfo.at(open_one.url, "OTHER").token == "named"
        assert client.ServerInfo.at(guarded.url, "ETUDE_ENV_TOKEN").token == "a-secret"
