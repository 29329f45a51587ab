"""Several policies in one run: scripts, adapters on one base, past selves, and tournaments."""

import json
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

import etude
from etude.training import policies
from etude.training.api import recipe_of
from etude.training.deployment import open_deployment
from etude.training.launch import workload_of
from etude.training.offline import run_evaluation
from etude.training.opponents import members
from etude.training.sources import find_sources
from tests.training.toys import lower_case, weights_of

RANDOM, HEURISTIC = (f"etude.envs.gomoku:{name}_player" for name in ("random", "heuristic"))
GOMOKU = ["gomoku", "env.opponent=policy", "env.eval_tasks=20"]
POOL = {
    "policies": {"old": {"past": "default", "pool_every": 2, "pool_size": 2}},
    "roles": {"b": "old"},
}


class Pair(etude.Env):
    roles = ("a", "b")

    def __init__(self, paid: tuple[str, ...] = ("a", "b")):
        self.paid = paid

    def reset(self, task):
        return etude.Step(task.prompt, next_role=self.roles)

    def step(self, action):
        rewards = {role: lower_case(action.together[role].text, None) for role in self.paid}
        return etude.Step(rewards=rewards, done=True)


@pytest.mark.parametrize("rank", [0, 2])
def test_one_policys_update_never_changes_anothers_weights(train, tiny, rank):
    own = {"policies": {"other": {"name": tiny(), "lora_rank": rank}}, "roles": {"b": "other"}}
    own |= {"model": {"lora_rank": rank}, "deterministic": True}

    def weights(out, *paid):
        run = train(out, env={"name": Pair, "paid": paid}, **own)
        assert all((row["logprob_gap/other"] or 0) < 1e-4 for row in run.metrics)
        return weights_of(run), weights_of(run, "other")

    both, first, second = weights("both", "a", "b"), weights("a", "a"), weights("b", "b")
    assert both == (first[0], second[1])
    assert both[0] != second[0] and both[1] != first[1]


def test_adapters_and_frozen_policies_hold_one_copy_of_their_base(tiny):
    others = {"other": {"name": tiny(), "lora_rank": 4}, "judge": {"name": tiny()}}
    settings = {"policies": others, "roles": {"b": "other", "judge": "judge"}}
    model = {"name": tiny(), "lora_rank": 2}
    recipe, given = recipe_of(None, model, Pair, [{"prompt": "Go."}], None, settings)
    workload, sources = workload_of(recipe, given), find_sources(recipe)
    specs = policies.engine_specs(recipe, workload, sources, {"default", "other"})
    with ExitStack() as stack:
        loaded = open_deployment(recipe, stack).start_engines(specs, stack).values()
    places = [{p.data_ptr() for p in own.sampler.inference_model.parameters()} for own in loaded]
    trained = [{p.data_ptr() for p in own.sampler.trainable.values()} for own in loaded]
    assert places[0] - trained[0] == places[1] - trained[1] == places[2]
    assert trained[0] and not trained[0] & trained[1]


def sampled_by(run, step):
    """How far a policy's weights at that step are from having sampled the role b."""
    from tests.tiny import plain_scores, stock

    net = stock(run.export(run.path.with_name(f"{run.path.name}-{step}"), checkpoint=step))

    def gap(episode):
        turn = episode["turns"][1]
        tokens, at = episode["branches"][turn["branch"]], range(turn["start"], turn["end"])
        return (plain_scores(net, tokens, at)[0] - torch.tensor(turn["logprobs"])).abs().max()

    return gap


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": {"lora_rank": 2}},
        pytest.param({"cluster": {"learners": 2}}, marks=pytest.mark.cluster),
        pytest.param(
            {"cluster": {"placement": "disaggregated"}, "model": {"lora_rank": 2}},
            marks=pytest.mark.cluster,
        ),
    ],
    ids=str,
)
def test_a_pool_plays_past_weights_and_a_resume_meets_the_same(train, settings):
    own = {"env": Pair, "deterministic": True, "eval_data": [{"prompt": "Other"}]} | POOL | settings
    own |= {"eval": {"every": 7, "temperature": 1.0}}
    whole = train("whole", steps=7, checkpoint={"every": 0}, **own)
    train("parts", steps=3, **own)
    parts = train("parts", steps=7, **own)
    assert weights_of(parts) == weights_of(whole)
    met = [whole.episodes(step)[0]["turns"][1]["versions"][0] for step in range(1, 8)]
    assert met[:2] == [0, 0] and max(met) > 0 and all(v < s for s, v in enumerate(met, 1))
    assert sorted(p.name[-1] for p in (whole.path / "past").iterdir()) == ["0", "4", "6", "7"]
    assert [match["against"] for match in parts.evals[-1]["matches"]] == [0, 3]
    assert [p.name for p in (whole.path / "checkpoints").glob("*/*/")] == ["default"]
    start, later = sampled_by(whole, 0), sampled_by(whole, max(met))
    episode = whole.episodes(met.index(max(met)) + 1)[0]
    assert later(episode) < 1e-4 < start(episode)
    assert start(whole.episodes(7, evaluation=True)[0]) < 1e-4


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_is_evaluated_against_the_opponent_that_it_met(train, rank):
    own = {"env": Pair, "eval_data": [{"prompt": "Other"}], "eval": {"temperature": 1.0}} | POOL
    run = train(model={"lora_rank": rank}, **own)
    data, settings = own.pop("eval_data"), {"rollout": {"max_tokens": 6}}
    recipe, given = recipe_of(None, run, own.pop("env"), data, data, own | settings)
    _, ((episode,),) = run_evaluation(recipe, workload_of(recipe, given), quiet=True)
    assert sampled_by(run, 0)(episode.record()) < 1e-4 < sampled_by(run, 2)(episode.record())


