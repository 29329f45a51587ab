"""A self-play run's rating, its games against fixed opponents, and which checkpoint is its best."""

import math
import random

import pytest

import etude
from etude.core.episode import Episode, Turn
from etude.core.outcomes import outcome
from etude.runs.best import best_of
from etude.runs.folder import RunFolder
from etude.runs.health import health_line
from etude.runs.ratings import with_ratings
from tests.dashboard.written import steps_of, write_run
from tests.training.toys import weights_of


class Higher(etude.Env):
    """The second to speak wins a tie."""

    roles = ("a", "b")

    def reset(self, task):
        return etude.Step(task.prompt, choice=["1", "2", "3"])

    def step(self, action):
        if action.role == "a":
            self.first = action.text
            return etude.Step("And you?", next_role="b", choice=["1", "2", "3"])
        won = 1 if self.first > action.text else -1
        return etude.Step(rewards={"a": won, "b": -won}, done=True)


def three(messages):
    return "3"


def one(messages):
    return "1"


def broken(messages):
    raise KeyError("board")


def match(against, wins, draws, losses):
    return {"against": against, "wins": wins, "draws": draws, "losses": losses}


def test_a_rating_is_elo_and_is_finite_when_one_side_wins_all():
    rows = [{"step": 0, "matches": []}, {"step": 5, "matches": [match(0, 900, 199, 0)]}]
    start, later = with_ratings(rows)
    assert start["rating"] == 0 and later["rating"] == pytest.approx(400)  # 1000 points to 100
    (swept,) = with_ratings([{"step": 5, "matches": [match(0, 100, 0, 0)]}])
    assert swept["rating"] == pytest.approx(400 * math.log10(201))
    assert 0 < swept["rating_interval"][0] < swept["rating_interval"][1] < 1500


def test_the_intervals_hold_the_true_ratings_and_later_games_revise_earlier_ones():
    true, rng, held = [0, 150, 400, 350], random.Random(0), []

    def played(step, against):
        chance = 1 / (1 + 10 ** ((true[against] - true[step]) / 400))
        wins = sum(rng.random() < chance for _ in range(100))
        return match(against, wins, 0, 100 - wins)

    for _ in range(200):
        rows = [{"step": s, "matches": [played(s, a) for a in range(s)]} for s in range(4)]
        ends = [row["rating_interval"] for row in with_ratings(rows)]
        held += [ends[s][0] < true[s] < ends[s][1] for s in (1, 2, 3)]
    assert 0.92 < sum(held) / len(held) < 0.98
    assert with_ratings(rows[:2])[1]["rating"] != with_ratings(rows)[1]["rating"]


def test_the_best_of_self_play_goes_by_its_rating_or_else_is_the_latest():
    rows = [{"step": s, "reward": -s, "rivalry": 1.0} for s in (1, 2, 3)]
    assert best_of([1, 2, 3], rows, list) == best_of([1, 2, 3], [], lambda: rows) == 3
    assert best_of([1, 2, 3], [row | {"rating": row["step"] == 2} for row in rows], list) == 2


def test_losing_to_an_earlier_self_is_unhealthy(tmp_path):
    def health(name, *counts):
        evals = [{"step": 2, "reward": 0, "matches": [match(0, *counts)]}]
        return health_line(write_run(tmp_path / name, steps_of([0, 0]), evals))

    assert "losing to its earlier self" in health("lost", 10, 50, 40)
    assert "healthy" in health("even", 20, 50, 30)


@pytest.fixture
def self_play(train):
    def run(out, **settings):
        own = {"env": Higher, "eval_data": [{"prompt": "Other"}], "deterministic": True}
        own |= {"policies": {"top": {"script": f"{__name__}:three"}}}
        own |= {"eval": {"every": 1, "samples": 24, "rating": True, "opponents": ["top"]}}
        return train(out, **own | settings)

    return run


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_that_learns_rises_above_its_start_and_is_scored_by_seat(self_play, workers):
    run = self_play("run", rollout={"workers": workers})
    start, _, last = run.evals
    assert start["rating"] == 0 < last["rating_interval"][0]
    assert [(m["against"], m["wins"] + m["losses"]) for m in last["matches"]] == [(0, 48), (1, 48)]
    assert start["against/top/first/losses"] == last["against/top/first/losses"] == 24
    assert start["against/top/second/win_rate"] < 0.7 < last["against/top/second/win_rate"]
    assert last["match_score"] == last["against/top/second/wins"] / 48
    best = max(run.evals, key=lambda row: row["rating"])["step"]
    assert RunFolder(run.path).best([1, 2]) == best and run.metrics[0]["rivalry"] == 1


