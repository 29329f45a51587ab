"""Scripted agents in the search, shop, maths and choice environments."""

import itertools
import re

import pytest

import etude
from etude.envs.search import Search
from etude.envs.shop import Shop
from etude.training.recipe import BUILT_IN, load_recipe
from tests.envs.grading import call, graded, read_rows, results, rewards


@pytest.mark.parametrize(("name", "share"), [("hotpotqa", 0.5), ("squad_xquad_en", 0.9)])
def test_searching_for_a_real_question_mostly_finds_its_answer(real_data, name, share):
    env, rows = (
        Search(real_data / name / "passages.jsonl"),
        read_rows(real_data / name / "questions.jsonl"),
    )
    found = [
        (row.get("answer") or row["answers"][0]) in env.search(row["question"]) for row in rows
    ]
    assert sum(found) / len(rows) > share


def test_an_agent_searches_and_then_answers(tmp_path):
    (tmp_path / "p.csv").write_text("title,text\nLima,Perú's capital.\nOslo,It is in Norway.\n")
    replies = [
        call("search", query="PERU"),
        call("search", query="?!"),
        "So: <answer>Lima</answer>",
    ]
    row = {"question": "Which?", "answer": "Lima", "context": "It is Lima.", "replies": replies}
    (episode,) = graded(tmp_path, "search", [row], passages=tmp_path / "p.csv")
    assert results(episode) == ["Lima: Perú's capital.", "Nothing was found."]
    assert episode.reward == 1 and "Lima" not in episode.messages[0]["content"]
    with pytest.raises(etude.InputError, match=r"no file or folder at .*gone"):
        graded(tmp_path, "search", [row], passages=tmp_path / "gone")


def test_an_agent_that_buys_the_first_hit_finishes_real_shopping_tasks(tmp_path, real_data):
    products, rows = (
        real_data / "webshop/products.jsonl",
        read_rows(real_data / "webshop/instructions.jsonl"),
    )

    def shops(row, asin):
        steps = [call("search", query=row["instruction"]), call("view", asin=asin)]
        return row | {"replies": [*steps, call("buy", asin=asin), "Never asked for."]}

    hits = [Shop(products).search(row["instruction"]).partition(":")[0] for row in rows]
    episodes = graded(tmp_path, "shop", list(map(shops, rows, hits)), products=products)
    assert sum(e.reward == 1 for e in episodes) > 0.7 * len(rows)
    assert {(len(e.turns), results(e)[-1]) for e in episodes} == {(3, "Bought.")}
    assert set(
        rewards(tmp_path, "shop", [shops(r, r["asin"]) for r in rows], products=products)
    ) == {1}
    others = [shops(row, other["asin"]) for row, other in itertools.pairwise(rows)]
    assert max(rewards(tmp_path, "shop", others, products=products)) < 1


def test_a_purchase_earns_the_share_of_wishes_that_it_meets(tmp_path):
    (tmp_path / "p.csv").write_text(
        "asin,name,query,price,options\n"
        'A,Wool hat,hats,$9.50,"{""Size"": [""S"", ""L""]}"\n'
        'B,Woolly hat,hats,"$1,200",\nC,Wool rug,rugs,5,\n'
    )
    goal = {"instruction": "A large wool hat under $20", "asin": "A", "attributes": ["wool"]}
    goal |= {"instruction_options": "['l']", "price_upper": "$20"}
    replies = [
        call("buy", asin="a", options={"size": "L"}),
        *(call("buy", asin=a) for a in "ABC"),
        "No.",
    ]
    rows = [goal | {"reply": reply} for reply in replies]
    rows.append(goal | {"replies": [call("buy", asin="B", options={"size": "L"}), "Oh."]})
    found = rewards(tmp_path, "shop", rows, products=tmp_path / "p.csv")
    assert found == pytest.approx([1, 2 / 3, 0, 0.2 / 3, 0, 0])