def test_a_runs_reward_is_that_of_its_first_trained_role(train, tmp_path):
    (tmp_path / "own.py").write_text("def echo(messages, rng):\n    return 'x' * 6\n")
    script = {"policies": {"s": {"script": f"{tmp_path}/own.py:echo"}}, "roles": {"a": "s"}}
    run = train(env=Pair, steps=1, eval_data=[{"prompt": "Other"}], **script)
    for row in run.metrics + run.evals:
        assert row["reward"] == row["reward/b"] < row["reward/a"] == 1


def test_a_pool_holds_the_start_and_the_newest():
    config = etude.training.config.ModelConfig(past="default", pool_size=2)
    assert [members(config, n) for n in (0, 10, 45)] == [[0], [0, 10], [0, 30, 40]]


def test_a_script_plays_a_role_and_is_never_trained(train, tmp_path):
    (tmp_path / "own.py").write_text("def echo(messages, rng):\n    return rng.choice('xyz') * 6\n")
    script = {"policies": {"s": {"script": f"{tmp_path}/own.py:echo"}}, "roles": {"b": "s"}}
    run = train(env=Pair, rollout={"max_staleness": 1}, **script)
    assert [row["reward/b"] for row in run.metrics] == [1, 1]
    assert len({episode["turns"][1]["text"] for episode in run.episodes(1)}) == 3
    assert load_file(next(run.path.glob("checkpoints/*/default/model.safetensors")))
    assert not list(run.path.glob("checkpoints/*/s"))


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ({"past": "nobody"}, "must be a policy that is trained, not 'nobody'"),
        ({"past": "old"}, "must be a policy that is trained"),
        ({"past": "default", "lora_rank": 2}, "lora_rank has no effect with a past"),
        ({"name": "m", "pool_size": 2}, "pool_size has no effect without a past"),
        ({"script": "os:getcwd"}, "must be a function of `messages`"),
        ({"script": "none.py:f"}, "There is no file"),
    ],
)
def test_a_wrong_policy_is_named(train, policy, said):
    with pytest.raises(etude.InputError, match=said):
        train(env=Pair, **POOL | {"policies": {"old": policy}})


@pytest.mark.slow
def test_a_tournament_of_scripts_and_of_each_policy_of_a_run(cli, tiny, tmp_path):
    rival = {"policies": {"rival": {"name": tiny()}}, "roles": {"opponent": "rival"}}
    env = {"opponent": "policy", "eval_tasks": 0}
    etude.train("gomoku", model=tiny(), env=env, steps=1, out=tmp_path / "run", quiet=True, **rival)
    said = cli("tournament", *GOMOKU, RANDOM, "run@1:rival", HEURISTIC, "--json").stdout
    standings, matches = json.loads(said).values()
    assert [row["player"] for row in standings] == [HEURISTIC, RANDOM, "run@1:rival"]
    assert sum(row["wins"] - row["losses"] for row in standings) == 0
    for row in matches:
        assert row["wins"] + row["draws"] + row["losses"] == 40
        assert row["first"]["wins"] + row["second"]["wins"] == row["wins"]
        assert (
            row["win_rate_interval"][0]
            <= row["win_rate"]
            == row["wins"] / 40
            <= row["win_rate_interval"][1]
        )
    cut = cli(
        "tournament", *GOMOKU, "env.size=9", "env.row=5", "rollout.max_turns=2", RANDOM, HEURISTIC
    )
    assert "0 won, 0 drawn, 0 lost" in cut.stdout and "40 unfinished" in cut.stdout
    assert "env.opponent=policy" in cli("tournament", "gomoku", RANDOM, HEURISTIC, status=2).stderr


def test_the_cooperative_example_keeps_each_sides_days_from_the_other(tmp_path, cli):
    from tests.test_docs import ROOT

    row = {"host": ["Monday", "Friday"], "guest": ["Tuesday", "Friday"], "answer": "Friday"}
    said = [["Hi.", "Hi.", "Friday", last] for last in ("Friday", "Monday", "Monday or Friday")]
    (tmp_path / "t.json").write_text(json.dumps([row | {"replies": own} for own in said]))
    graded = cli("env", "grade", f"{ROOT}/examples/meeting.py:Meeting", "t.json").stdout
    assert [json.loads(line)["reward"] for line in graded.splitlines()] == [1, 0, 0]
