"""Finding the training tasks that repeat an evaluation task, without playing any."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from etude.core.task import Task
from etude.data.columns import USUAL
from etude.data.draft import EVERY
from etude.data.names import is_blank, plain
from etude.envs.adapters.reasoning_gym import ReasoningGym
from etude.envs.reads import env_columns
from etude.envs.registry import Environment

USUAL_NAMES = {name for names in USUAL.values() for name in names}
SCENES = {"seed", "db_id"}
"""Columns that set the scene of a task, even where the code that reads them cannot be seen."""


class Overlap:
    """Two tasks are one if they ask the same question, whatever its letter case and spacing.

    A question that comes with several secrets within one split, as a game's opening does, is the
    same task only with the same secret.
    """

    def __init__(self, env: Environment, chats: bool) -> None:
        columns = env_columns(env)
        self._chats, self._opens = chats, columns.opens
        own_names = {plain(name) for names in env.cls.column_names.values() for name in names}
        self._reads = columns.reads - USUAL_NAMES - own_names - {EVERY}
        self._shown = self._reads | SCENES if columns.opens else SCENES
        # These have several right replies to one question, and hide nothing.
        self._has_secrets = not (chats or issubclass(env.cls, ReasoningGym))

    def unseen(self, train: Sequence[Task], held: Sequence[Task]) -> list[Task]:
        """The training tasks that repeat none of `held`."""
        if not held:
            return list(train)
        held_secrets, train_secrets = defaultdict(set), defaultdict(set)
        for task in held:
            held_secrets[self._question(task)].add(self._secret(task))
        suspects = []
        for task in train:
            if (question := self._question(task)) in held_secrets:
                secret = self._secret(task)
                train_secrets[question].add(secret)
                suspects.append((task, question, secret))
        repeats = set()
        for task, question, secret in suspects:
            hides = len(held_secrets[question]) > 1 or len(train_secrets[question]) > 1
            if not hides or secret in held_secrets[question]:
                repeats.add(id(task))
        return [task for task in train if id(task) not in repeats]

    def _question(self, task: Task) -> str:
        """What the model is given: messages, images, tools, and what the environment may show."""
        if task.prompt is None and not task.images:
            names = set(map(plain, task.row))
            return repr(_cells(task, names - set(USUAL["id"]) or names))
        said = [
            (message["role"], loose(message.get("content")), message.get("tool_calls"))
            for message in task.messages
            if not (self._chats and message["role"] == "assistant")
        ]
        images = [image.digest for image in task.images]
        return repr([said, images, task.tools, _cells(task, self._shown)])

    def _secret(self, task: Task) -> str:
        """What decides the reward: the answer and the columns that are read, or else the row."""
        if not self._has_secrets:
            return ""
        if task.answer is None and self._opens:
            return repr(_cells(task, map(plain, task.row)))
        return repr([loose(task.answer), _cells(task, self._reads)])


def loose(value: Any) -> str:
    """A value's text, without regard to letter case and spacing."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return "\n".join(map(loose, value))
    return " ".join(str(value).casefold().split())


def _cells(task: Task, names: Iterable[str]) -> list[tuple[str, str]]:
    """As text, since one file may be a table and the other JSON."""
    wanted = set(names)
    cells = ((plain(key), value) for key, value in task.row.items())
    return sorted((k, _text(value)) for k, value in cells if k in wanted and not is_blank(value))


def _text(value: Any) -> str:
    """A large array would print only its ends."""
    return str(value.tolist() if hasattr(value, "tolist") else value)
