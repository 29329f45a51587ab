"""Finding the training tasks that repeat an evaluation task, without playing any."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from etude.core.task import Task
from etude.data.cells import is_blank, plain
from etude.data.columns import USUAL
from etude.data.draft import EVERY
from etude.envs.adapters.reasoning_gym import ReasoningGym
from etude.envs.reads import env_columns
from etude.envs.registry import Environment

USUAL_NAMES = {name for names in USUAL.values() for name in names}
SETTING_COLUMNS = {"seed", "db_id"}
"""Columns that set the scene of a task, even where the code that reads them cannot be seen."""


class Overlap:
    """Compares tasks. Two are the same if they ask one question, in any letter case and spacing.

    A task's secret is what decides its reward. A question that comes with several secrets within
    one split, as a game's opening does, is the same task only with the same secret.
    """

    def __init__(self, env: Environment, chats: bool) -> None:
        columns = env_columns(env)
        self._chats, self._opens = chats, columns.opens
        column_names = {plain(name) for names in env.cls.column_names.values() for name in names}
        self._reads = columns.reads - USUAL_NAMES - column_names - {EVERY}
        self._shown = self._reads | SETTING_COLUMNS if columns.opens else SETTING_COLUMNS
        # These have several right replies to one question, and hide nothing.
        self._has_secrets = not (chats or issubclass(env.cls, ReasoningGym))

    def unseen(self, train: Sequence[Task], eval_tasks: Sequence[Task]) -> list[Task]:
        """The training tasks that repeat none of `eval_tasks`."""
        if not eval_tasks:
            return list(train)
        eval_secrets, train_secrets = defaultdict(set), defaultdict(set)
        for task in eval_tasks:
            eval_secrets[self._question(task)].add(self._secret(task))
        suspects = []
        for task in train:
            question = self._question(task)
            if question in eval_secrets:
                secret = self._secret(task)
                train_secrets[question].add(secret)
                suspects.append((task, question, secret))
        repeats = set()
        for task, question, secret in suspects:
            hides = len(eval_secrets[question]) > 1 or len(train_secrets[question]) > 1
            if not hides or secret in eval_secrets[question]:
                repeats.add(id(task))
        return [task for task in train if id(task) not in repeats]

    def _question(self, task: Task) -> str:
        """What the model is given: messages, images, tools, and what the environment may show."""
        if task.prompt is None and not task.images:
            names = set(map(plain, task.row))
            return repr(_cells(task, names - set(USUAL["id"]) or names))
        messages = [
            (message["role"], loose(message.get("content")), message.get("tool_calls"))
            for message in task.messages
            if not (self._chats and message["role"] == "assistant")
        ]
        images = [image.digest for image in task.images]
        return repr([messages, images, task.tools, _cells(task, self._shown)])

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
    """The named cells as text, since one file may be a table and the other JSON."""
    wanted = set(names)
    cells = ((plain(key), value) for key, value in task.row.items())
    return sorted((k, _text(value)) for k, value in cells if k in wanted and not is_blank(value))


def _text(value: Any) -> str:
    """A cell as text. An array is converted first, since a large one would print only its ends."""
    return str(value.tolist() if hasattr(value, "tolist") else value)
