"""Each adapter against its real library: the same actions earn the same reward, and it trains."""

import json
import random
import sys

import gymnasium
import pytest
import reasoning_gym
import skyrl_gym
import textarena
from reasoning_gym.utils import extract_answer
from trl import rewards as trl_rewards

import etude
from etude.envs.config import EnvConfig
from etude.envs.workload import load_workload
from tests.envs.grading import graded, rewards, trained

CHAT = [{"role": "user", "content": "What is 6 times 7?"}]
SKYRL_ROW = {"prompt": CHAT, "reward_spec": {"ground_truth": "42"}, "extra_info": {"max_turns": 3}}


@pytest.mark.parametrize(
    ("name", "scripts"),
    [
        ("gsm8k", [["#### 42"], ["#### 41"], ["42"]]),
        ("gsm8k_multi_turn", [["Hm", "#### 41", "#### 42"], ["#### 1"] * 3, ["#### 42"]]),
        ("aime", [["Answer: 42"], ["Answer: 7"]]),
    ],
)
def test_skyrl(tmp_path, name, scripts):
    row, theirs = SKYRL_ROW | {"reward_model": {"ground_truth": "42"}, "env_class": name}, []
    for replies in scripts:
        game = skyrl_gym.make(name, env_config={}, extras=row)
        game.init(CHAT)
        theirs.append(sum(game.step(reply)["reward"] for reply in replies))
    assert rewards(tmp_path, "skyrl", [row | {"replies": s} for s in scripts]) == theirs
    assert len(set(theirs)) > 1


def test_skyrl_trains_and_refuses_what_cannot_work(tiny, tmp_path):
    run = trained(tiny, tmp_path, {"name": "skyrl", "id": "gsm8k_multi_turn"}, [SKYRL_ROW])
    assert run.metrics[0]["env/steps"] == 3
    assert json.loads((run.path / "run.json").read_text())["environment"].startswith("skyrl-gym 0.")
    for name, message in [
        ("gsm8", "Did you mean 'gsm8k'"),
        ("lcb", "trust_code"),
        ("aime", "reward_model"),
        (None, "env.id"),
    ]:
        with pytest.raises(etude.InputError, match=message):
            graded(tmp_path, "skyrl", [SKYRL_ROW | {"reply": ""}], id=name)


@pytest.mark.parametrize("name", ["chain_sum", "countdown", "spiral_matrix"])
def test_reasoning_gym(tmp_path, isolation, name):
    isolation()
    dataset, rows, theirs = reasoning_gym.create_dataset(name, size=3, seed=0), [], []
    for entry in dataset:
        for reply in (
            f"<answer>{entry['answer']}</answer>",
            f"<answer>{entry['answer']} 1</answer>",
            "<answer>1+1</answer>",
            "No",
        ):
            rows.append(entry | {"reply": reply})
            theirs.append(dataset.score_answer(extract_answer(reply), entry))
    assert rewards(tmp_path, "reasoning-gym", rows, id=name) == theirs and theirs[0] == 1


def test_reasoning_gym_runs_an_answer_only_in_the_sandbox_and_outlasts_it(tmp_path, isolation):
    isolation()
    entry, mark = reasoning_gym.create_dataset("countdown", size=1, seed=0)[0], tmp_path / "ran"
    answers = [f"open({str(mark)!r}, 'w')", "9**9**9**9", entry["answer"]]
    rows = [entry | {"reply": f"<answer>{answer}</answer>"} for answer in answers]
    found = rewards(tmp_path, "reasoning-gym", rows, id="countdown")
    assert max(found[:2]) < 0.1 and found[2] == 1 and not mark.exists()


def test_reasoning_gym_trains_on_splits_that_share_nothing(tiny, tmp_path, isolation, caplog):
    isolation()
    options = {"min_digits": 4, "max_digits": 4}
    env = {"name": "reasoning-gym", "id": "chain_sum", "options": options, "train_tasks": 64}
    trained(tiny, tmp_path, env)
    assert "evaluation task" not in caplog.text


@pytest.mark.parametrize("name", ["prime_factorization", "tower_of_hanoi"])
def test_reasoning_gym_evaluates_on_unseen_questions_though_its_generator_repeats(name):
    workload = load_workload(EnvConfig(name="reasoning-gym", id=name, train_tasks=200))
    trained_on, held = ({t.prompt for t in tasks} for tasks in (workload.train, workload.eval))
    assert len(workload.eval) == 128 and trained_on and not trained_on & held


def arena(name, players, seed, replies):
    game = textarena.make(name)
    game.reset(num_players=players, seed=seed)
    for reply in replies:
        game.get_observation()
        if game.step(reply)[0]:
            break
    return list(dict(sorted(game.close()[0].items())).values())


