"""The last release's manual still works: its own text, read from git, on tiny models.

A command that needs another program or machine is parsed, and the tests of its feature run it.
"""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import typer

import etude
from etude.cli.main import app
from tests.manual import MODEL, Manual, evaluate_example, run
from tests.servers import serving
from tests.service.running import Running
from tests.tiny import save_model

pytestmark = pytest.mark.slow

RELEASE = "d666ca8"
MANUAL = Manual(Path())
blocks, commands = MANUAL.blocks, MANUAL.commands
ROOT = Path(__file__).parents[2]
SHORT = "steps=1 rollout.max_tokens=3 rollout.group_size=2 eval.tasks=2"
FACTORY = """
from etude.control.envs.maintenance import Maintenance

def Factory(num_envs, device, machines):
    return Maintenance(num_envs, device, components=machines, days=5)
"""


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    """The test runs in the release's files."""
    packed = subprocess.check_output(["git", "archive", RELEASE, "*.md", "examples"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(tmp_path, filter="data")
    save_model(tmp_path / MODEL, max_position_embeddings=8192)
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


def test_every_command_parses():
    found = [command for page in MANUAL.pages() for command in commands(page)]
    for words in map(shlex.split, found):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        for word in words:
            if word.endswith(".pem"):
                Path(word).touch()
        command.make_context("etude", words)
    assert len(found) > 40


def test_every_recipe_is_valid():
    MANUAL.check_recipes()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/control.md"])
def test_a_script(page):
    MANUAL.run_script(page)


def test_the_readme_s_commands_the_tutorial_and_the_dashboard():
    MANUAL.follow_the_readme_and_the_tutorial()
    shutil.copytree("runs/brief", "runs/demo")
    Path("report.html").unlink()
    run(commands("docs/dashboard.md")[-1])
    assert Path("report.html").exists()


def test_the_environments(tiny, isolation):
    isolation()
    names = ["environments", "sandbox", "agents", "images"]
    scripts = [script for name in names for script in blocks(f"docs/{name}.md")]
    for i, script in enumerate(scripts):
        evaluate_example(script, tiny, f"own{i}.py")
    Path("own.py").write_text(*blocks("docs/agents.md"))
    Path("tasks.csv").write_text("prompt,answer\nGo.,3\n")
    run(*commands("docs/agents.md"), SHORT)


def test_an_algorithm_of_one_s_own():
    MANUAL.train_with_its_algorithm()


def test_asynchronous_training_clusters_and_logging(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    *training, doctor = (
        commands("docs/async.md") + commands("docs/runs.md") + commands("docs/cluster.md")
    )
    for i, command in enumerate(training):
        run(command, SHORT, f"--out=runs/{i}")
        assert etude.Run(f"runs/{i}").metrics[0]["unscored"] == 0
    run(doctor)


def test_control():
    Path("my_env.py").write_text(FACTORY)
    Path("graph.csv").write_text(*blocks("docs/control.md", "csv"))
    run("control train maintenance steps=1 env.graph=graph.csv env.days=5 env.crews=1")
    for command in commands("docs/control.md")[:-1]:
        run(command.replace("steps=200", ""), "steps=1" * (" train " in command))
    assert Path("policy.onnx").exists() and Path("report/schedule.csv").exists()


def test_skills_and_a_curator():
    exec(*blocks("docs/skills.md"), found := {})
    assert "metres" in found["advice"]
    data = "env.data=examples/capitals.csv env.eval_fraction=0.5"
    run(*commands("docs/skills.md"), data, SHORT)
    examples, warm, learn = commands("docs/curation.md")
    run(examples.replace("160", "2"))
    run(warm.replace("steps=20", "steps=1"))
    run(learn, SHORT)
    assert etude.Run("runs/parcels").metrics[0]["unscored"] == 0


def test_a_tournament():
    Path("duel.toml").write_text(
        *[
            "env = {name = 'gomoku', size = 3, row = 3, opponent = 'policy'}\n" + block
            for block in blocks("docs/games.md", "toml")
        ]
    )
    run("train duel.toml", SHORT)
    (command,) = commands("docs/games.md")
    run(command.replace("@30", "@1"), "eval.tasks=1")


def test_sft_and_then_rl():
    Path("length.py").write_text("def reward(reply):\n    return len(set(reply))\n")
    Path("recipe.toml").write_text(
        "steps = 1\nrollout.max_tokens = 256\nrollout.group_size = 8\n"
        "env = {name = 'length.py:reward', data = 'examples/capitals.csv'}"
    )
    for name in ("chats", "held"):
        Path(f"{name}.jsonl").write_text(f'{{"prompt": "Why {name}?", "answer": "So."}}\n')
    for command in commands("docs/imitation.md"):
        run(command)
    assert Path("best.jsonl").read_text()


def test_a_package():
    new, _install, check, train = commands("docs/packages.md")
    run(new)
    target = ["--target", "site", "--no-deps", "--no-build-isolation", "./number-games"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *target], check=True)
    environment = os.environ | {"PYTHONPATH": f"site:{os.environ['PYTHONPATH']}"}
    for command in (check, f"{train} {SHORT}"):
        subprocess.run(
            [sys.executable, "-m", "etude", *command.split()], env=environment, check=True
        )
    assert etude.Run("runs/number-games").metrics


def test_a_remote_environment(monkeypatch):
    monkeypatch.setenv("ETUDE_ENV_TOKEN", "a-token-of-this-test")
    serve, train = commands("docs/remote.md")
    with serving(*serve.split()[2:]) as server:
        run(train.replace("ws://127.0.0.1:8100", server.url), SHORT)
    assert etude.Run("runs/calculator").metrics[0]["unscored"] == 0


def test_the_service_and_it_as_a_hosted_model(tmp_path, monkeypatch):
    with Running(tmp_path / "data", f"models={MODEL}={tmp_path / MODEL}") as service:
        monkeypatch.setenv("ETUDE_URL", service.url)
        for name in ("ETUDE_API_KEY", "HOST_KEY"):
            monkeypatch.setenv(name, service.key)
        _, submit, download, export = commands("docs/service.md")
        run(submit, SHORT)
        run(download.replace("JOB", etude.Client().jobs()[0]["id"]))
        run(export)
        MANUAL.use_the_service()
        (hosted,) = commands("docs/endpoints.md")
        run(hosted.replace("https://HOST", service.url).replace("some-model", MODEL), SHORT)
        run(commands("docs/control.md")[-1], "steps=1 env.days=5 --follow")
        run(commands("docs/operating.md")[-1])
    assert Path("my-model/model.safetensors").exists()
