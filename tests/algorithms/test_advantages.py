import numpy as np
import pytest

import etude
from etude.algorithms import estimators
from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.custom import CustomAdvantage
from etude.algorithms.groups import has_signal
from etude.algorithms.traces import minibatches, weigh
from tests.algorithms.episodes import episode, traces


def credited(groups, inputs=None, **settings):
    """Each scored episode's advantages, token by token. `inputs` has a value for each episode."""
    config = AlgorithmConfig(**settings)
    grouped = traces(groups, config)
    flat = [trace for group in grouped for trace in group]
    for name, values in (inputs or {}).items():
        for trace, value in zip(flat, values, strict=True):
            trace.put(name, value)
    found = config.estimator()(grouped)
    return [np.full(t.size, v).round(6).tolist() for t, v in zip(flat, found, strict=True)]


@pytest.mark.parametrize(
    ("name", "rewards", "expected"),
    [
        ("dr_grpo", [0, 1], [-0.5, 0.5]),
        ("grpo", [0, 1], [-1, 1]),
        ("dr_grpo", [1, 0, None, 1], [1 / 3, -2 / 3, 1 / 3]),
        ("grpo", [1e-6, 3e-6], [-1, 1]),
        ("rloo", [1, 0, 2], [0, -1.5, 1.5]),
        ("rloo", [1, None], [0]),
    ],
)
def test_group_advantages_by_hand(name, rewards, expected):
    found = credited([[episode(reward) for reward in rewards]], name=name)
    assert [tokens[0] for tokens in found] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "returns", "reinforce++"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [5], [None, 2], [None, None]])
def test_equal_rewards_give_exactly_zero(advantage, rewards):
    config = AlgorithmConfig(advantage=advantage)
    found = config.estimator()(traces([[episode(r) for r in rewards]], config))
    assert not any(np.any(values) for values in found)


@pytest.mark.parametrize("advantage", ["grpo", "returns"])
def test_in_a_game_a_call_is_credited_by_its_expected_payoff(advantage):
    """Folding earns 0. Calling loses 1 in three deals of five, and wins 3 in the others."""
    deals = [[episode(payoff), episode(0)] for payoff in (-1, -1, -1, 3, 3)]
    for game in (game for deal in deals for game in deal):
        game.rewards["bettor"] = -game.reward

    def credit_for_calling(**settings):
        return sum(tokens[0] for tokens in credited(deals, advantage=advantage, **settings)[::2])

    assert credit_for_calling() == 1.5
    assert credit_for_calling(divide_in_games=True) == -1


def test_advantages_stay_within_a_task():
    assert credited([[episode(1), episode(3)], [episode(5)]], name="dr_grpo") == [[-1], [1], [0]]


def test_returns_by_hand():
    assert estimators.returns([1, 0, 2], 0.5).tolist() == [1.5, 1, 2]


def test_a_turns_reward_reaches_that_turn_and_earlier_ones():
    group = [episode(0, 2, 0, size=2), episode(0, 0, 0, size=2)]
    found = credited([group], advantage="returns", gamma=0.5, divide_by_std=False)
    assert found == [[0.5, 0.5, 1, 1, 0, 0], [-0.5, -0.5, -1, -1, 0, 0]]


def test_equal_totals_are_a_signal_when_they_came_at_different_turns():
    group = [episode(1, 0), episode(0, 1)]
    assert has_signal(group, ["agent"], AlgorithmConfig(advantage="returns"))
    assert not has_signal(group, ["agent"], AlgorithmConfig())


def test_a_group_score_stands_at_the_last_turn():
    rescored = episode(1, 0)
    rescored.rewards["agent"] = 5.0
    assert traces([[rescored]], AlgorithmConfig())[0][0].turn_rewards.tolist() == [1, 4]


def test_reinforce_whitens_over_the_whole_batch():
    groups = [[episode(1, size=1)], [episode(0, size=3)]]
    assert credited(groups, name="reinforce++", divide_by_std=False) == [[0.75], [-0.25] * 3]
    assert credited(groups, name="reinforce++")[0] == pytest.approx([3**0.5])