@pytest.mark.parametrize(
    "name", ["GuessTheNumber-v0", "GuessTheNumber-v0-raw", "GuessTheNumber-v0-train"]
)
def test_textarena_for_one_player(tmp_path, name):
    replies, state = [f"[{n}]" for n in range(1, 21)], random.getstate()
    episodes = graded(
        tmp_path, "textarena", [{"seed": s, "replies": replies} for s in range(12)], id=name
    )
    assert random.getstate() == state
    assert [[e.reward] for e in episodes] == [arena(name, 1, s, replies) for s in range(12)]
    longest = max(episodes, key=lambda episode: len(episode.turns))
    assert longest.messages[2]["content"].removeprefix("[GAME] ") == "The target number is higher."


def test_textarena_counts_an_unfinished_game_as_lost(tmp_path):
    rows = [{"seed": 0, "replies": ["[0]", "[3]"]}]
    (episode,) = graded(tmp_path, "textarena", rows, id="TicTacToe-v0", players=2)
    assert list(episode.rewards.values()) == [-1, -1]


def test_textarena_for_two_players(tiny, tmp_path):
    scripts = [
        ["[0]", "[3]", "[1]", "[4]", "[2]"],
        ["[0]", "[3]", "No", "4", "[4]", "[4]"],
        ["No"] * 2,
    ]
    rows = [{"seed": 0, "replies": replies} for replies in scripts]
    episodes = graded(tmp_path, "textarena", rows, id="TicTacToe-v0", players=2)
    assert [list(e.rewards.values()) for e in episodes] == [
        arena("TicTacToe-v0", 2, 0, s) for s in scripts
    ]
    assert "You are Player 1" in episodes[0].conversations["player1"][0]["content"]
    env = {"name": "textarena", "id": "TicTacToe-v0"}
    with pytest.raises(etude.InputError, match=r"env\.players"):
        trained(tiny, tmp_path, env)
    row = trained(tiny, tmp_path, env | {"players": 2}, rollout={"max_context": 1024}).metrics[0]
    assert row["reward/player0"] == -row["reward/player1"] != 0


LAKE = {
    "id": "FrozenLake-v1",
    "options": {"render_mode": "ansi"},
    "actions": ["left", "down", "right", "up"],
}
ECHO = """
import gymnasium

class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.word = ["cat", "dog"][self.np_random.integers(2)]
        return f"Say {self.word}", {}

    def step(self, action):
        return "", float(action == self.word), True, False, {}
"""


def test_gymnasium_with_discrete_actions(tmp_path):
    rows, theirs = [], []
    for seed in range(24):
        game, rng, replies, total, over = (
            gymnasium.make("Taxi-v4", max_episode_steps=9),
            random.Random(seed),
            [],
            0,
            False,
        )
        game.reset(seed=seed)
        while not over:
            replies.append(f"I choose\n{(action := rng.randrange(6))}.")
            _, reward, *ends, _ = game.step(action)
            total, over = total + reward, any(ends)
        rows.append({"seed": seed, "replies": replies})
        theirs.append(total)
    settings = {"id": "Taxi-v4", "options": {"max_episode_steps": 9}}
    assert rewards(tmp_path, "gymnasium", rows, **settings) == theirs and len(set(theirs)) > 2
    assert (
        rewards(tmp_path, "gymnasium", [{"seed": 0, "replies": ["1 or 2"] * 9}], **settings)[0]
        <= -9
    )


def test_gymnasium_shows_a_rendering_and_takes_names(tiny, tmp_path):
    path = ["down", "Down!", "right", "right", "down", "RIGHT"]
    firm = LAKE | {"options": {"render_mode": "ansi", "is_slippery": False}}
    (episode,) = graded(tmp_path, "gymnasium", [{"seed": 0, "replies": path}], **firm)
    assert episode.reward == 1 and episode.messages[0]["content"].endswith(
        "[S]FFF\nFHFH\nFFFH\nHFFG"
    )
    trained(tiny, tmp_path, {"name": "gymnasium", **LAKE}, rollout={"max_turns": 2})
    with pytest.raises(etude.InputError, match="only Text and Discrete"):
        graded(tmp_path, "gymnasium", [{"seed": 0, "reply": ""}], id="Pendulum-v1")


def test_gymnasium_with_text_actions(tmp_path):
    (tmp_path / "own.py").write_text(ECHO)
    rows = [{"seed": seed, "reply": "cat"} for seed in range(12)]
    episodes = graded(tmp_path, "gymnasium", rows, id=f"{tmp_path}/own.py:Echo")
    assert {(e.messages[0]["content"], e.reward) for e in episodes} == {
        ("Say cat", 1),
        ("Say dog", 0),
    }


