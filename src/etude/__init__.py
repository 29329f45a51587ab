"""Etude trains language-model agents by reinforcement learning. See docs/python.md."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from etude._version import __version__ as __version__
from etude.core.conversation import Conversation
from etude.core.env import Action, Env, Step
from etude.core.episode import Episode, Turn
from etude.core.errors import EtudeError, InputError, RunError, SandboxError
from etude.core.images import Image
from etude.core.policy import ContextFull, Tool
from etude.core.task import Message, Task

if sys.platform == "win32":
    raise ImportError("Etude runs on Linux and macOS. On Windows, install it inside WSL 2.")

if TYPE_CHECKING:
    from etude.envs.reward_model import RewardModel
    from etude.envs.rubric import Rubric
    from etude.graders.judge import Judge, JudgeError
    from etude.graders.sql import orders_rows, same_rows
    from etude.rollout.live import LiveEpisode
    from etude.sandbox.box import Result, Sandbox
    from etude.sandbox.pool import Sandboxes
    from etude.sandbox.snapshot import Snapshot
    from etude.service.client.client import Client
    from etude.service.client.job import Job
    from etude.skills.api import Skills
    from etude.skills.library import Conflict
    from etude.skills.skill import Skill
    from etude.training.api import Run, compare, evaluate, train

__all__ = [
    "Action",
    "Client",
    "Conflict",
    "ContextFull",
    "Conversation",
    "Env",
    "Episode",
    "EtudeError",
    "Image",
    "InputError",
    "Job",
    "Judge",
    "JudgeError",
    "LiveEpisode",
    "Message",
    "Result",
    "RewardModel",
    "Rubric",
    "Run",
    "RunError",
    "Sandbox",
    "SandboxError",
    "Sandboxes",
    "Skill",
    "Skills",
    "Snapshot",
    "Step",
    "Task",
    "Tool",
    "Turn",
    "compare",
    "evaluate",
    "orders_rows",
    "same_rows",
    "train",
]

_LAZY = {
    "envs.reward_model": ("RewardModel",),
    "envs.rubric": ("Rubric",),
    "graders.judge": ("Judge", "JudgeError"),
    "graders.sql": ("orders_rows", "same_rows"),
    "rollout.live": ("LiveEpisode",),
    "sandbox.box": ("Result", "Sandbox"),
    "sandbox.pool": ("Sandboxes",),
    "sandbox.snapshot": ("Snapshot",),
    "service.client.client": ("Client",),
    "service.client.job": ("Job",),
    "skills.api": ("Skills",),
    "skills.library": ("Conflict",),
    "skills.skill": ("Skill",),
    "training.api": ("Run", "compare", "evaluate", "train"),
}


def __getattr__(name: str) -> Any:
    """Writing an environment should not cost the imports that training needs."""
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"etude.{module}"), name)
    raise AttributeError(f"module 'etude' has no attribute {name!r}")
