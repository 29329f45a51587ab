import json

import pytest
import torch

import etude
from etude.envs.config import EnvConfig
from etude.envs.workload import Overrides, load_workload
from tests.tiny import make_tokenizer, plain_scores, real_template, stock
from tests.training.toys import TASKS, Twice

ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "1"},
    {"role": "assistant", "content": "Two."},
]


@pytest.fixture
def sft(train):
    def run(out="run", **settings):
        rollout = {
            "max_tokens": 128,
            "max_context": 1024,
            "tasks_per_step": 2,
            **settings.pop("rollout", {}),
        }
        return train(
            out, **{"env": None, "algorithm": "sft", "steps": 1, "rollout": rollout, **settings}
        )

    return run


def taught(episode):
    spans = (episode["branches"][t["branch"]][t["start"] : t["end"]] for t in episode["turns"])
    return [make_tokenizer().decode(span) for span in spans]


def test_the_loss_is_the_mean_over_assistant_tokens_that_transformers_gives(sft, tiny):
    chat = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["a", "bb", "c", "dddd"], strict=True)
    ]
    rows = [{"messages": chat}, {"question": "e", "completion": "f"}]
    run = sft(data=rows, eval_data=rows)
    net, tokenizer, logprobs = stock(tiny()), make_tokenizer(), []
    for messages in (
        chat[:2],
        chat,
        [{"role": "user", "content": "e"}, {"role": "assistant", "content": "f"}],
    ):
        tokens = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
        reply = range(len(tokens) - len(messages[-1]["content"]) - 1, len(tokens))
        logprobs.append(plain_scores(net, tokens, reply)[0])
    expected = pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
    assert run.metrics[0]["loss"] == expected and run.evals[0]["loss"] == expected
    assert (run.metrics[0]["reward"], run.metrics[0]["unscored"]) == (None, 0)


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3"])
def test_tool_calls_are_taught_and_their_results_are_not(sft, tmp_path, template):
    model = {}
    if template:
        (tmp_path / "t.jinja").write_text(real_template(template))
        model["chat_template"] = tmp_path / "t.jinja"
    episode = sft(data=[{"messages": TOOL_CHAT, "tools": [ADD]}], model=model).episodes(1)[0]
    call, answer = taught(episode)
    assert '{"name": "add", "arguments": {"a": 1}}' in call and call.endswith(
        "</tool_call><|im_end|>"
    )
    assert answer.endswith("Two.<|im_end|>") and "RESULT" not in answer
    whole = make_tokenizer().decode(episode["branches"][-1])
    assert "Adds." in whole and "RESULT" in whole


def test_a_reply_of_weight_zero_is_only_context(sft):
    chat = [TOOL_CHAT[0], {"role": "assistant", "content": "No.", "weight": 0}, *TOOL_CHAT[::3]]
    assert taught(sft(data=[{"messages": chat}]).episodes(1)[0]) == ["Two.<|im_end|>"]


def test_a_fractional_weight_multiplies_its_messages_loss(sft, tiny):
    chat = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "bb", "loss_weight": 0.25},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": "dddd"},
    ]
    net, sums = stock(tiny()), []
    for messages in (chat[:2], chat):
        tokens = make_tokenizer().apply_chat_template(messages)["input_ids"][:-1]
        reply = range(len(tokens) - len(messages[-1]["content"]) - 1, len(tokens))
        sums.append(plain_scores(net, tokens, reply)[0].sum().item())
    loss = sft(data=[{"messages": chat}]).metrics[0]["loss"]
    assert loss == pytest.approx(-(0.25 * sums[0] + sums[1]) / (3 + 5), abs=1e-4)


@pytest.mark.parametrize(
    ("row", "context", "expected"),
    [
        (
            {
                "prompt": [*TOOL_CHAT[::3], TOOL_CHAT[0]],
                "completion": [{"role": "assistant", "content": "C"}],
            },
            "Two.",
            "C",
        ),
        (
            {
                "prompt": [TOOL_CHAT[0], {"role": "assistant", "content": "It is"}],
                "completion": [{"role": "assistant", "content": " two."}],
            },
            "assistant\nIt is",
            " two.",
        ),
        ({"instruction": "When?", "context": "In 1999.", "response": "1999"}, "In 1999.", "1999"),
        ({"system_prompt": "Be kind.", "question": "Hi", "response": "Yo"}, "Be kind.", "Yo"),
        ({"instruction": "And?", "history": [["Hi", "Earlier"]], "output": "Yo"}, "Earlier", "Yo"),
        ({"prompt": "List.", "output": ["a", "b"]}, "List.", '["a", "b"]'),
        ({"prompt": "Name one.", "answers": ["a", "b"]}, "Name one.", "a"),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Sum?"},
                    {"from": "function_call", "value": '{"name": "add"}'},
                ]
            },
            "Sum?",
            '<tool_call>{"name": "add", "arguments": {}}</tool_call>',
        ),
        (
            {"messages": [TOOL_CHAT[0], {"role": "assistant", "content": "2", "reasoning": "Hm"}]},
            "Sum?",
            "<think>Hm</think>2",
        ),
        (
            {"prompt": "Sum?", "completion": "<think>\nHm\n</think>\n2"},
            "Sum?",
            "<think>\nHm\n</think>\n2",
        ),
    ],
)
def test_usual_shapes_of_rows(sft, row, context, expected):
    episode = sft(data=[row]).episodes(1)[0]
    assert taught(episode) == [expected + "<|im_end|>"]
    assert context in make_tokenizer().decode(
        episode["branches"][0][: episode["turns"][0]["start"]]
    )


