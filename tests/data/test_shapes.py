"""The shapes that public data sets have, and what RL and SFT read of each."""

import json
import subprocess
import sys

import datasets
import pandas
import pytest

import etude
from etude.envs.config import EnvConfig
from etude.envs.workload import Overrides, load_workload
from etude.service import wire
from etude.tools.preview import preview
from etude.training.recipe import load_recipe


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(name, id_=None, **arguments):
    named = {"id": id_} if id_ else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RAIN = {"name": "rain", "description": "Forecasts.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": RAIN}]


@pytest.fixture
def shown(tmp_path):
    """What `etude env tasks --opened` prints for some rows, or for a file."""

    def run(data, algorithm="sft", model=None, **env):
        if isinstance(data, list):
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, data)))
            data = tmp_path / "rows.jsonl"
        table = {"algorithm": {"name": algorithm}, "env": {"data": str(data), **env}}
        if algorithm == "distill":
            table["policies"] = {"teacher": {"name": "owner/teacher"}}
        return list(preview(load_recipe(None, table | ({"model": model} if model else {})), True))

    return run


def tasks(rows, env=None, **config):
    return load_workload(EnvConfig(**{"name": "chat", **config}), Overrides(env, rows)).train


OPENINGS = {
    "alpaca": ({"instruction": "Add 5 to it.", "input": 5}, [user("Add 5 to it.\n\n5")]),
    "alpaca, no input": ({"instruction": "Sing.", "input": ""}, [user("Sing.")]),
    "alpaca's history": (
        {"instruction": "And?", "system": "Be kind.", "history": [["Hi", "Yo"]]},
        [system("Be kind."), user("Hi"), reply("Yo"), user("And?")],
    ),
    "dolly": ({"instruction": "When?", "context": "In May."}, [user("In May.\n\nWhen?")]),
    "svamp": ({"Body": "Al has 3.", "Question": "How many?"}, [user("Al has 3.\n\nHow many?")]),
    "instruction": ({"instruction": "Solve.", "question": "2+2"}, [user("Solve.\n\n2+2")]),
    "hotpotqa": (
        {
            "question": "Who?",
            "context": {"title": ["A", "B"], "sentences": [["x.", " y."], ["z."]]},
        },
        [user("A: x. y.\n\nB: z.\n\nWho?")],
    ),
    "mmlu": ({"question": "Pet?", "choices": ["cat", "oak"]}, [user("Pet?\n\nA. cat\nB. oak")]),
    "aqua": ({"question": "Sum?", "options": ["A)1", "B)2"]}, [user("Sum?\n\nA. 1\nB. 2")]),
    "mathqa": ({"Problem": "Sum?", "options": "a ) 1 , b ) 2"}, [user("Sum?\n\na ) 1 , b ) 2")]),
    "operands": ({"question": "Sum?", "a": 1, "b": 2, "c": 3}, [user("Sum?")]),
    "already joined": ({"prompt": "In May. When?", "context": "In May."}, [user("In May. When?")]),
    "alpaca's formatted copy": (
        {"instruction": "Name the largest ocean.", "text": "### Task: Name the largest ocean. ###"},
        [user("Name the largest ocean.")],
    ),
    "sharegpt": (
        {"system": "Be kind.", "conversations": [{"from": "human", "value": "Hi"}]},
        [system("Be kind."), user("Hi")],
    ),
    "system blocks": (
        {"system": [{"type": "text", "text": t} for t in "AB"], "messages": [user("Hi")]},
        [system("A\n\nB"), user("Hi")],
    ),
    "bfcl": ({"question": [[user("Hi")]]}, [user("Hi")]),
    "request": (
        {
            "body": {
                "instructions": "Be kind.",
                "input": [user([{"type": "input_text", "text": "Hi"}])],
            }
        },
        [system("Be kind."), user("Hi")],
    ),
}


