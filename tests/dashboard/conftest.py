import subprocess
import sys
from contextlib import contextmanager

import PIL.Image
import pytest

import etude
from etude import control
from tests.browser import chromium
from tests.dashboard.toys import SCRIPT, TASKS, Pair, Teller, train
from tests.servers import running
from tests.training.toys import lower_case


def pytest_itemcollected(item):
    if "runs" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("dashboard"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def runs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    held_out = [{"id": name, "prompt": f"Spell {name}."} for name in ("one", "two")]
    taught = {"env": Teller, "data": TASKS, "eval_data": held_out, "eval": {"every": 3}}
    train(root / "slow", tiny(), steps=6, **taught)
    train(root / "lab/fast", tiny(), steps=3, lr=0.03, **taught)
    train(root / "duel", tiny(), env=Pair, data=TASKS)
    rows = [{"prompt": "Which?", "image": PIL.Image.new("RGB", (32, 24), "red")}]
    train(root / "pictures", tiny("idefics3"), env=lower_case, data=rows)
    control.train("cartpole", steps=3, rollout={"envs": 4}, out=root / "cart", quiet=True)
    skills = etude.Skills(root / "skills")
    skills.insert("tea", "Boil water.")
    skills.update("tea", f"Boil water.\n{SCRIPT}")
    skills.insert("old", "Gone.")
    skills.delete("old")
    return root


@pytest.fixture(scope="module")
def browser():
    with chromium() as own:
        yield own


@pytest.fixture(scope="session")
def viewing(tmp_path_factory):
    @contextmanager
    def view(folder):
        command = ["env", f"XDG_CACHE_HOME={tmp_path_factory.mktemp('cache')}", sys.executable]
        command += ["-m", "etude", "view", folder, "--port=0"]
        with running(*command, stdout=subprocess.PIPE) as process:
            yield process.stdout.readline().split()[-1]

    return view
