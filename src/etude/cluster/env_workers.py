"""Environments and their sandboxes on Ray workers."""

import asyncio
import json
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ray import cloudpickle

from etude.cluster.file_sync import FileSync
from etude.cluster.group import WorkerGroup
from etude.cluster.handle import SILENT_SECONDS, WorkerHandle, cause_of
from etude.cluster.pickled_code import PickledCode
from etude.cluster.worker import RayWorker
from etude.core.episode import Episode
from etude.core.errors import WorkerDied
from etude.core.task import Task
from etude.envs.config import OneEnv
from etude.envs.private import task_files
from etude.envs.registry import Definition, load_environment
from etude.envs.workload import EnvPart
from etude.model.config import DEFAULT_POLICY
from etude.rollout.context import RolloutContext
from etude.rollout.remote import PolicyServer, play_remote
from etude.rollout.resources import SharedResources
from etude.sandbox.config import SandboxConfig
from etude.sandbox.pool import Sandboxes, require_isolation
from etude.system import user_code
from etude.system.files import to_json

log = logging.getLogger(__name__)

TRIES = 3
"""An episode may be what kills its worker. Last tries go one at a time, to spare its neighbours."""


@dataclass(frozen=True)
class Setting:
    """What a worker needs to play a run's episodes."""

    parts: Mapping[str | None, tuple[OneEnv, Definition | None]]
    roles: Mapping[str, str]
    sandbox: SandboxConfig
    lockstep: bool
    folder: Path
    files: Sequence[Path]


class EnvWorkers:
    def __init__(self, workers: WorkerGroup, setting: Setting, timeout: float) -> None:
        self._workers, self._policy_server = workers, PolicyServer()
        self._pickled = PickledCode.of(setting, "The environment")
        self._patience = max(timeout, SILENT_SECONDS)  # async code may block its worker's loop
        self._loads: Counter[WorkerHandle] = Counter()
        self._handles = [
            self._spawn(f"environment worker {i}") for i in range(workers.config.env_workers)
        ]
        workers.await_places(self._handles)
        workers.call({handle: handle.loading for handle in self._handles})
        for handle in self._handles:
            handle.loading = None
        self._last_try = asyncio.Lock()
        self._watchers: set[asyncio.Task[None]] = set()
        workers.health_checks.append(self._check_health)

    async def run(
        self, ctx: RolloutContext, task: Task, seed: int, group: list[Episode] | None = None
    ) -> list[Episode]:
        """The episode that was played, or `group` scored. One whose worker dies begins again."""
        for left in reversed(range(TRIES)):
            async with nullcontext() if left else self._last_try:
                handle = await self._choose()
                self._loads[handle] += 1
                try:
                    return await self._policy_server.send(handle.call, ctx, task, seed, group)
                except WorkerDied as error:
                    cause = f"it was lost {TRIES} times with its worker ({error})"
                finally:
                    self._loads[handle] -= 1
        episodes = group or [Episode(task.id, dict.fromkeys(ctx.env_class.roles), part=ctx.part)]
        for episode in episodes:
            episode.unscore(cause)  # no outage, since it kills each worker that plays it
        return episodes

    async def _choose(self) -> WorkerHandle:
        while True:
            for i, handle in enumerate(self._handles):
                if handle.gone:
                    log.warning(
                        "%s. It is replaced, and its episodes begin again.",
                        handle.gone.capitalize(),
                    )
                    self._handles[i] = fresh = self._spawn(handle.name)
                    self._watchers.add(watcher := asyncio.create_task(self._await_loaded(fresh)))
                    watcher.add_done_callback(self._watchers.discard)
            if ready := [handle for handle in self._handles if handle.loading is None]:
                return min(ready, key=self._loads.__getitem__)
            await asyncio.sleep(0.5)

    async def _await_loaded(self, handle: WorkerHandle) -> None:
        try:
            await handle.loading
            handle.loading = None
        except Exception as error:
            handle.fault = WorkerDied(f"A new {handle.name} {cause_of(error)}.")

    def _spawn(self, name: str) -> WorkerHandle:
        spread = {"scheduling_strategy": "SPREAD"}
        handle = self._workers.spawn(
            "env_workers", name, self._policy_server.handlers, self._patience, **spread
        )
        handle.loading = handle.run(_set_up, self._pickled)
        return handle

    def _check_health(self) -> None:
        if all(
            not handle.about and handle.age > self._workers.config.wait for handle in self._handles
        ):
            raise self._workers.no_room("No environment worker is left. ")


def _set_up(worker: RayWorker, pickled: PickledCode) -> None:
    setting: Setting = pickled.open(worker.files)
    for path in setting.files:
        worker.files.pull(path)
    os.chdir(worker.files.place_of(setting.folder))
    private = task_files([config for config, _ in setting.parts.values()])
    sandboxes, resources, contexts = (
        Sandboxes(private, **dict(setting.sandbox)),
        SharedResources(),
        {},
    )
    for name, (config, definition) in setting.parts.items():
        env = load_environment(_here(config, worker.files), definition)
        if env.declared("needs_sandbox"):
            require_isolation(setting.sandbox)
        part = EnvPart(name, env, [], [], system_prompt=config.system_prompt)
        contexts[name] = part.remote_context(sandboxes, resources, setting.lockstep)
    worker.closers += [sandboxes.close, resources.close]
    policy_of = partial(_policy_of, setting.roles)
    worker.handlers["play"] = partial(_play, contexts, policy_of, worker.link.call)


async def _play(*arguments: Any) -> list[Episode]:
    episodes = await play_remote(*arguments)
    for turn in (turn for episode in episodes for turn in episode.turns if turn.info):
        try:
            cloudpickle.dumps(turn.info)
        except Exception:  # it would take a whole batch of messages with it
            turn.info = json.loads(to_json(turn.info))
    return episodes


def _policy_of(roles: Mapping[str, str], role: str) -> str:
    return roles.get(role, DEFAULT_POLICY)


def _here(config: OneEnv, files: FileSync) -> OneEnv:
    """With the files that its keys name brought to this machine."""

    def brought(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(brought, value))
        if isinstance(value, Path):
            return files.pull(value)
        if (
            isinstance(value, str)
            and (parts := user_code.split_name(value))
            and os.path.isabs(parts[0])
        ):
            files.pull(Path(parts[0]))  # even if git ignores it
            folder = Path(parts[0]).parent
            return str(files.pull(folder, code=True)) + value.removeprefix(str(folder))
        return value

    servers = {
        name: server.model_copy(update={"cwd": str(files.pull(Path(server.cwd), code=True))})
        if server.cwd
        else server
        for name, server in config.mcp.items()
    }
    own = {key: brought(value) for key, value in (config.model_extra or {}).items()}
    skills = config.skills
    places = {k: getattr(skills, k) for k in ("library", "embedding")}
    pulled = {k: str(files.pull(Path(v))) for k, v in places.items() if v and os.path.isabs(v)}
    return config.model_copy(
        update=own | {"mcp": servers, "skills": skills.model_copy(update=pulled)}
    )
