"""A package from `env new`. Its virtual environment borrows this one's libraries."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from etude.envs.packages.install import requirement
from tests.envs.in_process import cli_in_process  # noqa: F401


@pytest.fixture
def user(tmp_path):
    venv.create(tmp_path / "venv")
    (own,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (own / "borrowed.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
    )
    # With no index but the test's own, and hatchling from here.
    settings = {k: v for k, v in os.environ.items() if not k.startswith("PIP_")}
    settings |= {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_BUILD_ISOLATION": "0",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    settings["PIP_INDEX_URL"] = (tmp_path / "empty").as_uri()

    def run(*arguments, status=0, cwd=tmp_path):
        command = [tmp_path / "venv/bin/python", "-m", *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, (
            done.stdout + done.stderr
        )
        return done.stdout + done.stderr

    return run


def publish(folder, index, version):
    path = folder / "pyproject.toml"
    path.write_text(path.read_text().replace('"0.1.0"', f'"{version}"'))
    project = index / folder.name
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project],
        cwd=folder,
        check=True,
    )
    links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in project.glob("*.whl"))
    (project / "index.html").write_text("\n".join(links))


@pytest.fixture
def install(user, tmp_path):
    """The command that installs from an index with two versions of a new package."""
    user("etude", "env", "new", "source/number-games")
    source, index = tmp_path / "source/number-games", tmp_path / "index"
    for version in ("0.1.0", "0.2.0"):
        publish(source, index, version)
    source.rename(tmp_path / "moved")
    return ["etude", "env", "install", f"--index-url={index.as_uri()}"]


def test_a_new_package_is_installed_from_an_index(user, install):
    said = user(*install, "number-games==0.1.0")
    assert "number-games (number-games 0.1.0)" in said and "env.count = 3" in said
    assert "0.1.0, 0.2.0" in user(*install, "number-games==9", status=2)


@pytest.mark.slow
def test_a_new_package_passes_its_tests_trains_and_is_upgraded(user, install, tiny, tmp_path):
    assert "3 passed" in user("pytest", "-p", "no:cacheprovider", cwd=tmp_path / "moved")
    user(*install, "number-games==0.1.0")
    assert "No findings in 576 of 576" in user(
        "etude", "env", "check", "number-games", f"model.name={tiny()}"
    )

    train = ["etude", "train", "number-games", f"model.name={tiny()}", "eval.every=0"]
    user(*train, "steps=1")
    about = json.loads((tmp_path / "runs/number-games/run.json").read_text())
    assert about["environment"].startswith("number-games 0.1.0, ")
    user(*install, "number-games@0.2.0")
    said = user(*train, "steps=2")
    assert "from number-games 0.1.0, " in said and "to number-games 0.2.0, " in said


@pytest.mark.slow
def test_a_git_url_a_path_and_packages_that_do_not_work(user, tmp_path):
    user("etude", "env", "new", "mine")
    git = [
        "git",
        "-C",
        tmp_path / "mine",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    assert "mine (mine 0.1.0)" in user("etude", "env", "install", (tmp_path / "mine").as_uri())

    (tmp_path / "mine/src/mine/__init__.py").write_text("import absent_library\n")
    for command in (["env", "install", "./mine"], ["train", "mine"]):
        said = user("etude", *command, status=2).splitlines()[-1]
        assert (
            "mine 0.1.0) fails to import" in said and "Install what provides absent_library" in said
        )
    assert (
        "calculator (etude" in (listed := user("etude", "env", "list"))
        and "fails to import" in listed
    )

    settings = tmp_path / "mine/pyproject.toml"
    settings.write_text(settings.read_text().replace("etude.environments", "other"))
    assert "declares no environment" in user("etude", "env", "install", "mine", status=2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("My Env", "lower-case"),
        ("math", "built-in"),
        ("json", "Python module"),
        ("full", "already there"),
    ],
)
def test_new_refuses_a_name_that_cannot_work(cli, tmp_path, name, message):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/kept").touch()
    assert message in cli("env", "new", name, status=2).stderr
    assert [path.name for path in Path(tmp_path).rglob("*")] == ["full", "kept"]


def test_how_a_package_may_be_named():
    assert requirement("git@localhost:team/envs.git") == "git+ssh://git@localhost/team/envs.git"
    assert requirement("https://localhost/team/envs@v1") == "git+https://localhost/team/envs@v1"
    for same in ("git+https://localhost/a", "https://localhost/a-1-py3-none-any.whl", "a>=1,<2"):
        assert requirement(same) == same
