import json
import re

import pytest

import etude
from etude.envs import registry
from etude.envs.calculator import Calculator, calculate
from etude.training.recipe import load_recipe
from etude.training.replay import grade_file
from tests.envs.grading import rewards


@pytest.fixture
def grade(tmp_path):
    def run(name, *rows, **settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = load_recipe(
            None, {"env": {"name": name, "data": tmp_path / "rows.jsonl", **settings}}
        )
        return [episode.reward for episode in grade_file(recipe)]

    return run


def test_calculator_tasks_are_repeatable_and_the_splits_share_no_numbers():
    train, held = (list(Calculator().tasks(split)) for split in ("train", "eval"))
    assert (len(train), len(held)) == (4096, 128) and held == list(Calculator().tasks("eval"))
    pairs = [
        {frozenset(re.findall(r"\d+", row["prompt"])) for row in rows} for rows in (train, held)
    ]
    assert not pairs[0] & pairs[1]
    for row in held:
        a, b = map(int, re.findall(r"\d+", row["prompt"]))
        assert row["answer"] in (a + b, a - b, a * b, a / b)


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        ("<calc>84 / 4</calc>", "21"),
        ("<calc>1/3</calc>", "0.3333"),
        ("<calc>1/0</calc>", "undefined"),
    ],
)
def test_the_calculator(reply, result):
    assert calculate(reply) == f"Result: {result}"


def test_calculator_pays_for_one_right_answer(grade):
    scripts = [
        ["<calc>6*7</calc>", "<answer>42</answer>"],
        ["<calc>6*7</calc>", "<answer>41</answer>"],
        ["<answer>41</answer><answer>42</answer>"],
        ["<calc>__import__('os')</calc>"],
        ["<calc>6*7</calc>"],
    ]
    rows = [{"prompt": "6 by 7?", "answer": 42, "replies": replies} for replies in scripts]
    assert grade("calculator", *rows) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "reply", "f1", "exact"),
    [
        ("Denver Broncos", "the denver broncos!", 1, 1),
        ("Denver Broncos", "Broncos won it", 0.4, 0),
        (["Paris", "in France"], "France", 2 / 3, 0),
        ('["Paris", "Lyon"]', "Lyon", 1, 1),
        ({"text": ["Paris"], "answer_start": [3]}, "“Paris”", 1, 1),
        (308, "308.", 1, 1),
        ("Paris", "Paris Paris Paris", 0.5, 0),
        ("A", "A", 1, 1),
        ("-5", "5", 0, 0),
        ("3.5", "35", 0, 0),
        ("1,000", "$1000.", 1, 1),
        ("A+", "A-", 0, 0),
        ("A", "", 0, 0),
        ("A", "the", 0, 0),
    ],
)
def test_qa_scores_by_hand(grade, answer, reply, f1, exact):
    row = {"question": "?", "answer": answer, "reply": reply}
    assert grade("qa", row) == [pytest.approx(f1)]
    assert grade("qa", row, metric="exact") == [exact]


def test_math_takes_numbers_lists_and_solutions_as_gold(grade):
    golds = [0.00001, ["3", "0.00001"], "so #### 0.00001", 0]
    rows = [{"problem": "?", "answer": gold, "reply": r"\boxed{10^{-5}}"} for gold in golds]
    assert grade("math", *rows) == [1, 1, 1, 0]


OWN = """
import etude
from helper import BONUS

def reward(reply: str, task: etude.Task, scale: float = 1.0):
    return None if reply == "pass" else scale * (task["answer"] in reply) + BONUS

async def short(reply):
    return len(reply) < 3

class Guess(etude.Env):
    def __init__(self, top: int = 9):
        self.top = top
    def reset(self, task):
        return "Guess."
    def step(self, action):
        return etude.Step(reward=self.top, done=True)

def thinks(reply):
    return reply.startswith("<think>")

def compares(reply, answer):
    return reply == answer

class Idle(etude.Env):
    pass
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 0.25")
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def test_a_users_own_functions_and_classes(grade, own):
    rows = [{"prompt": "?", "Solution": "cat", "reply": reply} for reply in ("a cat", "pass", "")]
    assert grade(f"{own}:reward", *rows, scale=2) == [2.25, None, 0.25]
    assert grade(f"{own}:thinks", {"prompt": "?", "reply": "<think>hm</think>7"}) == [1]
    assert grade(f"{own}:short", *rows) == [0, 0, 1]
    assert grade(f"{own}:Guess", {"reply": "no prompt is needed"}, top="5") == [5]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("{own}:Gues", {}, "Did you mean 'Guess'"),
        ("{own}", {}, "needs a name after it"),
        ("{own}:Guess", {"tops": 1}, "Unknown setting env.tops. Did you mean 'top'"),
        ("{own}:Guess", {"top": "many"}, "env.top = 'many'"),
        ("{own}:compares", {}, "would be a whole task"),
        ("{own}:Idle", {}, "needs a method step"),
        ("{own}:BONUS", {}, "neither a subclass"),
        ("absent.py:x", {}, "There is no file"),
        ("maths", {}, "Did you mean 'math'"),
    ],
)
def test_a_mistake_in_naming_an_environment(grade, own, name, settings, message):
    with pytest.raises(etude.InputError, match=message):
        grade(name.format(own=own), {"prompt": "?", "reply": ""}, **settings)


def test_a_file_that_fails_to_import_names_the_line(grade, own):
    own.write_text("x = 1\nimport not_installed\n")
    with pytest.raises(etude.InputError, match=r"not_installed' \(own.py, line 2\)"):
        grade(f"{own}:x", {})


def test_answers_that_pandas_wrote_as_a_list_are_each_right(tmp_path):
    row = {"prompt": "A city?", "answer": "['Paris', 'Lyon']", "reply": "Lyon"}
    assert rewards(tmp_path, "qa", [row]) == [1]


def test_none_unsets_an_environments_own_key(tmp_path):
    row = {"prompt": "One?", "answer": "select 1", "database_sql": "create table t (a)"}
    assert rewards(tmp_path, "sql", [row | {"reply": "select 1"}], database="none") == [1]


def test_a_new_built_in_is_one_file_and_one_line(tmp_path, monkeypatch):
    (tmp_path / "new_built_in.py").write_text(
        "import etude\nclass Echo(etude.Env):\n    def step(self, action):\n"
        "        return etude.Step(reward=len(action.text), done=True)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.BUILT_IN, "echo", "new_built_in:Echo")
    assert rewards(tmp_path, "echo", [{"prompt": "Hi", "reply": "abc"}]) == [3]
