"""The real TensorBoard and W&B libraries. W&B is offline, or aimed at a closed loopback port."""

import json
import socket

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from etude.runs import loggers
from etude.runs.config import LoggingConfig
from etude.runs.folder import RunFolder
from etude.system import files


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        folder = RunFolder(tmp_path / "run")
        files.write_text(folder.recipe_file, "steps = 2\n")
        files.write_lines(
            folder.metrics_file, [{"step": 1, "reward": 0.25, "dropped": {}, "kl": None}]
        )
        files.write_lines(folder.evals_file, [{"step": 0, "reward": 0.125}])
        yield folder


def log(folder, **settings):
    with loggers.Loggers(LoggingConfig(**settings), folder):
        files.append_line(folder.metrics_file, {"step": 2, "reward": 0.5})


def test_tensorboard_has_each_step_once_after_a_resume(folder):
    log(folder, tensorboard=True)
    folder.cut_back(1)
    log(folder, tensorboard=True)
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    found = {
        tag: [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }
    assert found == {"train/reward": [(1, 0.25), (2, 0.5)], "eval/reward": [(0, 0.125)]}


def test_wandb_gets_the_metrics(folder, monkeypatch, caplog):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    log(folder, wandb="team/project")
    (stored,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    data, rows = stored.read_bytes()[7:], []
    while data:  # a LevelDB log: a checksum, a length and a type before each record
        size = int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7 : 7 + size]).history.item, data[7 + size :]
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    assert [(r["step"], r["train/reward"]) for r in rows if "train/reward" in r] == [
        (1, 0.25),
        (2, 0.5),
    ]
    assert not [record for record in caplog.records if record.name.startswith("etude.runs")]


def test_a_logger_that_fails_says_why(folder, caplog):
    (folder.path / "tensorboard").write_text("in the way")
    log(folder, tensorboard=True, wandb="project")
    assert "logging.tensorboard has stopped" in caplog.text
    assert "logging.wandb has stopped" in caplog.text and "API key" in caplog.text


def test_a_logger_that_hangs_is_ended(folder, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(loggers, "CLOSING_SECONDS", 4.0)
    before = set(psutil.Process().children())
    log(folder, wandb="project")
    assert "logging.wandb has stopped" in caplog.text
    assert set(psutil.Process().children()) <= before
