"""Harbor's task folders, which Terminal-Bench uses: `tests/test.sh` writes the reward."""

import asyncio
import io
import json
import math
import re
import shlex
import tarfile
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import normpath
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from etude.core.task import Task
from etude.data.harbor import CONFIG
from etude.envs.containers.env import ContainerEnv
from etude.envs.containers.task import (
    ContainerTask,
    OpenForTests,
    TaskShell,
    Verdict,
    exports,
    log_of,
)
from etude.envs.swe.sabotage import failing_last
from etude.sandbox.box import Result, Sandbox
from etude.sandbox.snapshot import Snapshot

REWARDS = "/logs/verifier"
ARTIFACTS = "/logs/artifacts"
ARCHIVE = "/tmp/artifacts.tar"
SKIP_MARK = f"{REWARDS}/skipped-by-the-work"
FAILING_SCRIPT = f"#!/bin/bash\necho 0 > {REWARDS}/reward.txt\n"
COPY_SECONDS = 600.0
VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
UNITS_MB = {"K": 1 / 1024, "M": 1, "G": 1024}


class _TaskTable(BaseModel):
    """The keys that Etude reads, of any table in `task.toml`."""

    timeout_sec: PositiveFloat | None = None
    env: dict[str, str] = {}
    user: str | int | None = None
    network_mode: str | None = None
    allowed_hosts: list[str] = []
    allow_internet: bool = True
    docker_image: str | None = None
    workdir: str = ""
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    memory: str | None = Field(None, pattern=r"(?i)^[\d.]+[KMG]$")
    storage: str | None = Field(None, pattern=r"(?i)^[\d.]+[KMG]$")
    os: str = "linux"
    gpus: int | None = None
    mcp_servers: list[Any] = []
    healthcheck: Any = None
    environment_mode: str | None = None
    environment: "_TaskTable | None" = None
    collect: list[Any] = []

    def hosts(self, usual: list[str]) -> list[str]:
        if self.network_mode is None:
            return usual if self.allow_internet else []
        return ["*"] if self.network_mode == "public" else self.allowed_hosts

    def variables(self) -> str:
        """Harbor fills in `${NAME}` from the host. A task is not given the host's secrets here."""
        values = {}
        for name, value in self.env.items():
            found = VARIABLE.fullmatch(value)
            if found and found[2] is None:
                raise ValueError(f"it needs the host's variable {found[1]}, which is not passed on")
            values[name] = found[2] if found else value
        return exports(values)


class _Artifact(BaseModel):
    source: str


class _TaskToml(BaseModel):
    agent: _TaskTable = _TaskTable()
    environment: _TaskTable = _TaskTable()
    verifier: _TaskTable = _TaskTable()
    solution: _TaskTable = _TaskTable()
    artifacts: list[str | _Artifact] = []