@pytest.mark.parametrize("name", OPENINGS)
def test_distillation_and_sft_open_with_the_whole_task(shown, caplog, name):
    row, opening = OPENINGS[name]
    assert shown([row], "distill")[0]["messages"] == opening
    (example,) = shown([row | {"output": "Done."}])
    bare = [{key: m[key] for key in ("role", "content")} for m in example["messages"]]
    assert (bare, example["taught"]) == ([*opening, reply("Done.")], [len(opening)])
    assert not caplog.text


def test_an_environment_still_adds_its_own_text_after_a_system_column(shown):
    row = {"system": "Be kind.", "passage": "Cats purr.", "question": "Pet?", "answer": 0}
    (task,) = shown([row | {"choices": ["cat", "oak"]}], "grpo", name="choice", instruction="Go.")
    assert task["messages"] == [
        system("Be kind."),
        user("Cats purr.\n\nPet?\n\nA. cat\nB. oak\n\nGo."),
    ]
    row = {"messages": [user("Pet?")], "choices": ["cat", "oak"], "answer": "A"}
    (task,) = shown([row], "grpo", name="choice", instruction="")
    assert task["messages"] == [user("Pet?\n\nA. cat\nB. oak")]


CALLED = [user("Wet?"), reply("", tool_calls=[call("rain", city="Oslo")])]
WITH_RESULT = [
    user("Wet?"),
    reply("", reasoning_content="Look.", tool_calls=[call("rain", "t", city="Oslo")]),
    {"role": "tool", "content": "yes", "tool_call_id": "t", "name": "rain"},
    reply("Yes."),
]
EXAMPLES = {
    "xlam": (
        {
            "query": "Wet?",
            "answers": json.dumps([{"name": "rain", "arguments": {"city": "Oslo"}}]),
            "tools": json.dumps([RAIN | {"parameters": {"city": {"type": "str"}}}]),
        },
        CALLED,
        [1],
    ),
    "bfcl": (
        {
            "question": [[user("Wet?")]],
            "function": [RAIN | {"parameters": SCHEMA | {"type": "dict"}}],
            "ground_truth": [{"rain": {"city": ["Oslo", "OSL"], "days": ["", 1]}}],
        },
        CALLED,
        [1],
    ),
    "functions": (
        {
            "functions": [RAIN],
            "messages": [
                user("Wet?"),
                reply(None, function_call={"name": "rain", "arguments": '{"city": "Oslo"}'}),
            ],
        },
        CALLED,
        [1],
    ),
    "llama-factory": (
        {
            "tools": json.dumps([RAIN]),
            "conversations": [
                {"from": "human", "value": "Wet?"},
                {
                    "from": "function_call",
                    "value": '{"name": "rain", "parameters": {"city": "Oslo"}}',
                },
                {"from": "observation", "value": {"wet": True}},
                {"from": "gpt", "value": "Yes."},
            ],
        },
        [*CALLED, {"role": "tool", "content": '{"wet": true}'}, reply("Yes.")],
        [1, 3],
    ),
    "anthropic": (
        {
            "tools": [{"name": "rain", "description": "Forecasts.", "input_schema": SCHEMA}],
            "messages": [
                user("Wet?"),
                reply(
                    [
                        {"type": "thinking", "thinking": "Look.", "signature": "x"},
                        {"type": "tool_use", "id": "t", "name": "rain", "input": {"city": "Oslo"}},
                    ]
                ),
                user(
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "t",
                            "content": [{"type": "text", "text": "yes"}],
                        }
                    ]
                ),
                reply([{"type": "text", "text": "Yes."}]),
            ],
        },
        WITH_RESULT,
        [1, 3],
    ),
    "responses": (
        {
            "tools": [{"type": "function", **RAIN}],
            "input": [
                user("Wet?"),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
                {
                    "type": "function_call",
                    "call_id": "t",
                    "name": "rain",
                    "arguments": '{"city": "Oslo"}',
                },
                {"type": "function_call_output", "call_id": "t", "output": "yes"},
            ],
            "output": [reply([{"type": "output_text", "text": "Yes."}])],
        },
        [WITH_RESULT[0], WITH_RESULT[1] | {"weight": 0}, *WITH_RESULT[2:]],
        [3],
    ),
    "gemini": (
        {
            "tools": [
                {"functionDeclarations": [RAIN | {"parameters": SCHEMA | {"type": "OBJECT"}}]}
            ],
            "contents": [
                {"role": "user", "parts": [{"text": "Wet?"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"name": "rain", "args": {"city": "Oslo"}}}],
                },
            ],
        },
        CALLED,
        [1],
    ),
    "openai's preferences": (
        {
            "input": {"messages": CALLED[:1], "tools": TOOLS},
            "preferred_output": CALLED[1:],
            "non_preferred_output": [reply("No.")],
        },
        CALLED,
        [1],
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_tool_use_in_each_makers_shape(shown, caplog, name):
    row, messages, taught = EXAMPLES[name]
    (example,) = shown([row])
    assert (example["messages"], example["tools"], example["taught"]) == (messages, TOOLS, taught)
    assert shown([row], "distill")[0]["tools"] == TOOLS and not caplog.text


def test_python_types_become_a_json_schema():
    original = {
        "type": {"type": "List[Tuple[float, float]]", "description": "Points."},
        "n": {"type": "int, optional", "default": None},
        "x": {"type": "Union[int, List[str]]"},
    }
    (task,) = tasks([{"query": "Go.", "tools": [{"name": "f", "parameters": original}]}])
    points = {"type": "array", "items": {"type": "number"}}
    assert task.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": points, "description": "Points."},
            "n": {"type": "integer", "default": None},
            "x": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "string"}}]},
        },
        "required": ["type", "x"],
    }