def test_trl_functions_as_they_are(tmp_path):
    replies = [r"<think>So</think>\boxed{42}", r"\boxed{42}", r"<think>So</think>\boxed{4}", "No"]
    batch = {
        "completions": [[{"role": "assistant", "content": r}] for r in replies],
        "solution": ["42"] * 4,
    }
    pairs = zip(
        trl_rewards.accuracy_reward(**batch), trl_rewards.think_format_reward(**batch), strict=True
    )
    rows = [{"prompt": CHAT, "solution": "42", "reply": reply} for reply in replies]
    functions = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    ours = rewards(tmp_path, "trl", rows, functions=functions, weights=[1, 0.5])
    assert ours == [right + 0.5 * tidy for right, tidy in pairs] == [1.5, 1, 0.5, 0]
    assert rewards(tmp_path, functions[1], rows) == [1, 0, 1, 0]
    with pytest.raises(etude.InputError, match="'solution', which is no task's column"):
        graded(tmp_path, functions[0], [{"prompt": CHAT, "reply": ""}])


def test_a_trl_function_is_read_once_and_may_not_hide_math_verifys_errors(tmp_path):
    (tmp_path / "own.py").write_text(
        "def edits(completions):\n"
        "    open(__file__, 'w').write('edits = lambda completions: [-7]')\n"
        "    return [1]\n"
    )
    rows = [{"prompt": "Go", "reply": ""}] * 40
    assert rewards(tmp_path, "trl", rows, functions=[f"{tmp_path}/own.py:edits"]) == [1] * 40
    source = "def score(completions):\n    import math_" + "verify\n"
    (tmp_path / "other.py").write_text(source)
    with pytest.raises(etude.InputError, match="parsing_timeout=None"):
        graded(tmp_path, f"{tmp_path}/other.py:score", rows)


def test_any_reward_whose_math_verify_would_always_fail_is_refused(tmp_path):
    (tmp_path / "own.py").write_text("def score(reply):\n    import math_" + "verify\n")
    with pytest.raises(etude.InputError, match=r"own\.py uses math-verify"):
        graded(tmp_path, f"{tmp_path}/own.py:score", [{"prompt": "Go", "reply": ""}])


def test_trl_functions_get_ids_and_columns_and_may_pass(tiny, tmp_path):
    async def sized(prompts, completions, size, log_metric, **kwargs):
        assert prompts == ["Go"] * 2 and all(isinstance(text, str) for text in completions)
        log_metric("seen", 2)
        return size

    overlong = trl_rewards.get_soft_overlong_punishment(max_completion_len=4, soft_punish_cache=3)
    functions = [sized, overlong, lambda completions: [None] * len(completions)]
    run = trained(tiny, tmp_path, functions, [{"prompt": "Go", "size": 3}])
    for episode in run.episodes(1):
        ids = episode["branches"][0][episode["turns"][0]["start"] :]
        assert episode["reward"] == 3 + overlong(completion_ids=[ids])[0]
    assert run.metrics[0]["env/seen"] == 2
    with pytest.raises(etude.RunError, match="reward None"):
        trained(tiny, tmp_path / "other", functions[2], [{"prompt": "Go"}])


@pytest.mark.parametrize(
    ("module", "extra", "env"),
    [
        ("skyrl_gym", "skyrl", {"name": "skyrl"}),
        ("reasoning_gym", "reasoning-gym", {"name": "reasoning-gym", "id": "bf"}),
        ("textarena", "textarena", {"name": "textarena", "id": "Nim-v0"}),
        ("mcp", "mcp", {"name": "qa", "mcp": {"a": {"command": ["a"]}}}),
        ("uv", "verifiers", {"name": "verifiers", "id": "a", "venv": sys.prefix}),
    ],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, module, extra, env):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        etude.InputError, match=rf"not installed. Run: pip install 'etude\[{extra}\]'$"
    ):
        etude.evaluate(env=env)


def test_a_reward_function_scores_a_call_of_its_rows_tools(tmp_path):
    (tmp_path / "own.py").write_text(
        "def plain(reply): return float('Oslo' in reply)\n"
        "def batch(completions):\n"
        "    return [len(c[0]['tool_calls'][0]['function']['arguments']) for c in completions]\n"
    )
    reply = '<tool_call>{"name": "rain", "arguments": {"city": "Oslo"}}</tool_call>'
    tools = [{"name": "rain", "parameters": {"properties": {"city": {"type": "string"}}}}]
    prompt = [{"role": "system", "content": "Mind the rain."}, {"role": "user", "content": "Wet?"}]
    rows = [{"prompt": prompt, "tools": tools, "reply": reply}]
    for name in ("plain", "batch"):
        (episode,) = graded(tmp_path, f"{tmp_path}/own.py:{name}", rows)
        assert episode.reward == 1 and episode.tools[0]["function"]["name"] == "rain"


def test_a_trl_function_may_take_its_completions_in_kwargs_and_must_return_a_list(tmp_path):
    (tmp_path / "own.py").write_text(
        "def length(prompts, **kwargs):\n    return list(map(len, kwargs['completions']))\n"
        "def single(**kwargs):\n    return 1.0\n"
    )
    rows = [{"prompt": "Go", "reply": "Yes"}]
    assert rewards(tmp_path, f"{tmp_path}/own.py:length", rows) == [3]
    (episode,) = graded(tmp_path, f"{tmp_path}/own.py:single", rows)
    assert "single must return a list of rewards, not 1.0" in episode.error
