"""`etude env check`: each fault is planted in one task, which must be the one that is named."""

import json

import pytest

from etude.tools.audit import audit
from etude.training.recipe import load_recipe
from tests.envs.in_process import cli_in_process  # noqa: F401

FLAWED = """
import itertools, etude
tick = itertools.count()

class Flawed(etude.Env):
    def reset(self, task):
        self.task = task
        return f"{task.get('passage', '')} {task.prompt}"

    def step(self, action):
        name, right = self.task.id, action.text == f"<answer>{self.task.answer}</answer>"
        if name == "error" and not action.text:
            return action.text[0]
        reward = {
            "gold": 0,
            "wrong": "<answer>" in action.text,
            "empty": right or not action.text,
            "nonsense": bool(action.text),
            "repeat": right * (1 + next(tick)),
        }.get(name, right)
        return etude.Step("Again.", reward * (len(action.messages) == 2), name != "endless")
"""


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def found(name, most=1000, recipe=None, **env):
    result = audit(load_recipe(None, {"env": {"name": name, **env}, **(recipe or {})}), most)
    return [(finding["kind"], finding["task"]) for finding in result.findings]


def test_each_fault_is_found_and_names_its_task(tmp_path, cli):
    (tmp_path / "own.py").write_text(FLAWED)
    names = ["sound", "error", "gold", "empty", "nonsense", "wrong", "repeat", "endless"]
    rows = [{"id": name, "prompt": f"Task {name}", "answer": name} for name in names]
    write(
        tmp_path / "train.jsonl", [*rows, {"id": "long", "prompt": "word " * 5000, "answer": "a"}]
    )
    twin = {"id": "twin", "prompt": "task  SOUND", "answer": "sound"}
    write(tmp_path / "test.jsonl", [twin, rows[0] | {"id": "other", "passage": "Another."}])
    command = ["env", "check", "own.py:Flawed", "train.jsonl", "env.eval_data=test.jsonl"]
    result = json.loads(cli(*command, "--json", status=1).stdout)
    assert [(finding["kind"], finding["task"]) for finding in result["findings"]] == [
        ("error", "error"),
        ("gold", "gold"),
        ("junk", "empty"),
        ("junk", "nonsense"),
        ("wrong", "wrong"),
        ("repeat", "repeat"),
        ("shared", "twin"),
        ("long", "long"),
        ("endless", "endless"),
    ]
    said = cli(*command, status=1).stdout
    assert (
        "task twin (eval): it is training task sound" in said and "9 findings in 11 of 11" in said
    )


def test_the_longest_prompt_is_found_beside_a_sample_and_counted_by_the_tokenizer(tmp_path, tiny):
    rows = [{"id": i, "prompt": f"{i}?" + "é" * 100 * (i == 77), "answer": "a"} for i in range(300)]
    write(tmp_path / "a.jsonl", rows)
    recipe = {"rollout": {"max_context": 200, "max_tokens": 8}}
    assert found("qa", 5, recipe, data=tmp_path / "a.jsonl") == []
    recipe["model"] = {"name": tiny()}  # a token a byte
    assert found("qa", 5, recipe, data=tmp_path / "a.jsonl") == [("long", 77)]


def test_a_solution_that_is_too_long_for_the_run_and_what_cannot_be_checked(tmp_path):
    (tmp_path / "own.py").write_text(
        "import etude\nclass Walk(etude.Env):\n"
        "    def solution(self, task):\n        return ['on'] * 4\n"
        "    def step(self, action):\n"
        "        won = [m['content'] for m in action.messages].count('on') == 4\n"
        "        return etude.Step('And?', won, won)\n"
        "async def agent(task, episode):\n"
        "    await episode.reply((await episode.reply('Hi', role='user'))['content'])\n"
        "    return 1\n"
        "def sized(completion_ids):\n    return list(map(len, completion_ids))\n"
    )
    write(data := tmp_path / "a.jsonl", [{"prompt": "Go"}])
    assert found(f"{tmp_path}/own.py:Walk", data=data) == []
    assert found(f"{tmp_path}/own.py:Walk", 9, {"rollout": {"max_turns": 3}}, data=data) == [
        ("gold", 0)
    ]
    for name in ("agent", "sized"):
        result = audit(load_recipe(f"{tmp_path}/own.py:{name}", {"env": {"data": data}}), 9)
        assert not result.findings and "Rewards were not checked" in str(result.notes)


@pytest.mark.parametrize("game", ["CartPole-v1", "Taxi-v4"])
def test_a_games_own_limit_and_drawn_actions_are_no_faults(game):
    assert found("gymnasium", id=game, train_tasks=2, eval_tasks=1) == []


def test_a_guessing_game_that_its_answer_ends_is_sound(tmp_path):
    (tmp_path / "own.py").write_text(
        "import etude\nclass Guess(etude.Env):\n"
        "    def reset(self, task):\n        self.secret = task['answer']\n"
        "        return 'Guess.'\n"
        "    def step(self, action):\n        won = action.text == self.secret\n"
        "        return etude.Step('No.', 0 if won else -1, won)\n"
    )
    write(tmp_path / "a.jsonl", [{"id": i, "answer": answer} for i, answer in enumerate("123")])
    write(tmp_path / "b.jsonl", [{"id": "x", "answer": "4"}, {"id": "y", "answer": "2"}])
    files = {"data": tmp_path / "a.jsonl", "eval_data": tmp_path / "b.jsonl"}
    assert found(f"{tmp_path}/own.py:Guess", **files) == [("shared", "y")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("calculator", None),
        ("math", "gsm8k/test.jsonl"),
        ("qa", "squad_xquad_en/test.jsonl"),
        ("code", "mbpp/mbpp.jsonl"),
    ],
)
def test_built_in_environments_are_sound(real_data, isolation, monkeypatch, name, data):
    isolation()
    monkeypatch.setattr("etude.tools.audit.LONGEST", 2)
    recipe = load_recipe(None, {"env": {"name": name, "data": data and real_data / data}})
    assert not (findings := audit(recipe, 4).findings), json.dumps(findings, indent=1)