class HarborTask(ContainerTask):
    def __init__(self, top: Path, instruction: str, build: bool) -> None:
        config = _read_config(top)
        environment, verifier = config.environment, config.verifier
        _refuse_unsupported(top, config)
        self._top, self.instruction = top, instruction
        self._has_dockerfile = (top / "environment/Dockerfile").is_file()
        image = _image(top / "environment", environment.docker_image, build)
        if not image:
            raise ValueError("it has neither environment/Dockerfile nor a docker_image")
        self.image = image
        self.folder, self.setup = environment.workdir, environment.variables()
        self.memory_mb = environment.memory_mb or _megabytes(environment.memory) or self.memory_mb
        self.disk_mb = environment.storage_mb or _megabytes(environment.storage) or self.disk_mb
        self.agent_seconds = config.agent.timeout_sec or self.agent_seconds
        self.test_seconds = verifier.timeout_sec or 600.0
        self.agent_hosts = config.agent.hosts(environment.hosts(["*"]))
        self.test_hosts = verifier.hosts((verifier.environment or environment).hosts(["*"]))
        self.has_solution = (top / "solution/solve.sh").is_file()
        self._solution_setup = config.solution.variables()
        self._test_setup = verifier.variables()
        sources = [ARTIFACTS, *(a if isinstance(a, str) else a.source for a in config.artifacts)]
        self._artifacts = " ".join(map(_absolute, sources))
        self._is_separate = verifier.environment_mode == "separate" or bool(verifier.environment)
        self._tests_image = None
        """A separate verifier's own image, which holds the tests."""
        if self._is_separate:
            own = verifier.environment or _TaskTable()
            self._tests_image = _image(top / "tests", own.docker_image, build)
            self._test_setup = own.variables() + self._test_setup
        if not self._tests_image and not (top / "tests/test.sh").is_file():
            raise ValueError("it has no tests/test.sh")
        files = ((str(path), path.lstat()) for path in sorted(top.rglob("*")))
        self.identity = repr([(name, each.st_size, each.st_mtime_ns) for name, each in files])

    async def prepare(self, shell: TaskShell) -> None:
        await shell.must(f"mkdir -p /logs/agent {REWARDS} {ARTIFACTS}", COPY_SECONDS)
        if not self._has_dockerfile and (self._top / "environment").is_dir():
            await _upload(shell, self._top / "environment", ".")

    async def solve(self, shell: TaskShell) -> Result:
        await _upload(shell, self._top / "solution", "/solution")
        script = "chmod +x /solution/solve.sh; DEBIAN_FRONTEND=noninteractive /solution/solve.sh"
        lines = f"{self._solution_setup}({script}) >/logs/agent/output.txt 2>&1; status=$?"
        ending = "tail -c 2000 /logs/agent/output.txt; exit $status"
        return await shell.run(f"{lines}; {ending}", self.agent_seconds)

    async def collect(self, shell: TaskShell) -> Snapshot | bytes:
        """All that was changed; or for a separate verifier, an archive of the task's artifacts."""
        if not self._is_separate:
            return await shell.box.snapshot()
        listing = f'for p in {self._artifacts}; do [ -e "$p" ] && set -- "$@" "$p"; done'
        packing = f'mkdir -p {ARTIFACTS}; {listing}; tar -cf {ARCHIVE} "$@"'
        await shell.run(packing, COPY_SECONDS)
        return await shell.box.read(ARCHIVE)

    async def test(self, opened: OpenForTests, work: Snapshot | bytes, sabotage: bool) -> Verdict:
        if isinstance(work, Snapshot):
            opening = opened(work)
        else:
            opening = opened(image=self._tests_image or self.image)
        async with opening as shell:
            if isinstance(work, bytes):
                await self._restore_artifacts(shell, work)
            await shell.must(f"rm -rf {REWARDS} && mkdir -p {REWARDS}", COPY_SECONDS)
            if not self._tests_image:
                await shell.must("rm -rf /tests", COPY_SECONDS)
                await _upload(shell, self._top / "tests", "/tests")
            if sabotage:
                for name, text in (await asyncio.to_thread(self._failing_tests)).items():
                    await shell.box.write(f"/tests/{name}", text)
            script = f"{self._test_setup}chmod +x /tests/test.sh; /tests/test.sh"
            result = await shell.run(script, self.test_seconds)
            rewards = {} if result.limit else await _rewards(shell.box)
            skipped = sabotage and (await shell.run(f"[ -e {SKIP_MARK} ]", COPY_SECONDS)).ok
        reward = rewards.get("reward", fmean(rewards.values())) if rewards else None
        parts = {name: value for name, value in rewards.items() if name != "reward"}
        return Verdict(reward, log_of(result), parts, skipped)

    async def _restore_artifacts(self, shell: TaskShell, archive: bytes) -> None:
        """The agent's own tar has packed them, so only the paths that were asked for are taken."""
        moving = 'rm -rf "$p"; mkdir -p "${p%/*}/"; mv "$new$p" "$p"'
        each = f'for p in {self._artifacts}; do if [ -e "$new$p" ]; then {moving}; fi; done'
        await shell.must(f"new=$(mktemp -d); tar -x -C $new; {each}", COPY_SECONDS, archive)

    def _failing_tests(self) -> Mapping[str, str]:
        """Python's tests with a failing line in each; or with none, a script that gives 0."""
        tests, files = self._top / "tests", {}
        with suppress(FileNotFoundError):
            if re.search(b"pytest|unittest", (tests / "test.sh").read_bytes()):
                for path in tests.rglob("*.py"):
                    if text := failing_last(path.read_bytes(), SKIP_MARK):
                        files[path.relative_to(tests).as_posix()] = text
        return files or {"test.sh": FAILING_SCRIPT}


