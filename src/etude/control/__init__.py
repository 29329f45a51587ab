"""Vectorised PPO for agents that are not language models. See docs/control.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.control.api import Run, evaluate, train
    from etude.control.env import BatchEnv, Transition
    from etude.control.policy import Policy

__all__ = ["BatchEnv", "Policy", "Run", "Transition", "evaluate", "train"]

_MODULES = {"BatchEnv": "env", "Transition": "env", "Policy": "policy"}


def __getattr__(name: str) -> Any:
    """Import public names lazily, so that reading a recipe does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'etude.control' has no attribute {name!r}")
    return getattr(import_module(f"etude.control.{_MODULES.get(name, 'api')}"), name)
