import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

import etude
from tests.training.toys import TASKS, lower_case


class Twice(etude.Env):
    """Two turns and a judge's question, and then its group is scored."""

    def __init__(self, kills: str = ""):
        self.kills, self.turns = kills, 0

    async def step(self, action):
        if self.kills and not os.path.exists(self.kills):
            open(self.kills, "w").close()
            os._exit(1)
        self.turns += 1
        asked = await self.ask("judge", action.text or "?", max_tokens=3)
        reward = lower_case(action.text, None) + len(asked)
        return etude.Step("Again.", reward, self.turns == 2, metrics={"pid": os.getpid()})

    def score_group(self, episodes, task):
        return [episode.reward + i / 100 for i, episode in enumerate(episodes)]


def test_workers_give_the_episodes_and_weights_of_one_process(train, caplog):
    def trained(workers):
        rollout = {"workers": workers, "tasks_per_step": 2, "group_size": 3}
        settings = {"deterministic": True, "eval_data": [{"prompt": "Unseen."}]}
        run = train(f"run{workers}", env=Twice, rollout=rollout, **settings)
        episodes = [*run.episodes(1), *run.episodes(2), *run.episodes(2, evaluation=True)]
        pids = {episode["metrics"].pop("pid") for episode in episodes}
        (weights,) = run.path.glob("checkpoints/*2/default/model.safetensors")
        return pids, episodes, weights.read_bytes()

    here, *expected = trained(0)
    elsewhere, *found = trained(2)
    assert found == expected
    assert here == {os.getpid()} and len(elsewhere) == 2 and not here & elsewhere
    assert not any(psutil.pid_exists(int(pid)) for pid in elsewhere)
    assert caplog.text.count("The role 'judge' is not under [roles]") == 2


def test_a_dead_worker_is_replaced_and_loses_no_episode(train, tmp_path, caplog):
    env = {"name": Twice, "kills": str(tmp_path / "killed")}
    run = train(env=env, steps=1, rollout={"workers": 1, "tasks_per_step": 2, "group_size": 2})
    assert (run.metrics[0]["episodes"], run.metrics[0]["unscored"]) == (4, 0)
    assert "Rollout worker 0 died. It is replaced" in caplog.text


def test_an_episode_that_kills_every_worker_costs_only_itself_even_in_lockstep(train):
    class Killer(etude.Env):
        def reset(self, task):
            self.kills = task.id == "kills"
            return task.messages

        def step(self, action):
            if self.kills:
                os._exit(1)
            time.sleep(0.3)
            error = httpx.HTTPStatusError("It pickles, one way.", request=None, response=None)
            return etude.Step(reward=len(action.text), done=True, info={"error": error})

    data = [{"id": name, "prompt": f"{name}."} for name in ("kills", "sound")]
    rollout = {"workers": 1, "tasks_per_step": 2, "group_size": 1}
    settings = {"deterministic": True, "algorithm": "reinforce++"}
    episodes = train(env=Killer, data=data, steps=1, rollout=rollout, **settings).episodes(1)
    errors = {episode["task_id"]: episode["error"] for episode in episodes}
    assert errors["sound"] is None and "lost 3 times" in errors["kills"]


def test_an_endpoint_s_outage_is_not_counted_against_an_episode_on_a_worker():
    class Flaky(etude.Env):
        async def step(self, action):
            await self.ask("judge", "Well?")

        def reset(self, task):
            return etude.Step(reward=1, done=True) if task.id == "sound" else task.messages

    class Down(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = {"name": "j", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        row = etude.evaluate(
            model={"script": f"{__name__}:hello"},
            env=Flaky,
            data=[{"id": "sound", "prompt": "A."}, {"id": "asks", "prompt": "B."}],
            policies={"judge": judge | {"retries": 0}},
            roles={"judge": "judge"},
            rollout={"workers": 1},
            quiet=True,
        )
        server.shutdown()
    assert (row["reward"], row["failed"], row["missing"]) == (1, 0, 1)


def hello(messages):
    return "Hello."


def test_a_template_that_a_worker_had_to_adapt_is_saved_adapted(train):
    class WithTool(etude.Env):
        def tools(self):
            return [etude.Tool("look", "Look around.", {}, lambda arguments: "Nothing.")]

        def step(self, action):
            return etude.Step(reward=lower_case(action.text, None), done=True)

    def saved(workers):
        rollout = {"workers": workers, "tasks_per_step": 1, "group_size": 2, "max_context": 1024}
        run = train(f"run{workers}", env=WithTool, steps=1, rollout=rollout)
        return next(run.path.glob("checkpoints/*/default/chat_template.jinja")).read_text()

    expected = saved(0)
    assert saved(1) == expected and "tool" in expected


def test_workers_are_processes_or_actors_and_not_both():
    with pytest.raises(etude.InputError, match="not both"):
        etude.train(env=lower_case, data=TASKS, rollout={"workers": 1}, cluster={"env_workers": 1})
