"""verifiers task sets. Its dependencies clash with others', so it has a process of its own."""

import asyncio
import itertools
import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from etude.core.env import Env, Step
from etude.core.errors import EtudeError, InputError, Outage
from etude.core.task import Task
from etude.data.cells import nested
from etude.rollout.live import LiveEpisode
from etude.system.extras import need
from etude.system.files import to_json
from etude.system.process import STDERR, Child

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
        self.venv, self.programs, self.trust_code = venv, concurrency, trust_code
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
        programs = 1 << 30 if episode.ctx.lockstep else self.programs
        with self.waiting():
            opener = partial(_VerifiersProcess.start, self.venv, job, programs)
            worker = await self.shared((self.venv, job), opener, lambda worker: worker.alive)
            await worker.places.acquire()
        try:
            accesses = {role: episode.role(role) for role in (*self.roles, *self.about["frozen"])}
            roles = {k: {"base_url": a.base_url, "api_key": a.api_key} for k, a in accesses.items()}
            data = nested(task.row.get("data", {**task.row, "prompt": task.prompt}))
            result = await worker.play({"data": data, "roles": roles, "model": episode.model})
        finally:
            worker.places.release()
        if "error" in result:
            raise RuntimeError(f"verifiers: {result['error'].strip()[-400:]}")
        rewards = {role: result["rewards"].get(role) for role in self.roles}
        return Step(rewards=rewards, metrics=result["metrics"], truncated=result["truncated"])


class _VerifiersProcess:
    def __init__(
        self, answers: asyncio.StreamReader, orders: asyncio.StreamWriter, programs: int
    ) -> None:
        self._orders, self._answers = orders, answers
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._numbers = itertools.count()
        self.places, self.alive = asyncio.Semaphore(programs), True

    @classmethod
    @asynccontextmanager
    async def start(cls, venv: Path, job: str, programs: int) -> AsyncIterator["_VerifiersProcess"]:
        """It ends when its input does, so also when this process is killed."""
        process = _spawn(venv, "serve", output=STDERR)
        worker = cls(*await process.open_streams(), programs)
        try:
            worker._orders.write(job.encode() + b"\n")
            try:
                first = await asyncio.wait_for(worker._answers.readline(), START_SECONDS)
            except ConnectionError:
                first = b""
            if "ready" not in (answer := json.loads(first or "{}")):
                raise EtudeError(f"verifiers did not start ({answer.get('error', 'it ended')})")
            reader = asyncio.create_task(worker._read())
            yield worker
            reader.cancel()
        finally:
            worker._orders.close()
            await process.stop_async(STOP_SECONDS)

    async def play(self, order: dict[str, Any]) -> dict[str, Any]:
        if not self.alive:
            raise Outage("the verifiers process ended")
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._orders.write(to_json(order | {"number": number}).encode() + b"\n")
        try:
            return await self._waiting[number]
        except asyncio.CancelledError:
            self._orders.write(json.dumps({"number": number}).encode() + b"\n")
            raise
        finally:
            del self._waiting[number]

    async def _read(self) -> None:
        with suppress(ConnectionError):
            while line := await self._answers.readline():
                with suppress(KeyError, ValueError, asyncio.InvalidStateError):
                    answer = json.loads(line)
                    self._waiting[answer["number"]].set_result(answer)
        self.alive = False
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(Outage("the verifiers process ended"))


def _spawn(venv: Path, verb: str, output: int | None = None) -> Child:
    """Start the worker. Without uv on their path, its harnesses would download an installer."""
    uv = os.path.dirname(need("uv", "verifiers").find_uv_bin())
    path = os.pathsep.join([str(venv / "bin"), uv, os.environ.get("PATH", "")])
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [str(venv / "bin" / "python"), "-P", str(SCRIPT), verb]
    return Child(command, connected=True, output=output, env=inherited | {"PATH": path})


@cache
def _describe(venv: Path, job: str) -> dict[str, Any]:
    mend = f"etude env install --verifiers {venv} PACKAGE"
    if not (venv / "bin" / "python").exists():
        raise InputError(f"env.venv: {venv} is not a virtual environment. Make it with: {mend}")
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
        if cause.startswith("ModuleNotFoundError"):
            cause = f"{cause.partition(' (tried')[0]}. Install it with: {mend}"
        elif "__all__" in cause:
            cause += (
                " A package that exports load_environment is for verifiers 0.1, and is not read."
            )
        raise InputError(f"verifiers could not load the task set in {venv}: {cause}")
    return about
