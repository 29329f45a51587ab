import json
import logging
import subprocess
import sys

import pytest

from etude.cli.main import main
from etude.training.display import show_message

REWARD = "def reward(reply, task):\n    print('noise')\n    return sum(map(str.islower, reply))\n"


@pytest.fixture
def here(tmp_path, monkeypatch, capsys):
    """Runs a command as `cli` does, but in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("etude"), "propagate", True)  # `main` changes both

    def run(*arguments, status=0):
        monkeypatch.setattr(logging.getLogger("etude"), "handlers", [])
        monkeypatch.setattr(sys, "argv", ["etude", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        done = subprocess.CompletedProcess(arguments, ending.value.code, *capsys.readouterr())
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def imported_by(code):
    script = (
        f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n{code}"
    )
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True
        ).stderr.split()
    )


def test_help_imports_nothing_slow():
    modules = imported_by("sys.argv[1:] = ['--help']; import etude.__main__")
    assert "etude.cli.main" in modules and not modules & {"torch", "numpy", "pydantic", "rich"}


@pytest.mark.parametrize("group", ["", "env", "skills", "control", "users", "keys"])
def test_help_cuts_no_summary_short(here, group):
    summaries = here(*group.split(), "--help").stdout.split("Commands:\n")[1].splitlines()
    assert summaries and not [line for line in summaries if line.endswith("...")]


@pytest.mark.parametrize(
    "arguments", ["env tasks calculator", "train calculator rollout.group_size=1"]
)
def test_environments_and_refusals_need_no_torch(arguments):
    modules = imported_by(f"sys.argv[1:] = {arguments.split()}; import etude.__main__")
    assert "etude.envs.workload" in modules and not modules & {"torch", "transformers", "datasets"}


def test_train_eval_export_and_play_with_ones_own_file_and_reward(here, tiny, tmp_path):
    (tmp_path / "own.py").write_text(REWARD)
    (tmp_path / "tasks.csv").write_text(
        "Question;Answer\n" + "".join(f"Q{i};a\n" for i in range(20))
    )
    (tmp_path / "mine.toml").write_text(
        f'steps = 2\nmodel.name = "{tiny()}"\nrollout.max_tokens = 5\n'
        '[env]\nname = "own.py:reward"\ndata = "tasks.csv"\neval_fraction = 0.25\n'
    )
    shown = here("train", "mine.toml", "optimizer.lr=0.01").stderr
    for expected in (
        "step 2/2  reward",
        "left",
        "Before:",
        "After:",
        "assistant:",
        "the tree saved",
    ):
        assert expected in shown
    assert "has finished its 2 steps" in here("train", "runs/mine/recipe.toml").stderr

    here("export", "runs/mine@2", "model")
    last = json.loads((tmp_path / "runs/mine/evals.jsonl").read_text().splitlines()[-1])
    (result,) = lines(here("eval", "mine.toml", "model.name=model", "--json"))
    assert result["reward"] == last["reward"]
    played = here(
        "env",
        "play",
        "qa",
        "tasks.csv",
        "rollout.max_tokens=3",
        "--task=4",
        "--model=runs/mine@best",
    )
    assert "user: Q4" in played.stdout and "Reward: 0" in played.stdout


def test_env_list_tasks_and_grade(here, tmp_path):
    assert 'env.metric = "f1"' in here("env", "list").stdout
    (tmp_path / "a.csv").write_text("ID,problem,answer,reply\nx,Half?,1/2,0.5\ny,Bond?,007,8\n")
    assert lines(here("env", "tasks", "math", "a.csv")) == [
        {"id": "x", "prompt": "Half?", "answer": "1/2"},
        {"id": "y", "prompt": "Bond?", "answer": "007"},
    ]
    assert lines(here("env", "grade", "math", "a.csv")) == [
        {"id": "x", "reward": 1},
        {"id": "y", "reward": 0},
    ]
    assert len(lines(here("env", "tasks", "calculator", "env.train_tasks=3"))) == 3
    (tmp_path / "own.py").write_text("def reward(reply):\n    return int(reply)\n")
    graded = here("env", "grade", "own.py:reward", "a.csv")
    assert [row["reward"] for row in lines(graded)] == [None, 8]
    assert "Task x went unscored: ValueError" in graded.stderr


def test_a_person_plays_an_episode(cli, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\n6 by 7?,42\n")
    played = cli(
        "env", "play", "calculator", "a.csv", stdin="<calc>6*7</calc>\n<answer>42</answer>\n"
    )
    assert "user: Result: 42" in played.stdout and played.stdout.endswith("Reward: 1\n")


def test_doctor(here):
    shown = here("doctor").stdout
    assert "training      on " in shown and "maths grader  works" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train calculater", "Did you mean 'calculator'"),
        ("train calculator step=1", "Did you mean 'steps'"),
        ("train qa env.data=absent.csv", "no file or folder at"),
        ("train calculator model.name=./absent", "no model folder or run at"),
        ("export absent model", "is not a run"),
        ("env tasks math", "Name a task file"),
        ("env play calculator --task=absent", "No task has the id"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(here, tmp_path, arguments, message):
    done = here(*arguments.split(), status=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout


def test_tasks_can_be_listed_without_the_keys_that_only_playing_needs(tmp_path, here):
    (tmp_path / "q.csv").write_text("question,answer\nWho?,Ada\n")
    assert json.loads(here("env", "tasks", "search", "q.csv").stdout)["answer"] == "Ada"


def test_a_script_needs_no_main_guard(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "import etude\nprint('once')\n"
        "data = [{'problem': '?', 'answer': r'\\sqrt{2}'}]\n"
        "from etude.graders.math import shared_grader\n"
        "def reward(reply, task):\n    return shared_grader().grade('2^{1/2}', task['answer'])\n"
        f"run = etude.train(model={str(tiny())!r}, env=reward, data=data,"
        f" steps=1, rollout={{'max_tokens': 2}})\n"
        "print(run.path.name, run.metrics[0]['reward'])\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "once\nreward 1.0\n", done.stderr


def test_a_models_text_cannot_drive_the_terminal():
    assert (
        show_message({"role": "user", "content": "\x1b[2J[bold]"}).strip() == r"user: \x1b[2J[bold]"
    )
