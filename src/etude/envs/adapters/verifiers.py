"""The adapter for verifiers task sets.

verifiers' dependencies clash with other libraries', so it runs in a worker process with its own
virtual environment (verifiers_worker.py). A run's episodes share one worker.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from etude.core.env import Env, Step
from etude.core.errors import EtudeError, InputError, Outage, WorkerDied
from etude.core.task import Task
from etude.data.cells import nested
from etude.rollout.live import LiveEpisode
from etude.system.files import to_json
from etude.system.process import STDERR, Child
from etude.system.rpc import RpcChannel, Stream, carry
from etude.system.user_code import need

SCRIPT = Path(__file__).with_name("verifiers_worker.py")
LOAD_SECONDS = 1800.0
"""A task set may download its data."""
START_SECONDS = 300.0
STOP_SECONDS = 10.0


class Verifiers(Env):
    """A verifiers task set, in the virtual environment `venv`. Needs the verifiers extra."""

    def __init__(
        self,
        id: str,
        venv: Path,
        options: dict[str, Any] | None = None,
        limit: PositiveInt | None = None,
        concurrency: PositiveInt = 32,
        trust_code: bool = False,
    ) -> None:
        self.venv, self.concurrency, self.trust_code = venv, concurrency, trust_code
        self.job = {"id": id, "options": options or {}, "tasks": limit}

    @property
    def about(self) -> dict[str, Any]:
        return _describe(self.venv, to_json(self.job))

    @property
    def roles(self) -> list[str]:  # type: ignore[override]
        return list(self.about["roles"])

    @property
    def version(self) -> str:  # type: ignore[override]
        return str(self.about["version"])

    def tasks(self, split: str) -> list[dict[str, Any]]:
        return self.about["tasks"] if split == "train" else []

    def validate(self, tasks: Sequence[Task]) -> None:
        if self.about["unisolated"] and not self.trust_code:
            raise ValueError(
                f"the harness {self.about['unisolated'][0]} would run the model's commands with "
                "all of your rights. Give it a container in env.options.ROLE.runtime, or set "
                "env.trust_code = true"
            )

    async def play(self, task: Task, episode: LiveEpisode) -> Step:
        job = to_json(self.job | {"max_turns": episode.max_turns})
        # A deterministic run samples only when all of its episodes wait, so none may be held back.
        concurrency = 1 << 30 if episode.ctx.lockstep else self.concurrency
        with self.waiting():
            opener = partial(_start_worker, self.venv, job, concurrency)
            worker = await self.shared((self.venv, job), opener, lambda w: not w.carrying.done())
            await worker.slots.acquire()
        try:
            accesses = {role: episode.role(role) for role in (*self.roles, *self.about["frozen"])}
            roles = {k: {"base_url": a.base_url, "api_key": a.api_key} for k, a in accesses.items()}
            data = nested(task.row.get("data", {**task.row, "prompt": task.prompt}))
            result = await worker.channel.call("play", data, roles, episode.model)
        except WorkerDied:
            raise Outage("the verifiers process ended") from None
        finally:
            worker.slots.release()
        if "error" in result:
            raise VerifiersError(result["error"].strip()[-400:], result.get("status"))
        rewards = {role: result["rewards"].get(role) for role in self.roles}
        return Step(rewards=rewards, metrics=result["metrics"], truncated=result["truncated"])


class VerifiersError(Exception):
    """An episode failed. By `status_code`, `LiveEpisode` tells whether a limit caused that."""

    def __init__(self, message: str, status_code: int | None) -> None:
        super().__init__(message)
        self.status_code = status_code


@dataclass(frozen=True)
class _VerifiersWorker:
    channel: RpcChannel
    carrying: asyncio.Task[None]
    """Carries the channel's messages, and ends when the worker does."""
    slots: asyncio.Semaphore


@asynccontextmanager
async def _start_worker(venv: Path, job: str, concurrency: int) -> AsyncIterator[_VerifiersWorker]:
    """Run the worker. It ends when its input does, so also when this process is killed."""
    async with AsyncExitStack() as stack:
        process = _spawn(venv, "serve", output=STDERR)
        stack.push_async_callback(process.stop_async, STOP_SECONDS)
        stream = Stream(*await process.open_streams())
        stack.callback(stream.close)
        stream.writer.write(job.encode() + b"\n")
        try:
            greeting = await asyncio.wait_for(stream.reader.readline(), START_SECONDS)
        except ConnectionError:
            greeting = b""
        answer = json.loads(greeting or "{}")
        if "ready" not in answer:
            raise EtudeError(f"verifiers did not start ({answer.get('error', 'it ended')})")
        channel = RpcChannel({})

        async def run_channel() -> None:
            with suppress(OSError, ValueError):  # its calls then fail with WorkerDied
                await carry(channel, stream, stream.send, lambda m: to_json(m).encode(), json.loads)

        carrying = asyncio.create_task(run_channel())
        stack.callback(carrying.cancel)
        yield _VerifiersWorker(channel, carrying, asyncio.Semaphore(concurrency))


def _spawn(venv: Path, verb: str, output: int | None = None) -> Child:
    """Start the worker. Without uv on their path, its harnesses would download an installer."""
    uv = os.path.dirname(need("uv", "verifiers").find_uv_bin())
    path = os.pathsep.join([str(venv / "bin"), uv, os.environ.get("PATH", "")])
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [str(venv / "bin" / "python"), "-P", str(SCRIPT), verb]
    return Child(command, connected=True, output=output, env=inherited | {"PATH": path})


@cache
def _describe(venv: Path, job: str) -> dict[str, Any]:
    """Ask a short-lived worker for the task set's roles, version and tasks."""
    install = f"etude env install --verifiers {venv} PACKAGE"
    if not (venv / "bin" / "python").exists():
        raise InputError(f"env.venv: {venv} is not a virtual environment. Make it with: {install}")
    with _spawn(venv, "describe") as process, process.socket.makefile("rb") as answers:
        process.socket.settimeout(LOAD_SECONDS)
        try:
            process.socket.sendall(job.encode() + b"\n")
            answer = answers.readline()
        except ConnectionError:  # it ended before reading the job, and its log says why
            answer = b""
        process.wait(STOP_SECONDS)
    about: dict[str, Any] = json.loads(answer or "{}")
    if "tasks" not in about:
        cause = " ".join(about.get("error", "\n".join(process.log_tail())[-300:]).split())
        if about.get("module_missing"):
            cause = f"{cause.partition(' (tried')[0]}. Install it with: {install}"
        elif "__all__" in cause:
            cause += (
                " A package that exports load_environment is for verifiers 0.1, and is not read."
            )
        raise InputError(f"verifiers could not load the task set in {venv}: {cause}")
    return about
