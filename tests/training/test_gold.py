import json

import pytest

import etude
from etude.envs.math import Math
from etude.training.api import recipe_of
from etude.training.gold import check_gold
from etude.training.launch import workload_of

SOUND = [{"question": f"{n} and 1?", "answer": n + 1} for n in range(3)]
UNMARKED = [{"question": "Pens?", "answer": "She had two and got one more, so she has 3 pens."}]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def check(env, data=None):
    recipe, given = recipe_of(None, None, env, data, None, {})
    check_gold(recipe, workload_of(recipe, given))


def test_only_the_file_at_fault_is_named_and_before_the_model_loads(tmp_path, caplog):
    files = {"data": saved(tmp_path / "a.jsonl", SOUND)}
    files["eval_data"] = saved(tmp_path / "b.jsonl", UNMARKED)
    (tmp_path / "no-model").mkdir()
    with pytest.raises(etude.InputError, match="no-model"):
        etude.train(
            model=str(tmp_path / "no-model"), env={"name": "math", **files}, out=tmp_path / "run"
        )
    assert "b.jsonl, the gold answer does not earn full marks on 1 of 1" in caplog.text
    assert "a.jsonl" not in caplog.text


def test_a_solution_must_earn_all_of_the_reward(caplog):
    class Half(etude.Env):
        def solution(self, task):
            return "Yes."

        def step(self, action):
            return etude.Step(reward=0.5, done=True)

    check(Half, SOUND)
    assert "'Yes.' earns 0.5" in caplog.text


def test_a_reward_that_states_no_gold_is_never_called(caplog):
    calls = []

    def reward(reply, task):
        calls.append(reply)
        return 0.0

    class Strict(Math):
        def step(self, action):
            return etude.Step(reward=reward(action.text, None), done=True)

    check(reward, SOUND)
    check(Strict, SOUND)
    assert not calls and "full marks" not in caplog.text
