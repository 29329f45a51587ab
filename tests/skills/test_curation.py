"""Streams, with scripts as curator, executor and judge; and then with a model in training."""

import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import etude
from etude.skills.config import SkillsConfig
from etude.skills.curator import Attempt
from etude.skills.grouping import streams, tasks_of
from etude.skills.logs import attempt_of, attempts_in
from etude.skills.scripts import edit_at_random, note_a_line
from etude.skills.stream import StreamStats
from etude.training.api import recipe_of
from etude.training.launch import workload_of
from etude.training.offline import run_evaluation
from etude.training.recipe import load_recipe
from tests.envs.in_process import cli_in_process  # noqa: F401
from tests.test_docs import ROOT
from tests.tiny import plain_scores, save_model, stock
from tests.training.toys import weights_of

PLAYERS = """
import json, re

def call(tool, **arguments):
    written = json.dumps({"name": tool + "_skill", "arguments": arguments})
    return f"<tool_call>{written}</tool_call>"

def executor(messages):
    found = re.search(r"are (\\w+)\\.", messages[-1]["content"])
    return found[1] if found else "I cannot tell"

def curator(messages):
    text = messages[-1]["content"]
    town, colour = re.findall(r"labels for (\\w+) are (\\w+)", text)[-1]
    if "Skill " in text:
        return call("delete", name=town.lower()) + call("update", name="unseen", content="x")
    good = call("insert", name=town.lower(), content=f"The labels for {town} are {colour}.")
    return good + call("insert", name="../out", content="x") + "<tool_call>{</tool_call>"

def keeper(messages):
    return "" if "Skill " in messages[-1]["content"] else curator(messages)

def rewriter(messages):
    text = messages[-1]["content"]
    fact = re.findall(r"The labels for \\w+ are \\w+\\.", text)[-1]
    if text.startswith("Skill a:\\n" + fact):
        return ""
    return call("update" if "Skill a:" in text else "insert", name="a", content=fact)

def hoarder(messages):
    return "" if "Skill a:" in messages[-1]["content"] else rewriter(messages)

def judge(messages):
    return "Score: 7"

def labeller(messages):
    return "Fruit, sums." if "apple" in messages[-1]["content"] else "- cars\\n- roads"
"""
RECIPE = """
model.script = "players.py:curator"
policies.executor.script = "players.py:executor"
policies.judge.script = "players.py:judge"
roles = {executor = "executor", judge = "judge"}
[env]
name = "parcels"
train_tasks = 3
eval_tasks = 2
parcels = 3
skills = {curate = true, group_by = "town", stream = 3}
"""
CHAT = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "players.py").write_text(PLAYERS)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)


def played(model=None, env=None, data=None, **settings):
    recipe, given = recipe_of("recipe.toml", model, env, data, None, settings)
    return run_evaluation(recipe, workload_of(recipe, given), True)[1][0][0]


def test_the_four_reward_parts_against_values_computed_by_hand():
    stats = StreamStats(
        solved=[True, False, True, True, False],
        edits=[{"tool": "insert_skill"}] * 3 + [{"tool": "x", "error": "no"}],
        judged=[0.2, 0.6],
        sizes=[(10, 100), (60, 200)],
    )
    parts = {"success": 0.5, "valid": 0.75, "judge": 0.4, "compression": 0.8}
    assert stats.parts() == pytest.approx(parts)
    assert stats.reward(SkillsConfig()) == pytest.approx(0.5 + 0.02 - 0.25 - 0.01)
    weights = {"success_weight": 2, "valid_weight": 0, "judge_weight": 1, "compression_weight": 10}
    assert stats.reward(SkillsConfig(curate=True, **weights)) == pytest.approx(1 + 0.2 - 2)


