"""Etude trains language-model agents by reinforcement learning. See docs/python.md."""

from typing import TYPE_CHECKING, Any

from etude._version import __version__ as __version__
from etude.core.env import Action, Env, Step
from etude.core.episode import Episode, Turn
from etude.core.errors import EtudeError, InputError, RunError
from etude.core.images import Image
from etude.core.task import Message, Task

if TYPE_CHECKING:
    from etude.training.api import Run, evaluate, train

__all__ = [
    "Action",
    "Env",
    "Episode",
    "EtudeError",
    "Image",
    "InputError",
    "Message",
    "Run",
    "RunError",
    "Step",
    "Task",
    "Turn",
    "evaluate",
    "train",
]


def __getattr__(name: str) -> Any:
    """Writing an environment should not cost the imports that training needs."""
    if name in __all__:
        from etude.training import api

        return getattr(api, name)
    raise AttributeError(f"module 'etude' has no attribute {name!r}")
