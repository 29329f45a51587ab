"""A recipe's secrets stay in its run folder."""

import pytest

import etude
from etude.dashboard.report import write_report
from etude.runs.masking import masked
from tests.training.toys import TASKS


def test_secrets_are_masked_by_name_and_in_addresses():
    plain = {"max_tokens": 8, "api_key_env": "KEY", "url": "http://host:80/a@b", "keywords": ["a"]}
    assert masked(plain) == plain
    table = {
        "mcp": {"env": {"GITHUB_TOKEN": "s"}, "args": ["--api-key", "s", "--port", "1"]},
        "db": "postgres://me:s@host/db?sslmode=on&password=s",
        "credentials": {"user": "s"},
    }
    assert masked(table) == {
        "mcp": {"env": {"GITHUB_TOKEN": "***"}, "args": ["--api-key", "***", "--port", "1"]},
        "db": "postgres://me:***@host/db?sslmode=on&password=***",
        "credentials": {"user": "***"},
    }


def graded(reply, task, api_key: str = ""):
    return len(api_key)


def test_a_secret_reaches_the_reward_and_neither_a_report_nor_a_message(tiny, tmp_path):
    def train(key):
        settings = {"data": TASKS, "steps": 1, "rollout": {"max_tokens": 2}, "quiet": True}
        env = {"name": graded, "api_key": key}
        return etude.train(model=tiny(), env=env, out=tmp_path / "run", **settings)

    run = train("hunter2")
    assert run.metrics[0]["reward"] == 7
    assert (run.path / "recipe.toml").stat().st_mode & 0o777 == 0o600
    write_report(run.path, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "env.api_key" in report and "hunter2" not in report
    with pytest.raises(etude.InputError, match=r"env\.api_key: '\*\*\*' -> '\*\*\*'"):
        train("hunter3")