def test_maths_with_python(tmp_path, isolation):
    isolation()
    replies = [
        call("python", code="import sympy\nn = sympy.prime(100)"),
        call("python", code="n * 2"),
        r"\boxed{1082}",
    ]
    (episode,) = graded(
        tmp_path, "math", [{"problem": "?", "answer": "1082", "replies": replies}], tool=True
    )
    assert (results(episode), episode.reward) == (["[no output]", "1082"], 1)


def test_only_what_runs_code_needs_a_sandbox(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    row = {"problem": "?", "answer": "2", "replies": [call("python", code="1 + 1"), "2"]}
    assert rewards(tmp_path, "math", [{"problem": "?", "answer": "2", "reply": "2"}]) == [1]
    with pytest.raises(etude.InputError, match="there is no sandbox for it"):
        graded(tmp_path, "math", [row], tool=True)
    (episode,) = graded(tmp_path, "math", [row], {"sandbox": {"backend": "unisolated"}}, tool=True)
    assert results(episode) == ["2"] and "all of your rights" in caplog.text


def test_waiting_for_a_sandbox_is_not_charged_to_an_episode(tmp_path, isolation):
    isolation()
    row = {
        "problem": "?",
        "answer": "2",
        "replies": [call("python", code="import time; time.sleep(0.25)"), "2"],
    }
    recipe = {"sandbox": {"concurrency": 1}, "rollout": {"timeout": 2}}
    assert rewards(tmp_path, "math", [row] * 12, recipe, tool=True) == [1] * 12


CHOICES = {
    "mmlu-pro": {"question": "Even?", "options": ["1", "2", "3"], "answer": "B", "answer_index": 1},
    "mmlu": {"question": "Even?", "choices": ["1", "2", "3"], "answer": 1},
    "arc": {
        "question": "Even?",
        "choices": {"text": ["1", "2", "3"], "label": ["1", "2", "3"]},
        "answerKey": "2",
    },
    "columns": {"question": "Even?", "A": "one", "B": "2", "C": "three", "answer": "b"},
    "gpqa": {
        "Question": "Even?",
        "Correct Answer": "2\n",
        **{f"Incorrect Answer {n}": str(2 * n + 1) for n in (1, 2, 3)},
    },
}


@pytest.mark.parametrize("row", CHOICES.values(), ids=CHOICES)
def test_only_the_right_letter_scores(tmp_path, row):
    episodes = graded(tmp_path, "choice", [row | {"reply": f"Hm.\nAnswer: {c}"} for c in "ABCD"])
    right = re.search(r"^([A-D])\. 2$", episodes[0].messages[0]["content"], re.M)[1]
    assert [episode.reward for episode in episodes] == [float(c == right) for c in "ABCD"]


def test_a_number_that_could_be_a_choice_or_a_place_is_refused(tmp_path):
    with pytest.raises(etude.InputError, match="not clearly one of its choices"):
        graded(tmp_path, "choice", [CHOICES["mmlu"] | {"answer": "1", "reply": ""}])


EVALUATIONS = {
    "math500": {
        "problem": "1+1?",
        "solution": r"\boxed{2}",
        "answer": "2",
        "unique_id": "test/1.json",
    },
    "aime": {"id": 60, "problem": "1+1?", "solution": "Add.", "answer": "002", "year": "2024"},
    "gpqa": CHOICES["gpqa"],
    "mmlu-pro": CHOICES["mmlu-pro"],
    "livecodebench": {
        "question_content": "Print 2.",
        "public_test_cases": '[{"input": "", "output": "2"}]',
    },
}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_an_evaluation_recipe_runs_on_rows_of_its_shape(name, tiny, isolation):
    isolation()
    rollout = {"max_tokens": 2, "max_context": 512}
    result = etude.evaluate(
        name, model=tiny(), data=[EVALUATIONS[name]], rollout=rollout, quiet=True
    )
    assert result["episodes"] >= 1 and result["unscored"] == 0


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_recipe_is_valid(name):
    assert load_recipe(name, {}).env.name
