"""Preference pairs and SFT examples, drawn from stored episodes."""

import pytest

import etude
from etude.core.episode import CUT, Episode, Turn
from etude.envs.workload import Overrides
from etude.runs.folder import RunFolder
from etude.system.files import read_lines, write_lines
from etude.training.launch import workload_of
from etude.training.recipe import load_recipe

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def call(id, a):
    function = {"name": "add", "arguments": {"a": a}}
    return reply("") | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def episode(reward, *rest, task="t", opening=None, info=None, **fields):
    opening = opening or [user("Go.")]
    messages = [*opening, *(reply(m) if isinstance(m, str) else m for m in rest)]
    turns = [
        Turn("agent", "default", m["content"], "stop", message=i, info=info or {})
        for i, m in enumerate(messages)
        if i >= len(opening) and m["role"] == "assistant"
    ]
    whole = Episode(
        task, {"agent": reward}, conversations={"agent": messages}, turns=turns, **fields
    )
    return whole.record()


@pytest.fixture
def stored(tmp_path):
    def store(*steps, evaluation=(), **about):
        folder = RunFolder(tmp_path / "run")
        folder.note(**{"data": {"train": "a", "eval": "b"}} | about)
        for step, episodes in enumerate(steps, 1):
            folder.write_episodes(step, episodes)
        rows = [{"step": step, "reward": 0.5} for step in range(1, len(steps) + 1)]
        write_lines(folder.metrics_file, rows)
        if evaluation:
            folder.write_episodes(0, evaluation, evaluation=True)
            write_lines(folder.evals_file, [{"step": 0, "reward": 0.5}])
        return etude.Run(folder.path)

    return store


def drawn(run, **options):
    dest = run.path.with_name("drawn.jsonl")
    dest.unlink(missing_ok=True)
    assert run.export_episodes(dest, **options) == len(read_lines(dest))
    return read_lines(dest)


def pairs(run, **options):
    rows = drawn(run, pairs=True, **options)
    return [(row["chosen"][-1]["content"], row["rejected"][-1]["content"]) for row in rows]


def test_the_widest_pairs_of_each_task_are_taken(stored):
    group = [episode(r, text) for r, text in ((0.6, "b"), (-1, "d"), (1, "a"), (0.5, "c"))]
    run = stored([*group, episode(0.2, "x", task="u"), episode(0, "y", task="u")])
    assert pairs(run) == [("a", "d"), ("x", "y")]
    assert pairs(run, per_task=9) == [("a", "d"), ("b", "c"), ("x", "y")]
    assert pairs(run, per_task=9, min_margin=0.2) == [("a", "d"), ("x", "y")]
    assert pairs(run, per_task=9, min_reward=0.6) == [("a", "d"), ("b", "c")]


@pytest.mark.parametrize(
    "other",
    [
        episode(1, "b"),
        episode(None, "b"),
        episode(0, "a "),
        episode(0, ""),
        episode(0, "b", task="u"),
        episode(0, "b", part="other"),
        episode(0, "b", tools=TOOLS),
        episode(0, "b", opening=[user("Stop.")]),
        episode(0, "b", truncated=True),
        episode(0, "b", info={CUT: [0]}),
        episode(0, "a", user("Again."), "b"),
    ],
)
def test_what_makes_no_pair(stored, other):
    with pytest.raises(etude.InputError, match="gives no pair"):
        pairs(stored([episode(1, "a"), other]))


def test_sides_that_part_at_the_environments_message_or_are_of_two_steps_make_no_pair(stored):
    lucky, unlucky = episode(1, "a", user("Heads."), "b"), episode(0, "a", user("Tails."), "c")
    with pytest.raises(etude.InputError, match="gives no pair"):
        pairs(stored([lucky, unlucky], [episode(0, "d")]))


def test_a_reply_counts_by_its_mean_reward_and_a_contradiction_is_dropped(stored):
    noisy = [episode(1, "a"), episode(0, "a"), episode(0, "a"), episode(0.5, "b")]
    first, second = ([episode(r, "x", task="u"), episode(1 - r, "y", task="u")] for r in (0, 1))
    assert pairs(stored([*noisy, *first], second)) == [("b", "a")]


def test_pairs_with_tools_and_several_turns_are_read_back_for_dpo(stored):
    opening = [user("Example."), reply("Shown."), user("Go.")]

    def played(reward, id, a):
        result = {"role": "tool", "content": str(a), "tool_call_id": id}
        return episode(
            reward, call(id, a), result, str(a), user("Bye."), opening=opening, tools=TOOLS
        )

    (row,) = drawn(stored([played(1, "i", 1), played(0, "j", 2), played(1, "k", 1)]), pairs=True)
    assert (row["prompt"], row["tools"]) == (opening, TOOLS)
    recipe = load_recipe(None, {"algorithm": {"name": "dpo"}})
    (task,) = workload_of(recipe, Overrides(data=[row])).train
    assert [m["content"] for m in task.messages] == ["Example.", "Shown.", "Go."] and task.tools
    assert [m["content"] for m in task.answer["rejected"]] == ["", "2", "2"]


def test_held_out_episodes_must_be_asked_for(stored, caplog):
    held = [episode(1, "held"), episode(0, "bad")]
    run = stored([episode(1, "a"), episode(0, "b")], evaluation=held)
    assert pairs(run) == [("a", "b")] and not caplog.text
    assert pairs(run, held_out=True) == [("held", "bad")] and "held-out tasks" in caplog.text
    run = stored(evaluation=held, kind="evaluation")
    for options in ({}, {"pairs": True}):
        with pytest.raises(etude.InputError, match="--held-out"):
            drawn(run, **options)
    assert [row["messages"][-1]["content"] for row in drawn(run, held_out=True)] == ["held"]


def test_an_evaluation_of_training_tasks_leaks_nothing(stored):
    played = [episode(1, "a"), episode(0, "b")]
    run = stored(evaluation=played, kind="evaluation", data={"train": "a", "eval": "a"})
    assert pairs(run) == [("a", "b")] and len(drawn(run)) == 1