TWICE = [user("a"), reply("b"), user("c"), reply("d")]


@pytest.mark.parametrize(
    ("row", "taught"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "x"}, ["b"]),
        ({"prompt": "a", "chosen": TWICE[:2], "rejected": [user("a"), reply("x")]}, ["b"]),
        ({"chosen": TWICE, "rejected": [*TWICE[:3], reply("x")]}, ["d"]),
        (
            {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: x"},
            ["b"],
        ),
        ({"text": "### Human: a### Assistant: b### Human: c### Assistant: d"}, ["b", "d"]),
        ({"conversations": list("abcd")}, ["b", "d"]),
        ({"conversation": [{"input": "a", "output": "b"}]}, ["b"]),
        ({"messages": {"role": ["user", "assistant"], "content": ["a", "b"]}}, ["b"]),
        ({"question": "a", "choices": ["x", "y"], "answer": 1}, ["B"]),
        ({"question": "a", "answers": '["b", "x"]'}, ["b"]),
        ({"prompt": "a", "response": {"choices": [{"message": reply("b")}]}}, ["b"]),
        (
            {"prompt": "a", "completion": '{"name": "Al", "input": 1}'},
            ['{"name": "Al", "input": 1}'],
        ),
    ],
)
def test_what_is_taught(shown, row, taught):
    (example,) = shown([row])
    assert [example["messages"][i]["content"] for i in example["taught"]] == taught
    assert example["messages"][0]["content"].startswith("a")


def test_thinking_in_a_column_of_its_own_is_taught(shown):
    (example,) = shown([{"Question": "a", "Complex_CoT": "Let me see.", "Response": "b"}])
    assert example["messages"][1] == reply("b", reasoning_content="Let me see.")