def scripted(player, opponent, **settings):
    return etude.evaluate(
        model={"script": f"{__name__}:{player}"},
        env=Higher,
        data=[{"prompt": "Other"}],
        policies={"fixed": {"script": f"{__name__}:{opponent}"}},
        eval={"opponents": ["fixed"], "games": 10},
        quiet=True,
        **settings,
    )


def test_an_evaluation_alone_plays_the_fixed_opponents_and_is_compared_by_them(tmp_path):
    strong, weak = (scripted(name, "one", out=tmp_path / name) for name in ("three", "one"))
    assert strong["reward"] == weak["reward"] and strong["against/fixed/first/wins"] == 10
    found = etude.compare(tmp_path / "one", tmp_path / "three")
    assert (found["measure"], found["difference"]) == ("match_score", 0.5)
    assert found["interval"][0] > 0 and found["a"]["episodes"] == 20
    assert etude.compare(tmp_path / "one", tmp_path / "three", "reward/b")["b"]["score"] == 1


def test_a_script_that_raises_is_reported_and_loses_the_other_side_no_game(caplog):
    row = scripted("three", "broken")
    assert row["against/fixed/first/unscored"] == 10 and row["match_score"] is None
    assert "KeyError" in caplog.text


@pytest.mark.parametrize(
    ("winner", "rewards", "expected"),
    [
        ("b", (1, 0), "losses"),
        (None, (1, 0), "draws"),
        ("X", (1, 0), "wins"),
        ("tie", (0, 0), "draws"),
    ],
)
def test_a_winner_that_is_no_role_is_passed_over_for_the_rewards(winner, rewards, expected):
    game = Episode(0, dict(zip("ab", rewards, strict=True)))
    game.turns.append(Turn("a", "default", "", "stop", info={"winner": winner}))
    assert outcome(game) == expected


def test_rewards_won_from_a_pool_do_not_choose_the_best(train, caplog):
    pool = {"policies": {"old": {"past": "default"}}, "roles": {"b": "old"}}
    run = train(env=Higher, steps=1, eval_data=[{"prompt": "Other"}], **pool)
    assert run.metrics[0]["rivalry"] == 1 and "rivalry" not in run.evals[0]
    assert "a match is 2 games" in caplog.text


@pytest.mark.slow
def test_a_resume_gives_the_same_ratings_and_few_earlier_selves_are_kept(self_play):
    whole = self_play("whole", steps=8, checkpoint={"every": 1})
    self_play("parts", steps=5)
    parts = self_play("parts", steps=8)
    assert [row["rating"] for row in parts.evals] == [row["rating"] for row in whole.evals]
    assert [match["against"] for match in parts.evals[-1]["matches"]] == [0, 5, 6, 7]
    assert list(RunFolder(whole.path).past()) == [0, 4, 5, 6, 7, 8]
    unrated = self_play("unrated", steps=8, policies={}, eval={"every": 0})
    assert weights_of(unrated) == weights_of(whole) == weights_of(parts)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"eval": {"rating": True}}, "eval.rating needs a game of two roles"),
        ({"env": Higher, "eval": {"opponents": ["nobody"]}}, "'nobody' is not a script, a model"),
        ({"env": Higher, "eval": {"rating": True}}, "evaluation tasks, and there are none"),
        (
            {"env": Higher, "eval": {"opponents": ["r"], "every": 0}}
            | {"policies": {"r": {"name": "other"}}, "roles": {"b": "r"}},
            "must stay fixed, and 'r' is trained",
        ),
    ],
)
def test_a_rating_that_cannot_be_made_is_refused(train, settings, said):
    with pytest.raises(etude.InputError, match=said):
        train(**settings)
