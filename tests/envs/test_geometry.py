import pytest

import etude
from etude.envs.config import EnvConfig
from etude.envs.geometry import Geometry
from etude.envs.workload import load_workload


def opened(task, **settings):
    env = Geometry(**settings)
    return env, env.reset(task)[-1]


@pytest.mark.parametrize("name", ["geometry3k", "mathvision_geometry"])
def test_real_problems_show_their_diagram_and_only_the_gold_answer_scores(real_data, name):
    data = str(real_data / name / "problems.jsonl")
    for task in load_workload(EnvConfig(name="geometry", data=data)).train:
        env, question = opened(task)
        assert question["content"].count("<image") == len(question["images"]) == 1
        assert question["images"][0].pixels().mode == "RGB"
        assert env.step(etude.Action(rf"So \boxed{{{task.answer}}}")).reward == 1
        for wrong in ("", "I cannot tell.", *(set(env.choices) - {task.answer})):
            assert env.step(etude.Action(wrong)).reward == 0


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        *(
            (reply, 1)
            for reply in (
                " B.",
                "B. 13",
                "Answer: B",
                "The answer is **(B)**.",
                "13",
                r"\boxed{\text{B}}",
            )
        ),
        *(
            (reply, 0)
            for reply in ("A", "A triangle has sides.", "Answer: B or C", "A. 13", "A B C D", "12")
        ),
    ],
)
def test_a_choice_is_its_letter_or_its_value(reply, reward):
    task = etude.Task(0, "Find x.", "B", {"choices": ["12", "13", "14", "15"]})
    assert opened(task)[0].step(etude.Action(reply)).reward == reward


@pytest.mark.parametrize("tool", [False, True])
def test_drawn_tasks_are_repeatable_and_share_no_picture_across_splits(tool):
    config = EnvConfig(name="geometry", tool=tool, train_tasks=60, eval_tasks=60)
    first, second = load_workload(config), load_workload(config)
    assert [task.images for task in first.eval] == [task.images for task in second.eval]
    assert not {task.images for task in first.train} & {task.images for task in first.eval}
    assert not any(character.isdigit() for task in first.train for character in task.prompt)


def test_the_calculator_answers_each_sum_once_and_only_when_it_is_offered():
    task, call = etude.Task(0, "Area?", 540), etude.Action("It is 12×45 = 500, not 3/4 or 1 / 0")
    env = opened(task, tool=True)[0]
    assert env.step(call) == etude.Step("12 * 45 = 540\n1 / 0 = undefined\nWhat is the answer?")
    assert env.step(etude.Action("12 * 45 = 540")) == etude.Step(reward=1, done=True)
    assert opened(task)[0].step(call).done
