"""The same completions get the same rewards from Etude and from TRL's own GRPOTrainer."""

import asyncio
import math
import sqlite3
from functools import partial

import pytest
import trl
from datasets import Dataset
from trl import rewards as trl_rewards

import etude
from tests.envs.grading import graded, trained
from tests.envs.test_reward_models import save_decoder
from tests.tiny import make_tokenizer, real_template


def scored_by_trl(model, out, rows, turns, functions, weights=None, step=0, **arguments):
    """Each row's total and parts. `turns` has the token ids that each round of sampling gives."""

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return turns.pop(0), None, None

    config = trl.GRPOConfig(
        output_dir=out,
        num_generations=2,
        per_device_train_batch_size=len(rows),
        max_completion_length=400,
        reward_weights=weights,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    data = Dataset.from_list(rows)
    trainer = Replaying(str(model), list(functions), args=config, train_dataset=data, **arguments)
    trainer.state.global_step, trainer.state.max_steps = step, 8
    trainer._generate_and_score_completions([dict(row) for row in rows])
    logged, scale = trainer._logs["rewards"], trainer.reward_weights.tolist()
    parts = [{name: values[i] for name, values in logged.items()} for i in range(len(rows))]
    totals = [
        sum(w * v for w, v in zip(scale, part.values(), strict=True) if not math.isnan(v))
        for part in parts
    ]
    parts = [{name: v for name, v in part.items() if not math.isnan(v)} for part in parts]
    return pytest.approx(totals, abs=1e-4), [pytest.approx(part, abs=1e-4) for part in parts]


def scheduled(completion_ids, trainer_state, **kwargs):
    return [
        sum(ids) / 100 * trainer_state.global_step / trainer_state.max_steps
        for ids in completion_ids
    ]


async def only_some(prompts, completions, size, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_metric("twice", 1)
    log_metric("twice", 2)
    log_extra("sizes", size)
    return [len(str(p)) if n > 1 else None for p, n in zip(prompts, size, strict=True)]


def by_keywords(scale, **kwargs):
    return [scale * len(str(completion)) for completion in kwargs["completions"]]


@pytest.mark.slow
@pytest.mark.parametrize("conversational", [True, False])
def test_functions_and_a_reward_model(tiny, tmp_path, conversational):
    rows = [
        {
            "id": size,
            "prompt": [{"role": "user", "content": p}] if conversational else p,
            "size": size,
        }
        for size, p in enumerate(["Go", "Why not?"], 1)
    ]
    functions = [
        scheduled,
        only_some,
        partial(by_keywords, 0.1),
        str(save_decoder(tmp_path / "liking")),
        trl_rewards.get_soft_overlong_punishment(4, 3),
        trl_rewards.get_repetition_penalty_reward(1),
        *[trl_rewards.think_format_reward] * conversational,
    ]
    weights = [0.5 * (i + 1) for i in range(len(functions))]
    env = {"name": "trl", "functions": functions, "weights": weights, "max_steps": 8}
    run = trained(tiny, tmp_path, env, rows, steps=2)
    episodes = run.episodes(2)
    ids = [e["branches"][0][e["turns"][0]["start"] :] for e in episodes]
    played = [rows[e["task_id"] - 1] for e in episodes]
    totals, parts = scored_by_trl(tiny(), tmp_path, played, [ids], functions, weights, step=1)
    assert [e["reward"] for e in episodes] == totals
    assert [e["metrics"].pop("twice") for e in episodes] == [1.5] * 4
    assert [e["metrics"] for e in episodes] == parts
    assert [e["turns"][0]["info"]["sizes"] for e in episodes] == [row["size"] for row in played]


class Counter:
    def __init__(self):
        self.store = sqlite3.connect(":memory:")  # which only its own thread may use

    def reset(self, target, **kwargs):
        self.count, self.target = 0, target
        return f" Count to {target}."

    def add(self, amount: int) -> dict:
        """Add to the count.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("it only goes up")
        (self.count,) = self.store.execute("SELECT ? + ?", (self.count, amount)).fetchone()
        return {"count": self.count}

    def get_reward(self):
        return float(self.count == self.target)


class Lamp:
    def reset(self, **kwargs):
        assert "environment" not in kwargs
        self.count = 0

    async def press(self) -> str:
        """Press the switch."""
        self.count += 10
        return "click"


def counted(environments, **kwargs):
    return [environment.count for environment in environments]


def transcript(prompts, completions, **kwargs):
    """Sees every role, text and call that the reward functions are shown."""

    def text(messages):
        calls = [call["function"] for m in messages for call in m.get("tool_calls", ())]
        named = [(call["name"], call["arguments"]) for call in calls]
        return repr(
            [named, *((m["role"], m.get("name"), m.get("content") or "") for m in messages)]
        )

    return [sum(text(p + c).encode()) / 100 for p, c in zip(prompts, completions, strict=True)]


FACTORIES = {"counter": Counter, "lamp": lambda: Lamp()}


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_environment_classes(tiny, tmp_path):
    scripts = [
        ("counter", [call("add", '{"amount": 2}'), call("add", '{"amount": 3}'), "Done."]),
        ("counter", [call("add", '{"amount": -1}'), "I cannot."]),
        ("lamp", [call("press"), "It is on."]),
        ("lamp", ["No."]),
    ]
    prompt = [{"role": "user", "content": "Hello."}]
    rows = [{"prompt": prompt, "environment": kind, "target": 5} for kind, _ in scripts]
    tokenizer = make_tokenizer(real_template("qwen2_5"))
    turns = [
        [tokenizer.encode(replies[i] + "<|im_end|>") for _, replies in scripts if i < len(replies)]
        for i in range(3)
    ]
    totals, parts = scored_by_trl(
        tiny(),
        tmp_path,
        rows,
        turns,
        [counted, transcript],
        [0.5, 1],
        environment_factory=FACTORIES,
        processing_class=tokenizer,
    )
    episodes = graded(
        tmp_path,
        f"{__name__}:FACTORIES",
        [row | {"replies": replies} for row, (_, replies) in zip(rows, scripts, strict=True)],
        functions=[f"{__name__}:counted", f"{__name__}:transcript"],
        weights=[0.5, 1],
    )
    assert [e.reward for e in episodes] == totals
    assert [e.metrics.pop("tool_failures") for e in episodes] == [0, 1, 0, 0]
    assert [e.metrics for e in episodes] == parts
    assert episodes[0].metrics["Counter"] == 1 and episodes[0].metrics["counted"] == 5


class Riddle:
    made = 0

    def __init__(self):
        Riddle.made += 1
        self.count = 0

    def reset(self, prompt):
        self.count += 1
        return "Say anything."

    async def get_reward(self):
        return 7


def test_a_class_needs_no_data_and_its_instances_are_used_again(tiny, tmp_path):
    run = trained(tiny, tmp_path, {"name": Riddle, "functions": [counted]}, steps=3)
    assert [row["reward"] for row in run.metrics] == [8, 9, 10]
    assert Riddle.made == 4 + 1  # and one to check it
    assert run.episodes(1)[0]["messages"][0]["content"] == "Say anything."


def test_an_episode_that_runs_out_of_turns_is_scored_as_it_stands(tmp_path):
    rows = [{"prompt": "Go.", "target": 2, "replies": [call("add", '{"amount": 1}')] * 2}]
    (episode,) = graded(tmp_path, f"{__name__}:Counter", rows, functions=[f"{__name__}:counted"])
    assert episode.truncated and episode.reward == 1 + 2


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def last_result(completions):
    return [int(completion[-2]["content"]) for completion in completions]


def test_tools_need_no_class(tmp_path):
    rows = [{"prompt": "Go.", "replies": [call("double", '{"number": 4}'), "Eight."]}]
    names = {"functions": [f"{__name__}:last_result"], "tools": [f"{__name__}:double"]}
    assert graded(tmp_path, "trl", rows, **names)[0].reward == 8


@pytest.mark.slow
def test_rollout_workers_copy_an_instance_or_say_that_they_cannot(tiny, tmp_path):
    env, rollout = {"name": Lamp, "functions": [counted]}, {"workers": 1}
    assert trained(tiny, tmp_path, env, rollout=rollout).metrics[0]["env/counted"] == 0
    with pytest.raises(etude.InputError, match=r"environments\[i\]\.count, and that instance is"):
        trained(tiny, tmp_path / "b", env | {"name": Counter}, [{"target": 1}], rollout)


def by_epoch(completions, trainer_state):
    return [getattr(trainer_state, "epoch", 0)] * len(completions)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Lamp", {}, "nothing rewards Lamp"),
        ("FACTORIES", {}, "has the environment 'lump', and there are counter, lamp"),
        ("counted", {}, "Name their class in env.name"),
        ("by_epoch", {}, r"trainer_state\.epoch, which is unknown"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, name, settings, message):
    rows = [{"prompt": "Go", "environment": "lump", "reply": ""}]
    with pytest.raises(etude.InputError, match=message):
        graded(tmp_path, f"{__name__}:{name}", rows, **settings)
