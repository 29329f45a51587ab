"""Paths as people type them."""

import os
from pathlib import Path


def expanded(name: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. A `~name` that is nobody's, as in `~old.csv`, stays as it is."""
    try:
        return Path(name).expanduser()
    except (RuntimeError, ValueError):
        return Path(name)


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "etude")
