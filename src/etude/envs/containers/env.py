"""The environment that every format of container task shares."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import PositiveFloat

from etude.core.env import Action, Step
from etude.core.errors import EtudeError
from etude.core.task import Task
from etude.envs.containers.agent import run_agent
from etude.envs.containers.grading import TaskGrader
from etude.envs.containers.task import BrokenTask, ContainerTask, TaskShell
from etude.envs.shell import ShellEnv
from etude.rollout.live import LiveEpisode
from etude.sandbox.box import Result
from etude.sandbox.snapshot import Snapshot, outage_if_full

log = logging.getLogger(__name__)

HOW_TO_END = "When you have finished, reply without calling a tool."


class ContainerEnv(ShellEnv):
    """The model works in the task's image, through `agent` or else with `shell` and `edit`."""

    reads = ("*",)

    def __init__(
        self,
        agent: str | None = None,
        agent_files: Path | None = None,
        agent_seconds: PositiveFloat | None = None,
        command_seconds: PositiveFloat = 120.0,
        agent_hosts: Sequence[str] = (),
        test_hosts: Sequence[str] = (),
    ) -> None:
        self.agent, self.agent_files = agent, agent_files and agent_files.absolute()
        self.agent_seconds, self.command_seconds = agent_seconds, command_seconds
        self.agent_hosts, self.test_hosts = list(agent_hosts), list(test_hosts)
        self._stack = AsyncExitStack()

    def container_task(self, task: Task) -> ContainerTask:
        raise NotImplementedError

    def validate(self, tasks: Sequence[Task]) -> None:
        if self.agent_files and not self.agent_files.is_dir():
            raise ValueError(f"env.agent_files is not a folder: {self.agent_files}")
        if self.agent_files and Path.cwd().is_relative_to(self.agent_files.resolve()):
            raise ValueError("the agent would see all of this folder. Give env.agent_files its own")
        faults = []
        for task in tasks:
            try:
                self.container_task(task)
            except ValueError as error:
                faults.append(f"task {task.id}: {error}")
        if len(faults) == len(tasks):
            raise ValueError(faults[0])
        if faults:
            message = "%d of %d tasks cannot be run, and will go unscored, such as %s."
            log.warning(message, len(faults), len(tasks), faults[0])

    async def reset(self, task: Task) -> Step:
        await self._begin(task)
        return Step(task.asking(f"{self._grader.task.instruction.rstrip()}\n\n{HOW_TO_END}"))

    async def step(self, action: Action) -> Step:
        return await self._judge()

    async def on_limit(self, limit: str) -> Step | None:
        """The work is graded as it stands."""
        return None if self.agent else await self._judge()

    async def play(self, task: Task, episode: LiveEpisode) -> Step:
        await self._begin(task)
        given, episode.refusals = self._grader.task, []
        seconds = self.agent_seconds or given.agent_seconds
        with self.waiting():
            ended = await run_agent(
                self._shell, str(self.agent), given.instruction, episode, seconds
            )
        if not episode.record.turns and not episode.at_limit:
            raise EtudeError(f"env.agent asked the model nothing: {ended.text(600)}")
        step = await self._judge()
        failed = not (ended.ok or episode.at_limit)
        return replace(
            step,
            truncated=bool(ended.limit),
            metrics={**step.metrics, "agent_failed": failed, "refused": len(episode.refusals)},
            info={**step.info, "agent": ended.text()},
        )

    async def close(self) -> None:
        await self._stack.aclose()

    @property
    def _plays(self) -> bool:
        return bool(self.agent)

    async def _check_task(self, task: Task) -> None:
        with self.waiting():  # each call in it has a deadline of its own
            try:
                given = await asyncio.to_thread(self.container_task, task)
                self._grader = TaskGrader(given, self.sandbox, self.agent_hosts, self.test_hosts)
                await self._grader.check(self._require_host("check").sandbox_settings)
            except (ValueError, BrokenTask) as error:
                raise BrokenTask(f"the task is broken: {error}") from error

    async def _begin(self, task: Task) -> None:
        await self._check_task(task)
        files, path = None, ""
        with self.waiting():
            if folder := self.agent_files:
                files = await self.shared((Snapshot, folder), lambda: _in_place(folder))
                path = f"export PATH=$PATH:{shlex.quote(str(folder / 'bin'))}\n"
            shell = await self._stack.enter_async_context(self._grader.workplace(files))
        self._shell = TaskShell(shell.box, shell.prelude + path)
        self.box, self.folder = shell.box, self._grader.task.folder

    async def _in_shell(self, command: str) -> Result:
        """A limit ends the shell, so each call sees whether it is a new one."""
        begin = f'if [ -z "${{_begun-}}" ]; then _begun=1\n{self._shell.prelude}fi >/dev/null 2>&1'
        with self.waiting():
            return await self.box.shell(f"{begin}; {command}", self.command_seconds)

    async def _judge(self) -> Step:
        with self.waiting():
            return await self._grader.grade(self._shell)


@asynccontextmanager
async def _in_place(folder: Path) -> AsyncIterator[Snapshot]:
    """A folder at the path that it has on the host, which its scripts may name."""
    with outage_if_full():
        snapshot = await asyncio.to_thread(Snapshot.of, folder, str(folder))
    yield snapshot
