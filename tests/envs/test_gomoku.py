import asyncio
import random

import pytest

import etude
from etude.envs import gomoku
from etude.envs.config import OneEnv
from etude.envs.registry import load_environment
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import Script
from tests.envs.grading import rewards

JUNK = ["", "0", "-1", "99", "9" * 5000, "a1", "1 or 2", "\N{ARABIC-INDIC DIGIT THREE}", "<image>"]


def games(agent, rival=None, count=1, **settings):
    own = {"size": 3, "row": 3, "opening": 0} | ({"opponent": "policy"} if rival else {})
    env = load_environment(OneEnv(name="gomoku", **own | settings))
    players = {"agent": Script(agent, 9), "opponent": Script(rival, 9)}
    ctx = RolloutContext(env.make, env.cls, lambda r: (r, players[r]), RolloutConfig(max_turns=99))
    tasks = [etude.Task(i, row={"seed": i}) for i in range(count)]
    return [group[0] for group in asyncio.run(play_groups(ctx, tasks, 1, 0))]


def saying(*moves):
    return lambda messages: str(moves[sum(m["role"] == "assistant" for m in messages) - 1])


def test_each_side_sees_its_own_stones_as_x_and_an_illegal_move_costs_a_turn():
    (game,) = games(saying(1, 5, 9), saying(2, 1))
    assert game.rewards == {"agent": pytest.approx(1.1), "opponent": pytest.approx(-1.1)}
    assert game.conversations["agent"][-2]["content"] == "X O 3\n4 X 6\n7 8 9"
    assert game.conversations["opponent"][-2]["content"] == "O X 3\n4 O 6\n7 8 9"
    assert game.metrics == {"win": 1, "loss": 0, "valid_actions": 0.8}


@pytest.mark.parametrize(
    ("text", "truncated", "cells"),
    [("7 8", False, [7]), ("7 8", True, []), ("8\n\n", True, []), ("8", True, [7])],
)
def test_a_reply_that_is_cut_off_is_a_move_only_if_it_is_a_number_alone(text, truncated, cells):
    env = gomoku.Gomoku(size=3, row=3, opening=0, opponent="policy")
    env.reset(etude.Task(0, row={"seed": 0}))
    step = env.step(etude.Action(text, role="agent", truncated=truncated))
    assert list(env.board.stones) == cells
    assert step.rewards["agent"] == (0 if cells else -0.1)


@pytest.mark.parametrize(
    ("cells", "wins"),
    [
        ((0, 1, 2), True),
        ((5, 9, 13), True),
        ((5, 10, 15), True),
        ((3, 6, 9), True),
        ((2, 3, 4), False),
        ((3, 8, 13), False),
        ((1, 4, 7), False),
        ((0, 1, 3), False),
    ],
)
def test_a_row_does_not_wrap_round_the_board(cells, wins):
    for last in cells:
        board = gomoku.Board(4, 3, {cell: "agent" for cell in cells if cell != last})
        assert board.wins(last, "agent") == wins and not board.wins(last, "opponent")


@pytest.mark.parametrize(("size", "row", "opening"), [(2, 2, 1), (3, 3, 2), (5, 4, 1)])
def test_whatever_is_said_a_game_ends_and_its_rewards_sum_to_0(size, row, opening):
    def careless(messages, rng):
        return rng.choice(JUNK) if rng.random() < 0.4 else gomoku.random_player(messages, rng)

    shape = {"size": size, "row": row, "opening": opening, "count": 16}
    played = games(careless, careless, **shape)
    assert all(sum(game.rewards.values()) == 0 for game in played)
    assert {game.turns[0].role for game in played} == {"agent", "opponent"}
    played += games(careless, opponent="heuristic", **shape)
    assert all(game.error is None and not game.truncated for game in played)


def test_running_out_of_turns_is_a_loss(tmp_path):
    row = {"seed": 0, "replies": ["1", "2"]}
    assert rewards(tmp_path, "gomoku", [row], opening=0, invalid_reward=0) == [-1]


def test_no_opening_is_in_both_splits():
    def openings(split):
        for row in gomoku.Gomoku(3, 3).tasks(split):
            (env := gomoku.Gomoku(3, 3, "policy")).reset(etude.Task(row=row))
            yield frozenset(env.board.stones)

    train, held = set(openings("train")), set(openings("eval"))
    assert len(held) > 4 and len(train) + len(held) == len(train | held) == 36


def test_the_heuristic_wins_before_it_blocks_and_beats_a_random_player():
    board = gomoku.Board(3, 3, {0: "agent", 1: "agent", 3: "opponent", 4: "opponent"})
    assert [gomoku.by_heuristic(board, who, random) for who in ("agent", "opponent")] == [2, 5]
    played = games(gomoku.heuristic_player, size=6, row=4, count=20)
    assert sum(game.reward for game in played) >= 18


def test_the_view_of_moves_shows_each_stone_once_and_scripts_read_it():
    def saying(*moves):
        return lambda messages: str(moves[len(messages) // 2 - 1])

    (game,) = games(saying(1, 5, 9), saying(2, 1), view="moves")
    shown = {r: [m["content"] for m in own[1::2]] for r, own in game.conversations.items()}
    assert shown == {"agent": ["-", "X1 O2", "X5"], "opponent": ["O1", "X2 O5"]}
    players = gomoku.heuristic_player, gomoku.random_player
    by_board, by_moves = (games(*players, count=8, opening=1, view=v) for v in ("board", "moves"))
    assert [[t.text for t in g.turns] for g in by_board] == [
        [t.text for t in g.turns] for g in by_moves
    ]


def test_with_legal_only_a_random_model_plays_every_free_cell_and_no_other(tiny, tmp_path):
    env = {"opponent": "policy", "view": "moves", "legal_only": True, "eval_tasks": 0}
    run = etude.train("gomoku", model=tiny(), env=env, steps=1, out=tmp_path / "run", quiet=True)
    (row,) = run.metrics
    assert row["env/valid_actions"] == 1 and row["logprob_gap"] < 1e-4
    assert {turn["text"] for e in run.episodes(1) for turn in e["turns"]} == set("123456789")
