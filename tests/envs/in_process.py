"""A `cli` fixture that runs commands in the test's process, which spares their imports."""

import logging
import sys
from types import SimpleNamespace

import pytest

from etude.cli.main import main


@pytest.fixture(name="cli")
def cli_in_process(tmp_path, monkeypatch, capsys):
    def run(*arguments, status=0):
        logger = logging.getLogger("etude")
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", ["etude", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            main()
        stdout, stderr = capsys.readouterr()
        assert (ended.value.code or 0) == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run