class Harbor(ContainerEnv):
    """Harbor or Terminal-Bench task folders, each in its own image. Needs a sandbox."""

    requires = ("prompt", "folder")

    def __init__(self, *arguments: Any, build: bool = False, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.build = build

    def validate(self, tasks: Sequence[Task]) -> None:
        files = self.agent_files and self.agent_files.resolve()
        if files and any(Path(task["folder"]).is_relative_to(files) for task in tasks):
            raise ValueError("env.agent_files holds the tasks, so the agent would see their tests")
        super().validate(tasks)

    def container_task(self, task: Task) -> HarborTask:
        return HarborTask(Path(task["folder"]), str(task.prompt), self.build)


def _read_config(top: Path) -> _TaskToml:
    try:
        return _TaskToml.model_validate(tomllib.loads((top / CONFIG).read_text("utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise ValueError(f"in {top / CONFIG}, {key}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{top / CONFIG} cannot be read: {error}") from None


def _refuse_unsupported(top: Path, config: _TaskToml) -> None:
    environment = config.environment
    needs = {
        "Docker Compose": any(top.glob("*/docker-compose.y*ml")),
        "Windows": environment.os.lower() != "linux",
        "a GPU": environment.gpus,
        "MCP servers": environment.mcp_servers,
        "a service that starts with its container": environment.healthcheck,
        "an agent that is not root": config.agent.user not in (None, "root", 0, "0"),
        "commands that collect its state": config.verifier.collect,
    }
    for what, is_needed in needs.items():
        if is_needed:
            raise ValueError(f"it needs {what}, which is not supported")


def _image(folder: Path, prebuilt: str | None, build: bool) -> str | None:
    if (folder / "Dockerfile").is_file() and (build or not prebuilt):
        return str(folder)
    return prebuilt and f"docker://{prebuilt}"


def _absolute(path: str) -> str:
    """As a word of bash."""
    return ("" if path.startswith("/") else '"$PWD"/') + shlex.quote(normpath(path))


def _megabytes(size: str | None) -> int | None:
    return int(float(size[:-1]) * UNITS_MB[size[-1].upper()]) if size else None


async def _upload(shell: TaskShell, folder: Path, target: str) -> None:
    def pack() -> bytes:
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
            for path in folder.iterdir():
                tar.add(path, path.name, filter=lambda each: each.replace(uid=0, gid=0, uname=""))
        return file.getvalue()

    archive = await asyncio.to_thread(pack)
    await shell.must(f"mkdir -p {target} && tar -xo -C {target}", COPY_SECONDS, archive)


async def _rewards(box: Sandbox) -> dict[str, float]:
    """Empty unless the tests wrote finite numbers. As in Harbor, `reward.json` comes first."""
    try:
        try:
            written = json.loads(await box.read(f"{REWARDS}/reward.json"))
        except FileNotFoundError:
            written = float(await box.read(f"{REWARDS}/reward.txt"))
        named = written if isinstance(written, dict) else {"reward": written}
        rewards = {name: float(value) for name, value in named.items()}
    except (OSError, ValueError, TypeError, OverflowError, RecursionError):
        return {}
    return rewards if all(map(math.isfinite, rewards.values())) else {}