def test_gae_by_hand():
    # The errors are 0 + 0.9 * 0.2 - 0.5, 0 + 0.9 * 0.4 - 0.2, and 1 - 0.4.
    found = estimators.gae([0, 0, 1], [0.5, 0.2, 0.4], gamma=0.9, lam=0.5)
    assert found == pytest.approx([-0.32 + 0.45 * 0.43, 0.16 + 0.45 * 0.6, 0.6])


def test_ppo_measures_against_the_value_head_and_teaches_it_the_return():
    config = AlgorithmConfig(name="ppo", divide_by_std=False)
    ((trace,),) = grouped = traces([[episode(1, 2)]], config)
    trace.put("old_values", [1.0, 2.0])
    assert config.estimator()(grouped)[0].tolist() == [1, -1]
    assert trace.inputs["returns"].tolist() == [3, 2]


def test_k1_comes_out_of_the_reward_and_is_not_blown_up():
    group, reference = [episode(1, size=2), episode(1, size=2)], {"reference_logprobs": [-2, -1]}
    found = credited([group], reference, kl_weight=0.1, kl_estimator="k1")
    assert found == [[-0.1, -0.1], [0.1, 0.1]]
    found = credited([group], reference, name="reinforce++", kl_weight=0.1, divide_by_std=False)
    assert found == [[-0.125, -0.025], [0.075, 0.075]]


def test_a_teachers_advantage_is_how_much_likelier_it_finds_each_token():
    found = credited([[episode(None, size=2)]], {"teacher_logprobs": [[-0.5, -3]]}, name="distill")
    assert found == [[0.5, -2]]


def test_the_length_penalty_rises_evenly_past_the_free_tokens():
    (group,) = traces([[episode(1, size=size) for size in (4, 6, 8)]], AlgorithmConfig())
    for trace in group:
        trace.charge_length(penalty=0.5, free=4, max_tokens=8)
    assert list(estimators.Grpo()([group])) == [0.25, 0, -0.25]  # not blown up


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token", [1 / 12] * 3),
        ("sequence", [1 / 3, 1 / 27, 1 / 6]),
        ("task", [1 / 20, 1 / 20, 1 / 4]),
        ("constant", [1 / 30] * 3),
    ],
)
def test_weights_by_hand(aggregation, expected):
    groups = [[episode(0), episode(1, size=9), episode(None, size=5)], [episode(1, size=2)]]
    weighed = weigh(traces(groups, AlgorithmConfig()), aggregation, max_tokens=10)
    assert [trace.inputs["weights"][0] for trace in weighed] == pytest.approx(expected)


def test_minibatches_hold_every_group_once():
    cut = minibatches([[i] for i in range(5)], 2, seed=1)
    assert list(map(len, cut)) == [3, 2] and sorted(cut[0] + cut[1]) == [[i] for i in range(5)]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rewards: [2 * r for r in rewards], [[6] * 4, [0] * 4]),
        (
            lambda rewards, episodes: [[t.reward for t in e.turns] for e in episodes],
            [[1, 1, 2, 2], [0] * 4],
        ),
        (lambda rewards: [range(4)] * 2, [[0, 1, 2, 3]] * 2),
    ],
)
def test_a_custom_advantage_is_for_an_episode_a_turn_or_a_token(function, expected):
    config = AlgorithmConfig()
    grouped = traces([[episode(1, 2, size=2), episode(0, 0, size=2), episode(None)]], config)
    assert [np.full(4, v).tolist() for v in CustomAdvantage(function)(grouped)] == expected


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda rewards: [1], "1 advantages for 2 rewards"),
        (lambda rewards: [float("nan")] * 2, "deviation of 0"),
        (lambda rewards: [[1, 2, 3]] * 2, "one a turn"),
        (lambda rewards: 1 / 0, r"ZeroDivisionError.*test_advantages\.py"),
    ],
)
def test_a_wrong_advantage_is_explained(function, cause):
    config = AlgorithmConfig()
    with pytest.raises(etude.InputError, match=cause):
        list(CustomAdvantage(function)(traces([[episode(1), episode(0)]], config)))