def test_sft_and_rl_hold_out_the_same_prompts():
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Task {i}"},
                {"role": "assistant", "content": reply},
            ]
        }
        for i in range(40)
        for reply in "ab"
    ]
    config = EnvConfig(name="qa", eval_fraction=0.3)
    for_sft, for_rl = (
        load_workload(config, Overrides(data=rows), kind) for kind in ("chats", "tasks")
    )
    assert [task.id for task in for_sft.eval] == [task.id for task in for_rl.eval]


def test_an_environment_opens_a_prompt_as_it_will_in_rl(sft):
    episode = sft(env="calculator", data=[{"prompt": "1+1?", "answer": "2"}]).episodes(1)[0]
    assert len(episode["messages"]) == 11 and taught(episode) == ["2<|im_end|>"]


def test_a_shared_opening_is_computed_once(sft):
    rows = [{"prompt": "x" * 200 + letter, "answer": letter} for letter in "abcd"]
    one_pass = {"micro_batch_tokens": 1000}  # by default, it depends on a GPU's free memory
    row = sft(data=rows, rollout={"tasks_per_step": 4}, learner=one_pass).metrics[0]
    assert row["tokens_computed"] < row["tokens_flat"] / 3


def test_an_example_that_is_too_long_is_skipped_and_counted(sft, caplog):
    rows = [{"prompt": "a", "answer": "b"}, {"id": "long", "prompt": "a", "answer": "b" * 2000}]
    row = sft(data=rows).metrics[0]
    assert (row["skipped"], row["dropped_tasks"]) == (1, {"long": 1}) and "too long" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TOOL_CHAT[:1]},
        {"prompt": "Only a question"},
        {"messages": [TOOL_CHAT[0], {"role": "assistant", "content": " "}]},
    ],
)
def test_a_row_with_no_assistant_turn_is_refused(sft, row):
    with pytest.raises(etude.InputError, match="Row 2 of the data: it has no assistant turn"):
        sft(data=[{"messages": TOOL_CHAT}, row])


def test_a_row_with_no_prompt_is_refused(sft):
    with pytest.raises(etude.InputError, match="Row 1 of the data: it has no prompt column"):
        sft(data=[{"text": "A story."}])


@pytest.mark.slow
def test_sft_and_then_rl_are_two_commands(tiny, tmp_path, cli):
    (tmp_path / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"Task {i},yes\n" for i in range(40))
    )
    (tmp_path / "r.toml").write_text(
        f"model.name = '{tiny()}'\nenv = {{name = 'qa', data = 'rows.csv', eval_fraction = 0.2}}\n"
        "rollout.max_tokens = 6\noptimizer.lr = 1e-2\n"
    )
    said = cli("train", "r.toml", "algorithm.name=sft", "--out", "sft").stderr
    assert "does not read rollout.max_tokens" in said and "After:  loss 0." in said
    cli("train", "r.toml", "model.name=sft@best", "steps=1", "--out", "rl")
    assert etude.Run(tmp_path / "rl").evals[0]["reward"] == 1


def test_the_best_checkpoint_has_the_lowest_validation_loss(sft):
    rows = {
        "data": [{"prompt": "q", "answer": "aab"}],
        "eval_data": [{"prompt": "r", "answer": "aac"}],
    }
    run = sft(steps=30, eval={"every": 2}, checkpoint={"keep": 1}, optimizer={"lr": 3e-2}, **rows)
    best = min(run.evals, key=lambda row: row["loss"])["step"]
    kept = sorted(int(path.name[5:]) for path in (run.path / "checkpoints").iterdir())
    assert kept == [best, 30]


def test_a_runs_best_episodes_are_a_file_for_sft(train, sft, tmp_path, cli):
    opening = [{"role": "user", "content": "Like so?"}, {"role": "assistant", "content": "so"}]
    rows = [{"prompt": [*opening, {"role": "user", "content": row["prompt"]}]} for row in TASKS]
    run = train(
        "rl",
        env=Twice,
        data=rows,
        steps=6,
        rollout={"stop": list("aeiou0123456789ABCDEFGHIJKLMNOP")},
    )
    cli("episodes", "rl", "best.jsonl")
    best = [json.loads(line) for line in (tmp_path / "best.jsonl").read_text().splitlines()]
    whole = [e for step in range(1, 7) for e in run.episodes(step) if not e["truncated"]]
    assert len(best) == len({example["id"] for example in best}) > 5
    for example in best:
        assert example["reward"] == max(e["reward"] for e in whole if e["task_id"] == example["id"])
    for episode in sft(data=tmp_path / "best.jsonl").episodes(1):
        assert [turn["message"] for turn in episode["turns"]] == [3, 5]
    assert "must be a new file" in cli("episodes", "rl", "best.jsonl", status=2).stderr
    with pytest.raises(etude.InputError, match="reward of 9 or more"):
        run.export_episodes(tmp_path / "none.jsonl", min_reward=9)
