"""`etude env play`: one episode in the terminal."""

import asyncio
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.policy import ToolSchema
from etude.core.task import Message
from etude.envs.workload import Workload, load_workload
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.policies.scripted import TextPolicy
from etude.rollout.timeouts import TimedCaller
from etude.system.text import printable
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.display import show_message
from etude.training.offline import run_evaluation
from etude.training.replay import play_with
from etude.training.resources import RunResources


def play_episode(recipe: Recipe, task_id: str | None, by_model: bool) -> None:
    workload = load_workload(recipe.env, whole=True)
    tasks = [(part, task) for part in workload.parts for task in (*part.train, *part.eval)]
    found = next((pair for pair in tasks if task_id in (None, str(pair[1].id))), None)
    if found is None:
        raise InputError(f"No task has the id {task_id!r}. The first is {tasks[0][1].id!r}.")
    part, task = found
    if by_model:
        episode = run_evaluation(recipe, Workload([replace(part, train=[], eval=[task])]))[1][0][0]
        for role, messages in episode.conversations.items():
            if len(episode.conversations) > 1:
                print(f"As {role} saw it:")
            print("\n".join(map(show_message, messages)))
    else:
        check_playing(recipe, Workload([replace(part, train=[task], eval=[])]))
        shared = RunResources(recipe)
        with EventLoopThread(recipe.rollout.timeout) as background:
            background.closers.append(shared.close)
            playing = play_with(TextPolicy(_Person().speak), recipe, shared, part, task)
            episode = background.submit(playing).result()
    print(_outcome(episode))


class _Person:
    """The person at the terminal, as the speaker of a policy."""

    def __init__(self) -> None:
        self._shown: list[list[Message]] = []
        self._keyboard = TimedCaller(timeout=math.inf)
        self._attention = asyncio.Lock()  # several roles may act at once

    async def speak(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
        async with self._attention:
            return await self._answer(messages, tools)

    async def _answer(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
        if tools and not self._shown:
            print("Tools:", *(json.dumps(tool["function"]) for tool in tools), sep="\n  ")
            print('To call one: <tool_call>{"name": "...", "arguments": {...}}</tool_call>')
        known = (len(old) + 1 for old in self._shown if old == messages[: len(old)])
        for message in messages[max((n for n in known if n < len(messages)), default=0) :]:
            print(show_message(message))
        self._shown.append(list(messages))
        print(f"{'you':>10}: ", end="", flush=True)
        line = await self._keyboard.call(_read_line, "the keyboard")
        if not line or not sys.stdin.isatty():
            print(printable(line.rstrip("\n")))
        return line.rstrip("\r\n") if line else None


def _read_line() -> str:
    """Read unbuffered: a thread waiting on `sys.stdin` holds a lock that exiting needs."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as keyboard:
        return keyboard.readline().decode(errors="replace")


def _outcome(episode: Episode) -> str:
    if episode.error:
        return f"Unscored: {printable(episode.error)}"
    rewards = []
    for role, reward in episode.rewards.items():
        figure = "none" if reward is None else f"{reward:g}"
        rewards.append(f"{role} {figure}" if len(episode.rewards) > 1 else figure)
    return f"Reward: {', '.join(rewards)}" + (" (truncated)" if episode.truncated else "")
