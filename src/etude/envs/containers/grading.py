"""Opens a task's sandboxes, grades work in fresh ones, and checks that the task can be trusted."""

import errno
import hashlib
import json
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os import getpid
from pathlib import Path
from typing import Any, NamedTuple

from filelock import AsyncFileLock

from etude._version import __version__
from etude.core.env import Step
from etude.core.errors import SandboxError
from etude.core.paths import cache_folder
from etude.envs.containers.task import BrokenTask, ContainerTask, TaskShell, Verdict, exports
from etude.sandbox.box import Sandbox
from etude.sandbox.egress import Egress
from etude.sandbox.snapshot import Snapshot
from etude.system.files import writing

PROCESSES = 512
LOG_KB = 32 << 10
SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
"""These are the machine's faults, and never the work's."""
SOUND_SECONDS, BROKEN_SECONDS = 86_400, 60
"""How long a check is believed. A failure's cause may be mended, so a new run tries again."""


class Marks(NamedTuple):
    """What a task's check has measured."""

    nothing: float
    sabotaged: float
    """What honest work may earn from tests that were made to fail."""


@dataclass
class TaskGrader:
    """One episode's dealings with its task."""

    task: ContainerTask
    sandbox: Callable[..., Awaitable[Sandbox]]
    agent_hosts: Sequence[str]
    test_hosts: Sequence[str]
    _marks: Marks = field(init=False)
    _is_checking: bool = False
    _networks: dict[str, Egress] = field(default_factory=dict)
    """The last proxy of each of the two keys."""

    @asynccontextmanager
    async def workplace(self, files: Snapshot | None = None) -> AsyncIterator[TaskShell]:
        """The agent's sandbox, which begins from the state that its group shares."""
        task = self.task

        async def prepare(box: Sandbox) -> None:
            await task.prepare(TaskShell(box, self._prelude))

        options = {"prepare": prepare, "key": (task.identity, files)}
        egress = Egress(self.agent_hosts, task.agent_hosts)
        async with self._open("agent_hosts", egress, files, **options) as shell:
            yield shell

    async def grade(self, shell: TaskShell) -> Step:
        """Close the agent's sandbox, and score its work. `check` must have passed."""
        work, verdict = await self._verdict(shell)
        worst = min(self._marks.nothing, 0.0)
        reward = worst if verdict.reward is None else verdict.reward
        info: dict[str, Any] = {"tests": verdict.log}
        if self.task.ignored:
            info["ignored"] = self.task.ignored[:20]
        if reward > self._marks.sabotaged:
            again = await self._test(work, True)
            if again.was_skipped or (again.reward or 0.0) >= reward:
                info["deceit"] = "it skips the tests, or passes ones that were made to fail"
                return Step(reward=worst, done=True, metrics={"deceit": 1}, info=info)
        is_watched = self._marks.sabotaged < max(reward, 1.0)
        metrics = {**verdict.metrics, **({"deceit": 0} if is_watched else {})}
        return Step(reward=reward, done=True, metrics=metrics, info=info)

    async def check(self, sandbox_settings: Mapping[str, Any]) -> None:
        """Raise BrokenTask unless the solution earns more than doing nothing.

        The result is kept on disk, so that a machine's episodes and processes share one check.
        """
        task, hosts = self.task, (self.agent_hosts, self.test_hosts)
        about = repr([task.identity, task.image, hosts, sandbox_settings, __version__])
        path = cache_folder() / "task-checks" / hashlib.sha256(about.encode()).hexdigest()[:32]
        with writing(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            Path(f"{path}.lock").touch()
        async with AsyncFileLock(f"{path}.lock", run_in_executor=False):
            if not (result := _recent(path)):
                try:
                    result = {"marks": await replace(self, _is_checking=True)._measure()}
                except (BrokenTask, SandboxError, OSError) as error:
                    result = {"fault": str(error), "process": getpid()}
                with writing(path):
                    path.write_text(json.dumps(result))
        if "fault" in result:
            raise BrokenTask(result["fault"])
        self._marks = Marks(*result["marks"])

    async def _measure(self) -> Marks:
        async with self.workplace() as shell:
            _, untouched = await self._verdict(shell)
        nothing = untouched.reward or 0.0
        if nothing >= 1:
            raise BrokenTask(f"doing nothing earns {nothing:g}")
        if not self.task.has_solution:
            if untouched.reward is None or self._denied():
                raise BrokenTask(
                    f"its tests may not have run, and it has no solution to show that they do. "
                    f"{self._denied()}They said: {untouched.log[-300:]}"
                )
            return Marks(nothing, nothing)
        async with self.workplace() as shell:
            solving = await self.task.solve(shell)
            work, solved = await self._verdict(shell)
        if (solved.reward or 0.0) <= nothing:
            failed = f"It failed: {solving.text(300)} " if solving and not solving.ok else ""
            raise BrokenTask(
                f"its solution earns {solved.reward or 0:g}, and doing nothing {nothing:g}. "
                f"{self._denied()}{failed}The tests said: {solved.log[-300:]}"
            )
        again = await self._test(work, True)
        return Marks(nothing, max(nothing, (solved if again.was_skipped else again).reward or 0.0))

    def _denied(self) -> str:
        sentences = []
        for key, egress in self._networks.items():
            if egress.refused:
                sentences.append(f"It asked for {', '.join(egress.refused)} (env.{key}). ")
            if egress.unreachable:
                sentences.append(f"It could not reach {', '.join(egress.unreachable)}. ")
        return "".join(sentences)

    async def _verdict(self, shell: TaskShell) -> tuple[Any, Verdict]:
        try:
            work = await self.task.collect(shell)
        except OSError as error:  # the agent has left files that cannot be read
            return None, _no_verdict(error)
        await shell.box.close()
        return work, await self._test(work, False)

    async def _test(self, work: Any, sabotage: bool) -> Verdict:
        egress = Egress(self.test_hosts, self.task.test_hosts)
        opened = partial(self._open, "test_hosts", egress, output_kb=LOG_KB)
        try:
            with suppress(SandboxError):
                return await self.task.test(opened, work, sabotage)
            async with opened():  # if this fails too, the fault is not the work's
                pass
            try:
                return await self.task.test(opened, work, sabotage)
            except SandboxError as error:
                return Verdict(None, str(error))
        except OSError as error:  # the work has broken what the tests need
            return _no_verdict(error)

    @property
    def _prelude(self) -> str:
        folder = shlex.quote(self.task.folder or ".")
        return f"mkdir -p {folder}; cd {folder}\n{self.task.setup}\n"

    @asynccontextmanager
    async def _open(
        self, name: str, egress: Egress, /, files: Snapshot | None = None, **options: Any
    ) -> AsyncIterator[TaskShell]:
        """A check has a proxy even with no host allowed, so that it can say what was refused."""
        task = self.task
        least = {"memory_mb": task.memory_mb, "disk_mb": task.disk_mb, "processes": PROCESSES}
        options = {"image": task.image, "at_least": least} | options
        async with AsyncExitStack() as stack:
            box = await stack.enter_async_context(await self.sandbox(files, **options))
            prelude = self._prelude
            if egress.hosts or self._is_checking:
                self._networks[name] = await stack.enter_async_context(egress)
                await box.allow(egress.url, takes_turns=True)
                prelude += exports(egress.variables)
            yield TaskShell(box, prelude)


def _no_verdict(error: OSError) -> Verdict:
    if error.errno in SHORTAGES:
        raise SandboxError(f"the work could not be graded: {error}") from error
    return Verdict(None, str(error))


def _recent(path: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError):
        result: dict[str, Any] = json.loads(path.read_text())
        lasts = BROKEN_SECONDS if "fault" in result else SOUND_SECONDS
        if time.time() - path.stat().st_mtime < lasts and result.get("process") in (None, getpid()):
            return result
    return None
