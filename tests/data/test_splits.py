import json

import numpy
import openpyxl
import pytest

import etude
from etude.envs.config import EnvConfig
from etude.envs.workload import Overrides, load_workload


def prompts(data=None, **env):
    workload = load_workload(EnvConfig(name="qa", **env), Overrides(data=data))
    return [task.prompt for task in workload.train], [task.prompt for task in workload.eval]


def save(folder, names):
    for name in names:
        path = folder / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"prompt": name, "answer": "a"}))


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train_test_split/train", "train_test_split/test"),
        ("train_test_split/tasks", "train_test_split/test"),
        ("training", "testing"),
        ("trainset", "testset"),
        ("quizTrain", "quizTest"),
        ("tasks", "heldout"),
        ("tasks", "hold-out"),
        ("tasks", "evaluation"),
        ("latest", "contest_dev"),
        ("train_val", "test"),
        ("training_data/train", "training_data/val"),
        ("train/test_cases", "test/test_cases"),
        ("eval_train", "eval_test"),
    ],
)
def test_a_folders_evaluation_file_is_known_by_its_name(tmp_path, caplog, train, held_out):
    save(tmp_path, [train, held_out])
    assert prompts(tmp_path) == ([train], [held_out]) and not caplog.text


def test_every_file_that_is_not_read_is_named(tmp_path, caplog):
    save(tmp_path, ["train", "extra", "val", "test"])
    assert prompts(tmp_path) == (["train"], ["val"])
    assert "and not: extra.jsonl, test.jsonl." in caplog.text
    assert prompts(tmp_path, eval_data=str(tmp_path / "test.jsonl")) == (["train"], ["test"])
    assert "and not: extra.jsonl, test.jsonl, val.jsonl." in caplog.text


def test_a_data_sets_splits_may_have_other_names(caplog):
    splits = {name: [{"prompt": name, "answer": "a"}] for name in ("testing", "training", "more")}
    assert prompts(splits) == (["training"], ["testing"]) and "not read: more" in caplog.text


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        (["test", "train"], (["train"], ["test"])),
        (["Algebra", "Held out", "Geometry"], (["Algebra", "Geometry"], ["Held out"])),
        (["test"], (["test"], [])),
    ],
)
def test_sheets_are_read_as_a_folders_files(tmp_path, caplog, titles, expected):
    book = openpyxl.Workbook()
    book.active.append(["id", "author"])
    for title in titles:
        sheet = book.create_sheet(title)
        sheet.append(["prompt", "answer"])
        sheet.append([title, "a"])
    book.save(tmp_path / "quiz.xlsx")
    assert prompts(tmp_path / "quiz.xlsx") == prompts(tmp_path) == expected
    assert "are not read: 'Sheet'" in caplog.text


def test_a_row_may_hold_arrays():
    rows = [{"grid": numpy.eye(2), "prompt": "q", "answer": numpy.array([1, 2])}]
    assert prompts([{"grid": numpy.array([])}, *rows]) == (["q"], [])
    chat = [{"role": "user", "content": "q"}]
    assert prompts([{"prompt": numpy.array(chat), "answer": "a"}]) == ([chat], [])


def kept(data, eval_data, env=None, name="qa", chats=False):
    workload = load_workload(
        EnvConfig(name=name), Overrides(env, data, eval_data), "chats" if chats else "tasks"
    )
    return [task.id for task in workload.train]


def test_a_repeated_question_is_left_out_however_it_is_written(caplog):
    rows = [{"prompt": p, "answer": "4"} for p in ("Two and two?", "Half of 8?", "two  and TWO?")]
    held_out = [
        {"id": 9, "messages": [{"role": "user", "content": "Two and two?"}], "answer": "4.0"}
    ]
    assert kept(rows, held_out) == [1] and "2 of the 3 training tasks" in caplog.text


def test_evaluating_on_all_the_training_tasks_is_allowed_and_said(caplog):
    rows = [{"prompt": prompt, "answer": "a"} for prompt in "pq"]
    assert kept(rows, rows) == [0, 1] and "not on unseen tasks" in caplog.text


def test_an_example_is_a_repeat_whatever_its_reply():
    def chat(*texts):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    rows = [chat("Why?", "So."), chat("Why?", "Thus."), chat("Why?", "So.", "How?", "Thus.")]
    assert kept(rows, [chat("Why?", "Because.")], name="chat", chats=True) == [2]


class Library(etude.Env):
    def reset(self, task):
        return f"On shelf {task['shelf']}: {task.prompt}"

    def step(self, action):
        return etude.Step(done=True)


@pytest.mark.parametrize("column", ["answer", "seed", "db_id", "shelf"])
def test_one_prompt_may_hide_different_tasks(column):
    rows = [{"prompt": "Guess.", "answer": "a", column: value} for value in "123"]
    assert kept(rows, rows[1:2], Library) == [0, 2]


def test_a_question_of_one_database_is_a_repeat_whatever_its_gold_query():
    rows = [{"question": "How many?", "db_id": name, "sql": "select 1"} for name in "ab"]
    assert kept(rows, [rows[0] | {"sql": "SELECT 2 - 1"}], name="sql") == [1]


def test_tasks_with_no_prompt_are_compared_by_their_rows():
    rows = [{"id": "a", "seed": 1}, {"id": "b", "seed": 2}]
    assert kept(rows, [{"id": "c", "seed": "2"}], Library) == ["a"]
    rows = [{"id": name, "game": "chess"} for name in "abc"]
    assert kept(rows, rows[2:], Library) == ["a", "b"]


def test_no_part_of_a_mix_trains_on_anothers_evaluation_tasks():
    p, q, r = ({"prompt": prompt, "answer": "a"} for prompt in "pqr")
    parts = {"one": Overrides(data=[p, q]), "two": Overrides(data=[r], eval_data=[q])}
    config = EnvConfig(name="mix", parts={name: {"name": "qa"} for name in parts})
    assert [task.prompt for task in load_workload(config, Overrides(parts=parts)).train] == [
        "p",
        "r",
    ]
