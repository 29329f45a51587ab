import json

import pytest

from etude.core.errors import InputError
from etude.envs.config import EnvConfig
from etude.envs.workload import Overrides, load_workload


def chat(*texts):
    return [
        {"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)
    ]


def said(text):
    return [{"role": "assistant", "content": text}]


def read(data, kind="pairs", **config):
    return load_workload(EnvConfig(name="chat", **config), Overrides(data=data), kind).train


def transcript(*texts):
    return "".join(f"\n\n{'Assistant' if i % 2 else 'Human'}: {t}" for i, t in enumerate(texts))


GOOD = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    "row",
    [
        GOOD,
        {"prompt": chat("Q"), "chosen": said("yes"), "rejected": said("no")},
        {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"Chosen": json.dumps(chat("Q", "yes")), "Rejected": json.dumps(chat("Q", "no"))},
        {"chosen": transcript("Q", "yes"), "rejected": transcript("Q", "no")},
        {"prompt": transcript("Q", ""), "chosen": "yes", "rejected": "no"},
        GOOD
        | {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no"), "messages": chat("Q", "yes")},
        {"messages": chat("Q", "yes"), "chosen": said("yes"), "rejected": said("no")},
        {"instruction": "Q", "input": "", "chosen_response": "yes", "rejected_response": "no"},
        {"question": "Q", "response_j": "yes", "response_k": "no"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {
            "input": {"messages": chat("Q"), "tools": []},
            "preferred_output": said("yes"),
            "non_preferred_output": said("no"),
        },
    ],
)
@pytest.mark.parametrize("kind", ["pairs", "labels"])
def test_the_usual_shapes_of_a_pair(row, kind, caplog):
    (task,) = read([row], kind)
    assert task.messages == chat("Q")
    assert task.answer == {"chosen": said("yes"), "rejected": said("no")}
    assert not caplog.records


def test_named_columns_a_system_prompt_and_a_margin():
    row = {"system": "S", "q": "Q", "a": "yes", "b": "no", "margin": "0.5"}
    (task,) = read([row], columns={"prompt": "q", "chosen": "a", "rejected": "b"})
    assert task.messages == [SYSTEM, *chat("Q")]
    assert task.answer == {"chosen": said("yes"), "rejected": said("no"), "margin": 0.5}
    (task,) = read([{"system": "S", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}])
    assert task.messages == [SYSTEM, *chat("Q")]


@pytest.mark.parametrize("greeting", [[], said("Hello")])
def test_shared_turns_are_the_prompt_and_all_later_ones_the_reply(greeting):
    chosen, rejected = chat("Q", "A", "R", "yes", "Sure?", "Yes"), chat("Q", "A", "R", "no")
    (task,) = read([{"chosen": greeting + chosen, "rejected": greeting + rejected}])
    assert task.messages == greeting + chosen[:3]
    assert task.answer == {"chosen": chosen[3:], "rejected": rejected[3:]}


def test_a_prompt_may_begin_the_replies():
    (task,) = read([{"prompt": chat("Q", "It is "), "chosen": "so", "rejected": "not"}])
    assert task.messages == chat("Q")
    assert task.answer["rejected"] == [said("It is not")[0] | {"prefill": "It is "}]


@pytest.mark.parametrize(
    ("row", "side"),
    [
        ({"prompt": chat("Q", "A", "R"), "completion": said("B"), "label": True}, "chosen"),
        ({"prompt": chat("Q", "A", "R"), "completion": "B", "label": "FALSE"}, "rejected"),
        ({"messages": chat("Q", "A", "R", "B"), "kto_tag": 0}, "rejected"),
        (
            {"prompt": chat("Q", "A", "R"), "completion": chat("Q", "A", "R", "B"), "label": 1},
            "chosen",
        ),
    ],
)
def test_a_reply_with_a_label(row, side):
    (task,) = read([row], "labels")
    assert (task.messages, task.answer) == (chat("Q", "A", "R"), {side: said("B")})


MALFORMED = [
    (GOOD | {"rejected": " yes\n"}, "two replies are equal"),
    ({"chosen": chat("Q", "yes"), "rejected": chat("Q", "yes")}, "two replies are equal"),
    (GOOD | {"rejected": None}, "rejected reply is missing"),
    ({"prompt": "Q", "rejected": "no"}, "chosen reply is missing"),
    ({"chosen": None, "rejected": chat("Q", "no")}, "chosen reply is missing"),
    (GOOD | {"prompt": ""}, "prompt is missing"),
    ({"chosen": chat("Q", ""), "rejected": chat("Q", "no")}, "chosen reply is empty"),
    ({"chosen": chat("Q", "yes"), "rejected": chat("Q")}, "rejected chat ends before"),
    (
        {"chosen": chat("Q", "A", "R", "yes"), "rejected": chat("Q", "A")},
        "rejected chat ends before",
    ),
    ({"chosen": chat("Q", "yes"), "rejected": chat("P", "no")}, "different prompts"),
    (
        {"chosen": chat("Q", "A", "R", "y"), "rejected": chat("Q", "A", "S", "n")},
        "different prompts",
    ),
    ({"chosen": [SYSTEM, *chat("Q", "yes")], "rejected": chat("Q", "no")}, "different prompts"),
    ({"prompt": "P", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}, "different prompt"),
    ({"messages": chat("Q", "maybe"), "chosen": "yes", "rejected": "no"}, "another reply"),
    (GOOD | {"margin": "wide"}, "margin is not a number"),
]


@pytest.mark.parametrize(("row", "fault"), MALFORMED)
def test_a_malformed_pair_is_named_with_its_row_and_never_trained(row, fault, tmp_path, caplog):
    def file(rows):
        path = tmp_path / "pairs.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    with pytest.raises(InputError, match=f"{fault}.*line 2"):
        read(file([GOOD, row]))
    tasks = read(file([GOOD, row, *[GOOD] * 30]))
    assert [task.id for task in tasks] == [0, *range(2, 32)]
    assert fault in caplog.text and "line 2." in caplog.text


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "pairs", "algorithm.name = 'kto'"),
        ({"chosen": "Blue.", "rejected": "Red."}, "pairs", "no prompt column"),
        ({"prompt": "Q", "completion": "A"}, "labels", "env.columns.label"),
        ({"prompt": "Q", "completion": "A", "label": 3}, "labels", "neither true nor false"),
    ],
)
def test_other_data_is_refused(row, kind, message):
    with pytest.raises(InputError, match=message):
        read([row], kind)
