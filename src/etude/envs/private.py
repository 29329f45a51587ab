"""The files that hold tasks and their answers, which a sandbox must not see."""

from pathlib import Path

from etude.core.paths import expanded
from etude.data.sources import ENDINGS
from etude.envs.config import OneEnv
from etude.envs.packages.installed import installed


def task_files(configs: list[OneEnv]) -> list[Path]:
    """The task files of these environments and of all installed packages.

    A sandbox shows the whole Python environment, in which a package's tasks are installed.
    """
    paths = [expanded(name) for c in configs for name in (c.data, c.eval_data) if name]
    for package in installed():
        files = (package.entry.dist.files or []) if package.entry.dist else []
        shipped = [file for file in files if ".dist-info" not in str(file)]
        paths += [Path(str(file.locate())) for file in shipped if file.name.endswith(ENDINGS)]
    return paths
