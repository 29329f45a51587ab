from etude.envs.workload import load_workload
from etude.training.api import recipe_of
from etude.training.launch import run_training
from tests.tiny import save_model
from tests.training.toys import TASKS, lower_case

ROLLOUT = {"max_tokens": 2, "tasks_per_step": 4, "group_size": 2}


def trained_on(run, step):
    return {episode["task_id"] for episode in run.episodes(step)}


def test_evaluation_tasks_are_never_trained_on(train):
    run = train(data=TASKS[:6], eval_data=TASKS[:2], steps=1, rollout=ROLLOUT)
    assert trained_on(run, 1) == {2, 3, 4, 5}


def test_a_run_that_began_with_them_carries_on_in_its_order(train, tiny, tmp_path, caplog):
    data = {"data": TASKS[:8], "eval_data": TASKS[:2]}
    settings = {"steps": 1, "rollout": ROLLOUT | {"max_context": 256}, "optimizer": {"lr": 1e-2}}
    recipe, given = recipe_of(None, tiny(), lower_case, *data.values(), settings)
    whole = load_workload(recipe.env, given, whole=True)
    run_training(recipe, tmp_path / "run", quiet=True, workload=whole)
    run = train(**data, steps=2, rollout=ROLLOUT)
    assert trained_on(run, 1) | trained_on(run, 2) == set(range(8))
    assert "not on unseen tasks" in caplog.text


def test_sft_takes_any_example_that_the_model_can(train, tmp_path):
    model = save_model(tmp_path / "long", max_position_embeddings=4400)
    rows = [{"prompt": "x" * length, "completion": "y"} for length in (4200, 4400)]
    rollout = {"max_context": None, "tasks_per_step": 2}
    run = train(
        model={"name": str(model)}, env=None, algorithm="sft", data=rows, steps=1, rollout=rollout
    )
    assert {episode["task_id"] for episode in run.episodes(1) if episode["turns"]} == {0}
