import pytest

import etude
from etude.algorithms.config import PRESETS
from etude.runs.recipes import differences, read_table, to_toml, validate
from etude.training.config import Recipe
from etude.training.recipe import load_recipe


def recipe(**tables):
    return validate({"env": {"name": "qa"}, **tables}, Recipe)


@pytest.mark.parametrize("name", PRESETS)
def test_a_stored_recipe_reads_back_the_same(name, tmp_path):
    teacher = {"teacher": {"name": "some/model"}} if name == "distill" else {}
    first = recipe(algorithm={"name": name}, policies=teacher)
    (tmp_path / "recipe.toml").write_text(to_toml(first))
    assert differences(first, validate(read_table(tmp_path / "recipe.toml"), Recipe)) == []


def test_another_name_takes_effect_on_a_runs_own_recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text(to_toml(recipe(algorithm={"kl_weight": 0.1})))
    changed = load_recipe(tmp_path / "recipe.toml", {"algorithm": {"name": "gspo"}})
    assert changed.algorithm == recipe(algorithm={"name": "gspo", "kl_weight": 0.1}).algorithm


def test_a_name_sets_defaults_that_keys_override():
    dapo = recipe(algorithm={"name": "dapo", "clip": 0.1, "refill": 1}).algorithm
    assert (dapo.clip, dapo.clip_high, dapo.refill) == (0.1, 0.28, 1)
    assert recipe(algorithm={"clip": 0.1}).algorithm.clip_high == 0.1


def test_an_asynchronous_run_has_its_own_default():
    stale = {"max_staleness": 2}
    assert recipe(rollout=stale).algorithm.loss == "dppo"
    assert recipe(rollout=stale, algorithm={"name": "grpo"}).algorithm.loss == "clip"


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"algorithm": {"name": "grppo"}}, "Did you mean 'grpo'"),
        ({"algorithm": {"name": ["grpo"]}}, "is not known"),
        ({"algorithm": {"loss": "icepoop"}}, "Did you mean 'icepop'"),
        ({"algorithm": {"gamma": 0.9}}, "algorithm.gamma has no effect with the advantage 'grpo'"),
        ({"algorithm": {"name": "cispo", "clip": 0.1}}, "algorithm.clip has no effect"),
        ({"algorithm": {"kl_estimator": "k2"}}, "while algorithm.kl_weight is 0"),
        ({"algorithm": {"loss": "cross_entropy"}}, "needs algorithm.name = 'sft'"),
        ({"algorithm": {"name": "sft", "loss": "clip"}}, "samples nothing"),
        ({"algorithm": {"name": "sft"}, "rollout": {"max_staleness": 1}}, "must be 0"),
        ({"algorithm": {"name": "distill"}}, "set policies.teacher.name"),
        ({"algorithm": {"minibatches": 5}}, "at most rollout.tasks_per_step"),
        ({"algorithm": {"length_penalty": 1, "length_free": 128}}, "below rollout.max_tokens"),
        ({"deterministic": True, "rollout": {"max_staleness": 1}}, "deterministic needs"),
        ({"optimizer": {"value_lr": 1}}, "value head"),
        ({"curriculum": {"easy_from": 0.5}}, "needs keep_easy"),
        ({"env": {"name": "mix"}}, "need each other"),
        ({"env": {"name": "mix", "parts": {"qa": {}}, "data": "x"}}, "env.parts.NAME.data"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tables, cause):
    with pytest.raises(etude.InputError, match=cause):
        recipe(**tables)