@pytest.mark.parametrize(
    "flag",
    [{"loss_weight": 0.0}, {"train": False}, {"loss": "false"}, {"loss_mask": 0}, {"mask": True}],
)
def test_any_flag_keeps_a_message_from_being_taught(shown, flag):
    assert shown([{"messages": [user("a"), reply("b", **flag), *TWICE[2:]]}])[0]["taught"] == [3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("a"), reply("b", mask=1)]}, "some trainers teach and others skip"),
        ({"messages": [user("a"), reply("b", weight=-1)]}, "not a number of 0 or more"),
        ({"messages": [user("a"), reply("b", train_detail=[{}])]}, "only whole messages"),
        ({"messages": [user([{"type": "input_audio"}]), reply("b")]}, "'input_audio'"),
        ({"question": [[user("a")], [user("b")]], "answer": "c"}, "2 turns with no replies"),
        ({"prompt": "a", "completion": [{"role": "asistant", "content": "b"}]}, "'asistant'"),
        ({"text": "A story."}, "split `text` into"),
        ({"messages": TWICE, "enable_thinking": False}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_what_cannot_be_taught_as_meant_is_refused(shown, row, message):
    with pytest.raises(etude.InputError, match=message):
        shown([row])


def test_a_rows_template_settings_must_be_the_runs(shown):
    rows = [{"messages": TWICE, "chat_template_kwargs": {"enable_thinking": False}}]
    assert shown(rows, model={"chat_template_kwargs": {"enable_thinking": False}})
    with pytest.raises(etude.InputError, match="enable_thinking = False"):
        shown(rows, model={"chat_template_kwargs": {"enable_thinking": True}})


def test_a_reply_labelled_false_is_not_taught(shown, caplog):
    rows = [{"prompt": "a", "completion": c, "label": c == "good"} for c in ("bad", "good")]
    assert [(e["id"], e["answer"]) for e in shown(rows)] == [(1, "good")]
    assert "1 of 2 rows: The reply is labelled false" in caplog.text


@pytest.mark.parametrize(
    ("env", "row", "is_prefill"),
    [
        ("chat", {"prompt": [user("2+2?"), reply("It is")]}, True),
        ("math", {"prompt": [user("2+2?"), reply("Step 4:")], "answer": 4}, True),
        ("math", {"prompt": [user("2+2?"), reply("So 4 is the sum.")], "answer": 4}, False),
        ("math", {"prompt": [user("2+2?"), reply("4")]}, False),
        ("chat", {"messages": [user("2+2?"), reply("It is")]}, False),
        ("chat", {"messages": [user("2+2?"), reply("It is", prefix=True)]}, True),
    ],
)
def test_a_prompts_last_reply_is_a_prefill_unless_it_is_the_answer(env, row, is_prefill):
    (task,) = tasks([row], name=env)
    assert task.messages[-1]["role"] == ("assistant" if is_prefill else "user")


def test_the_nulls_that_arrow_adds_are_dropped_and_those_of_json_stay(shown, tmp_path):
    calls = [call("rain", city="Oslo"), call("sun", at={"hour": 9}), call("sun", at={"day": 1})]
    tools = [
        {"name": n, "parameters": {"type": "object", "properties": {k: {"type": "string"}}}}
        for n, k in (("rain", "city"), ("sun", "at"))
    ]
    rows = [{"messages": [user("a"), reply("", tool_calls=[c])], "tools": tools} for c in calls]
    table = datasets.Dataset.from_list(rows)
    assert table[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["at"] is None
    table.to_parquet(parquet := tmp_path / "a.parquet")
    plain = load_workload(EnvConfig(name="chat"), Overrides(data=rows), "chats").train
    for data in (parquet, table, pandas.read_parquet(parquet)):
        found = load_workload(EnvConfig(name="chat"), Overrides(data=data), "chats").train
        assert [(t.prompt, t.tools) for t in found] == [(t.prompt, t.tools) for t in plain]
        assert found[0].row == table[0]
    written = [user("a"), reply("", tool_calls=[call("rain", city=None)])]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([{"messages": written}], features).to_parquet(parquet)
    assert shown([{"messages": written}])[0]["messages"] == shown(parquet)[0]["messages"] == written


FACTS = {"question": "Who?", "answer": "Al", "Sachverhalt": "Al broke the vase last night."}


def test_text_that_the_model_never_sees_is_named(caplog):
    known = {
        "solution": "It is Al, who broke it all.",
        "source": "A book of many old and odd tales",
    }
    tasks([FACTS | known | {"level": "very hard"}], name="qa")
    assert ["'Sachverhalt' holds text" in record.message for record in caplog.records] == [True]
    caplog.clear()
    (task,) = tasks([FACTS], name="qa", columns={"context": ["sachverhalt"]})
    assert task.prompt == "Al broke the vase last night.\n\nWho?"
    (task,) = tasks([FACTS | {"context": "Hidden."}], name="qa", columns={"context": ""})
    assert task.prompt == "Who?" and not caplog.text


def test_sft_names_a_solution_or_a_weight_that_it_does_not_use(shown, caplog):
    row = {"prompt": [user("2+2?")], "reward_model": {"ground_truth": "4"}, "sample_weight": 0.5}
    row["extra_info"] = {"answer": "Two and two make four.", "index": 0}
    shown([row], "distill")
    assert not caplog.text
    assert shown([row])[0]["answer"] == "4"
    assert "'extra_info.answer' holds text that is not taught" in caplog.text
    assert "'sample_weight' is not read" in caplog.text


def facts_of(task):
    return task["Sachverhalt"]


def test_columns_that_the_users_code_reads_are_left_to_it(caplog):
    class Own(etude.Env):
        def reset(self, task):
            return "{context} {question}".format(**task)

        def step(self, action):
            return etude.Step(done=True)

    def reward(reply, task):
        return reply in facts_of(task)

    def batch(completions, context, **columns):
        return [0.0] * len(completions)

    assert tasks([{"question": "Who?", "context": "Al did."}], Own)[0].prompt == "Who?"
    assert tasks([{"prompt": "Who?", "context": "Al did."}], batch)[0].prompt == "Who?"
    assert tasks([FACTS | {"context": "Al did."}], reward)[0].prompt == "Al did.\n\nWho?"
    tasks([{"prompt": "Wet?", "tools": TOOLS}], reward)
    assert not caplog.text
    tasks([{"prompt": "Wet?", "tools": TOOLS}], Own)
    assert "not shown the tools in 'tools'" in caplog.text


def test_a_tasks_history_and_tools_reach_a_service():
    (task,) = tasks([{"prompt": "Wet?", "system": "Be kind.", "functions": [RAIN]}])
    sent = wire.read_task(wire.dumps(task), "line 1")
    assert (sent.messages, sent.tools) == ([system("Be kind."), user("Wet?")], TOOLS)


def test_the_command_shows_sfts_reading_without_torch(tmp_path):
    (tmp_path / "a.csv").write_text("question,response\n2+2?,4\n")
    words = ["env", "tasks", "math", "a.csv", "algorithm.name=sft", "env.instruction=Box it."]
    command = [sys.executable, "-X", "importtime", "-m", "etude", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["messages"] == [user("2+2?\n\nBox it."), reply("4")]
    assert " torch\n" not in done.stderr and " pydantic\n" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        '{"type": "text", "text": "hi", "lang": "en"}',
        '{"type": "image", "pages": 3}',
        '[{"type": "document", "pages": 3}]',
        '{"role": "engineer", "content": "hi"}',
    ],
)
def test_a_reply_that_is_json_text_is_taught_as_written(shown, text):
    assert shown([{"prompt": "Go.", "output": text}])[0]["messages"][-1] == reply(text)


def test_a_short_input_is_joined_even_if_the_prompt_has_it_by_chance():
    assert tasks([{"prompt": "Add 15.", "input": "5"}])[0].prompt == "Add 15.\n\n5"


def test_results_stay_whole_and_each_belongs_to_its_call(shown):
    hits = [{"type": "document", "text": "Wet", "score": 0.5}]
    results = [
        ["a", "b"],
        hits,
        "<tool_response>c</tool_response>\n<tool_response>d</tool_response>",
    ]
    messages = [
        system("Hi") | {"functions": json.dumps(TOOLS)},
        user([{"type": "text", "text": text} for text in "AB"]),
        reply("", function_calls='rain(city="Oslo", now=true)\n' + "rain()\n" * 3),
        *({"role": "environment", "content": result} for result in results),
    ]
    (example,) = shown([{"messages": messages}])
    opening, asked, called, *answers = example["messages"]
    assert (example["tools"], opening, asked) == (TOOLS, system("Hi"), user("A\nB"))
    assert called["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo", "now": True}
    assert [m["content"] for m in answers] == ['["a", "b"]', json.dumps(hits), "c", "d"]
    assert [m["tool_call_id"] for m in answers] == [call["id"] for call in called["tool_calls"]]