@pytest.mark.parametrize("solved", [False, True])
def test_skills_that_help_no_one_earn_less_than_silence(solved):
    config = SkillsConfig(curate=True)
    silent = StreamStats([solved] * 3, sizes=[(0, 100)] * 2)
    junk = StreamStats(
        [solved] * 3, [], [{"tool": "insert_skill"}] * 2, [0.0], [(5, 100), (10, 100)]
    )
    assert junk.reward(config) < silent.reward(config) == solved
    praised = StreamStats([False] * 3, [], junk.edits, [1.0], junk.sizes)
    assert praised.reward(config) < 0


def test_a_stream_pays_the_curator_by_how_later_tasks_go(tmp_path):
    """The skill is there for the second task and deleted before the third."""
    episode = played()
    first = episode.conversations["curator"]
    town, colour = re.search(r"labels for (\w+) are (\w+)", first[1]["content"]).groups()
    skill = f"Skill {town.lower()}:\nThe labels for {town} are {colour}."
    read = len(first[0]["content"] + first[1]["content"])
    compression = (1 - (len(skill) // 4) / (read // 4) + 1) / 2
    assert episode.metrics == pytest.approx(
        {"success": 0.5, "valid": 2 / 5, "judge": 0.7, "compression": compression}
        | {"inserts": 1, "updates": 0, "deletes": 1, "invalid_calls": 3, "first_success": 0}
        | {"executor_steps": 1, "library_tokens": 0, "library_skills": 0}
    )
    assert episode.reward == pytest.approx(0.5 + 0.035 - 0.6 - 0.05 * (1 - compression))
    assert [turn.role[0] for turn in episode.turns] == list("ecece")
    assert episode.conversations["executor#1"][3]["content"].startswith(skill + "\n\nWhich")
    assert first[1]["content"].startswith("Attempt:\nuser: Which colour are the labels for " + town)
    assert first[1]["content"].endswith("Result: failed") and not list(tmp_path.glob("**/out"))


def test_a_curator_that_says_nothing_does_not_end_the_stream():
    model = {"script": "etude.skills.scripts:keep_nothing"}
    episode = played(model, {"parcels": 8, "skills": {"stream": 8}}, rollout={"max_turns": 1})
    assert sum(turn.role == "executor" for turn in episode.turns) == 8
    assert episode.reward == 0 and not episode.truncated


def test_any_environment_is_wrapped_with_its_tools_and_its_own_way_of_playing():
    async def agent(task, episode):
        said = await episode.reply(messages := [{"role": "user", "content": task.prompt}])
        again = await episode.reply([*messages, said, {"role": "user", "content": "are sure."}])
        return float(said["content"] == "so" and again["content"] == "sure")

    rows = [{"prompt": text} for text in ("Things are so.", "Things?")]
    recipe, given = recipe_of(
        None,
        {"script": "etude.skills.scripts:store_successes"},
        {"name": agent, "skills": {"curate": True, "judge_weight": 0}},
        rows,
        None,
        {"policies": {"e": {"script": "players.py:executor"}}, "roles": {"executor": "e"}},
    )
    episode = run_evaluation(recipe, workload_of(recipe, given), True)[1][0][0]
    assert (episode.metrics["success"], episode.metrics["executor_steps"]) == (1, 2)
    assert episode.conversations["executor#1"][0]["content"].count("Skill success-") == 1


def test_a_fault_in_a_task_leaves_its_stream_unscored(tmp_path):
    (tmp_path / "players.py").write_text(PLAYERS + "def executor(messages):\n    1 / 0\n")
    with pytest.raises(etude.EtudeError, match=r"its task \w+-\w+ went unscored .*ZeroDivision"):
        played()


def grouped(rows, **settings):
    tasks = [etude.Task(i, row.get("prompt"), row=row) for i, row in enumerate(rows)]
    made = streams(tasks, SkillsConfig(curate=True, **settings))
    return [sorted(task.id for task in tasks_of(stream)) for stream in made]


def test_tasks_are_grouped_by_a_column_by_likeness_or_by_attributes(caplog):
    rows = [{"kind": "a"}] * 23 + [{"kind": "b"}] * 2 + [{"kind": "c"}]
    assert list(map(len, grouped(rows, group_by="kind"))) == [11, 12, 2]
    assert "1 tasks are left out" in caplog.text
    prompts = ["red apples", "fast cars", "green apples", "slow cars", "apples", "nothing alike"]
    assert grouped([{"prompt": p} for p in prompts], stream=3) == [[0, 2, 4], [1, 3, 5]]
    tags = [["a", "b"], '["x", "y"]', ["y"], ["b", "c"]]
    assert grouped([{"tags": own} for own in tags], group_by="tags", stream=2) == [[0, 3], [1, 2]]
    with pytest.raises(etude.InputError, match=r"task 0 has no 'knd'.*kind"):
        grouped(rows, group_by="knd")


def test_a_stale_stream_opens_with_a_task_of_another_group():
    tasks = [etude.Task(i, row={"kind": i // 4}) for i in range(16)]
    config = SkillsConfig(curate=True, group_by="kind", stream=2, stale=0.75)
    kinds = [[task["kind"] for task in tasks_of(own)] for own in streams(tasks, config)]
    assert sorted(map(len, kinds)) == [2] * 2 + [3] * 6
    assert all(own[-1] == own[-2] and len(set(own)) == len(own) - 1 for own in kinds)
    with pytest.raises(etude.InputError, match="stale needs a task of another group"):
        streams(tasks[:4], config)


def test_in_a_stale_stream_only_a_curator_that_updates_is_paid():
    env = {"eval_tasks": 4, "skills": {"stale": 1}}
    scores = {
        name: etude.evaluate("recipe.toml", model={"script": f"players.py:{name}"}, env=env)
        for name in ("rewriter", "hoarder")
    }
    keys = ["env/stale_success", "env/updates", "env/stale_kept", "env/first_success"]
    assert [scores["rewriter"][key] for key in keys] == [1, 1, 0, 0]
    assert scores["hoarder"]["env/stale_kept"] == 1 and scores["hoarder"]["env/success"] < 0.5


def test_the_warm_start_shows_every_call():
    text = "Skill old:\nTea.\n\nAttempt:\nuser: Any milk?\nassistant: No.\n\nResult: failed"
    replies = [edit_at_random([{"content": text}], random.Random(i)) for i in range(40)]
    assert {tuple(re.findall(r'(\w+)_skill.*?"name": "(.*?)"', own)) for own in replies} == {
        (),
        (("insert", "any-milk"),),
        (("update", "old"),),
        (("delete", "old"), ("insert", "any-milk")),
    }


def test_curators_are_compared_by_success_over_seeds_with_steps_beside_it(cli):
    for out, script in {"a": "curator", "b1": "rewriter", "b2": "curator"}.items():
        etude.evaluate("recipe.toml", model={"script": f"players.py:{script}"}, out=out, quiet=True)
    found = etude.compare("a", ["b1", "b2"])
    assert (found["measure"], found["b"]["seeds"]) == ("env/success", [1, 0.5])
    assert found["difference"] == 0.25 and (found["steps"]["a"], found["steps"]["b"]) == (1, 1)
    assert found["interval"][1] > 0.25 + 12.7 * 0.25  # two seeds say little
    assert found["notes"] == ["The seeds of B also differ in model.script."]
    said = cli("compare", "a", "b1,b2", "--measure", "env/deletes").stdout
    assert "2 seeds (0.000, 1.000)" in said and "B - A: -0.500" in said
    assert "Steps a task: A 1.00, B 1.00" in cli("compare", "a", "b1").stdout
    assert "env/deletes" in cli("compare", "a", "b1", "--measure=env/delete", status=2).stderr
    assert "names one run twice" in cli("compare", "a", "b1,./b1", status=2).stderr


@pytest.mark.parametrize("name", ["math", "shop"])
def test_a_built_in_recipe_plays_a_stream_of_real_tasks(real_data, name):
    shop = {"data": "webshop/instructions.jsonl", "products": "webshop/products.jsonl"}
    files = shop if name == "shop" else {"data": "gsm8k/test.jsonl"}
    env = {key: str(real_data / file) for key, file in files.items()}
    env = load_recipe(f"skills-{name}", {"env": env}).env.model_dump()
    players = load_recipe("recipe.toml", {}).model_dump(include={"policies", "roles"})
    model = {"script": "etude.skills.scripts:note_a_line"}
    scored = etude.evaluate(model=model, env=env, eval={"tasks": 1}, quiet=True, **players)
    assert scored["env/inserts"] >= 1 and scored["turns"] >= 9 and scored["env/judge"] > 0


def test_a_model_labels_tasks_to_group_them_by(cli, tmp_path):
    (tmp_path / "t.csv").write_text("prompt,answer\nAn apple,1\nA van,2\nTwo apples,3\nA bus,4\n")
    cli("skills", "label", "qa", "l.jsonl", "env.data=t.csv", "model.script=players.py:labeller")
    rows = list(map(json.loads, (tmp_path / "l.jsonl").read_text().splitlines()))
    assert rows[1] == {"prompt": "A van", "answer": "2", "attributes": ["cars", "roads"]}
    assert grouped(rows, group_by="attributes", stream=2) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    "cluster", [{}, pytest.param({"env_workers": 1}, marks=pytest.mark.cluster)], ids=str
)
def test_only_the_curator_is_trained_and_the_executors_weights_do_not_change(tmp_path, cluster):
    model = save_model(tmp_path / "model", max_position_embeddings=2048)
    skills = {"executor_max_tokens": 4, "executor_temperature": 1.0, "curator_prompt": "Go."}
    run = etude.train(
        "parcels",
        model=model,
        policies={"executor": {"name": model}},
        env={"train_tasks": 1, "eval_tasks": 0, "parcels": 2, "skills": skills},
        rollout={"max_tokens": 4, "tasks_per_step": 1, "group_size": 2},
        algorithm={"entropy_weight": 1.0},
        optimizer={"lr": 0.1},
        cluster=cluster,
        steps=2,
        quiet=True,
    )
    assert weights_of(run) != (model / "model.safetensors").read_bytes()
    assert [p.name for p in run.path.glob("checkpoints/*/*/")] == ["default"]
    before, after = run.episodes(1)[0], run.episodes(2)[0]
    assert before["conversations"]["executor"] == after["conversations"]["executor"]
    assert [t["role"] for t in before["turns"] if t["end"]] == ["curator"]
    turn, (tokens,) = before["turns"][1], before["branches"]
    scores = plain_scores(stock(model), tokens, range(turn["start"], turn["end"]))[0]
    assert torch.allclose(scores, torch.tensor(turn["logprobs"]), atol=1e-4)
    assert run.metrics[0]["env/compression"] == 1 and "env/judge" not in run.metrics[0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"roles": {"executor": "default", "x": "executor"}}, "executor must be frozen"),
        ({"env": {"skills": {"judge_weight": 1}}}, "Or set env.skills.judge_weight = 0"),
        ({"env": {"skills": {"library": "x"}}}, "cannot be set too"),
        ({"env": {"skills": {"curate": False}}}, "env.skills.group_by needs env.skills.curate"),
    ],
)
def test_what_cannot_work_is_refused(settings, said):
    with pytest.raises(etude.InputError, match=said):
        etude.train("parcels", **settings)


def test_a_library_is_learned_from_a_stream_and_then_scored_with_and_without(cli, tmp_path):
    keys = ["model.script=players.py:keeper", "rollout.workers=1"]  # a worker has no such library
    said = cli("skills", "learn", "lib", "recipe.toml", *keys).stdout
    library = etude.Skills("lib")
    assert said == "1 inserts, 0 updates, 0 deletes, 2 invalid calls\n"  # the rest find that skill
    town = library.skills()[0].content.split()[3]
    rows = [{"prompt": f"{name}?", "answer": "x", "town": name} for name in (town, "Oslo")]
    rows[0]["answer"] = library.skills()[0].content.split()[-1][:-1]
    before = sorted(library.path.rglob("*"))
    env = {"name": "parcels", "skills": {"library": "lib"}}
    scored = etude.evaluate(model={"script": "players.py:executor"}, env=env, data=rows, quiet=True)
    assert (scored["reward"], scored["env/without_skills"], scored["skills_gain"]) == (0.5, 0, 0.5)
    assert scored["skills_gain_interval"] and sorted(library.path.rglob("*")) == before


def test_a_curators_valid_turns_warm_another_up(cli, tmp_path):
    script = "model.script=etude.skills.scripts:note_a_line"
    assert (
        "Wrote 3 chats"
        in cli("skills", "examples", "recipe.toml", "w.jsonl", script, "--streams=2").stdout
    )
    chat = json.loads((tmp_path / "w.jsonl").read_text().splitlines()[1])
    assert chat["messages"][-1]["tool_calls"][0]["function"]["name"] == "insert_skill"
    assert [tool["function"]["name"] for tool in chat["tools"]] == [
        *("insert_skill", "update_skill", "delete_skill")
    ]


def test_chat_logs_are_read_as_people_keep_them():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{broken"}}
    picture = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Tea? "}, picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
    ]
    row = {"request": {"messages": messages}, "response": {"choices": [{"message": CHAT[1]}]}}
    assert attempt_of(row | {"Success": "False"}).shown(SkillsConfig()) == (
        "Attempt:\nuser: Tea? [image_url]\nassistant: f({broken)\ntool: 7\nassistant: Yes."
        "\n\nResult: failed"
    )
    long = Attempt("", [{"role": "user", "content": "a" * 5000 + "b" * 5000}], None)
    assert len(long.shown(SkillsConfig())) < 6100


@pytest.fixture
def endpoint():
    """It always writes one skill, as a hosted model's API would say so."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tool = asked["tools"]["Skill tea" in asked["messages"][-1]["content"]]["function"]
            arguments = json.dumps({"name": "tea", "content": f"Tea by {tool['name']}."})
            call = {"function": {"name": tool["name"], "arguments": arguments}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": {"tool_calls": [call]}}]}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_an_endpoint_curates_chat_logs(cli, tmp_path, endpoint):
    (tmp_path / "logs.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 3)
    learn = ["skills", "learn", "lib", "model.name=m", f"model.base_url={endpoint}", "--episodes"]
    assert cli(*learn, "logs.jsonl").stdout == "1 inserts, 1 updates, 0 deletes, 1 invalid calls\n"
    (tmp_path / "bad.jsonl").write_text(json.dumps({"messages": CHAT[:1]}))
    assert "bad.jsonl, line 1 is not a conversation" in cli(*learn, "bad.jsonl", status=2).stderr
    calls = etude.Skills("own").learn(CHAT, 1, curator={"name": "m", "base_url": endpoint})
    assert calls == [{"tool": "insert_skill", "name": "tea"}]


def test_a_judge_that_thinks_can_be_given_the_tokens(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            content = "<think>Hm." + ("</think>Score: 7" if asked["max_tokens"] > 1000 else "")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hosted = f'judge = {{name = "m", base_url = "http://127.0.0.1:{server.server_port}"}}'
        (tmp_path / "recipe.toml").write_text(re.sub("judge.script = .*", hosted, RECIPE))
        with pytest.raises(etude.EtudeError, match="no answer in its 512 tokens"):
            played()
        for name in ("alfworld", "webshop", "math"):
            tokens = load_recipe(f"skills-{name}-8b", {}).env.skills.judge_max_tokens
            assert played(env={"skills": {"judge_max_tokens": tokens}}).metrics["judge"] == 0.7
        server.shutdown()


def test_an_insert_whose_name_is_taken_is_not_lost():
    (library := etude.Skills("lib")).insert("note-1", "Unrelated.")
    calls = library.learn(CHAT, curator=note_a_line)
    assert [(c["name"], "error" in c) for c in calls] == [("note-1", True), ("note-2", False)]


def test_what_a_turn_writes_and_deletes_again_is_not_judged(tmp_path):
    churn = "call('insert', name='a', content='b') + call('delete', name='a')"
    (tmp_path / "players.py").write_text(f"{PLAYERS}def curator(messages):\n    return {churn}\n")
    assert played().metrics["judge"] == 0


def test_a_streams_record_is_read_as_its_executors_attempts(tmp_path, caplog):
    failed = {"request": {"messages": CHAT[:1]}, "response": {"error": "busy"}}
    (tmp_path / "l.jsonl").write_text(f"{json.dumps(played().record())}\n{json.dumps(failed)}\n")
    attempts = attempts_in(tmp_path / "l.jsonl")
    assert [(len(own.messages), own.reward) for own in attempts] == [(3, 0), (3, 1), (3, 0)]
    assert "1 rows are left out" in caplog.text


def test_only_what_was_scored_both_ways_is_paired():
    class Grouped(etude.Env):
        def step(self, action):
            return etude.Step(done=True)

        def score_group(self, episodes, task):
            return [1.0] * len(episodes)

    etude.Skills("lib").insert("tea", "Teas are good.")
    etude.Skills("lib").insert("long", "Teas are bad. " * 1000)
    rows = [{"prompt": text, "answer": "good"} for text in ("Teas?", *"abcdefghi")]

    def score(env):
        own = {"name": env, "skills": {"library": "lib"}}
        return etude.evaluate(
            model={"script": "players.py:executor"}, env=own, data=rows, quiet=True
        )

    assert "skills_gain" not in score(Grouped)
    assert score("qa")["skills_gain_interval"] == pytest.approx([0.1 - 0.196, 0.1 + 0.196])


def test_skills_that_leave_no_room_fail_their_task(tmp_path):
    cramped = """
def executor(messages, roomy=executor):
    if "Skill " in messages[-1]["content"]:
        raise __import__("etude").ContextFull("there is no room")
    return roomy(messages)
"""
    (tmp_path / "players.py").write_text(PLAYERS + cramped)
    episode = played({"script": "players.py:rewriter"})
    assert episode.error is None and episode.metrics["success"] == 0
    etude.Skills("lib").insert("tea", "Teas help.")
    rows = [{"prompt": f"{name} are good.", "answer": "good"} for name in ("Teas", "Cars")]
    env = {"name": "qa", "skills": {"library": "lib"}}
    scored = etude.evaluate(model={"script": "players.py:executor"}, env=env, data=rows, quiet=True)
    assert (scored["failed"], scored["env/without_skills"], scored["skills_gain"]) == (1, 1, -0.5)


def test_a_curator_whose_skill_changed_meanwhile_reads_it_again():
    ours, theirs = etude.Skills("lib"), etude.Skills("lib")
    ours.insert("tea", "Tea.")

    def curator(messages):
        shown = messages[-1]["content"].split("\n")[1]
        if "milk" not in shown:
            theirs.update("tea", "Tea. With milk.")
        call = {"name": "update_skill", "arguments": {"name": "tea", "content": shown + " Hot."}}
        return f"<tool_call>{json.dumps(call)}</tool_call>"

    assert ["error" in call for call in ours.learn(CHAT, curator=curator)] == [True, False]
    assert theirs.get("tea").content == "Tea. With milk. Hot."


def test_the_manuals_example():
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/skills.md").read_text(), re.S)
    exec(script, scope := {})
    assert "metres" in scope["advice"]
