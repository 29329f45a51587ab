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

from etude.cluster.courier import Files
from etude.cluster.crew import Crew
from etude.cluster.member import SILENT_SECONDS, Member, cause_of
from etude.cluster.parcel import Parcel
from etude.cluster.worker import Worker
from etude.core import code
from etude.core.episode import Episode
from etude.core.errors import Lost
from etude.core.task import Task
from etude.envs.config import OneEnv
from etude.envs.private import task_files
from etude.envs.registry import Definition, load_environment
from etude.envs.workload import Part
from etude.model.config import DEFAULT_POLICY
from etude.rollout.away import Home, play_away
from etude.rollout.commons import Commons
from etude.rollout.stage import Stage
from etude.runs.files import to_json
from etude.sandbox.config import SandboxConfig
from etude.sandbox.pool import Sandboxes, require_isolation

log = logging.getLogger(__name__)

TRIES = 3
"""An episode may be what kills its worker. Last tries go one at a time, to spare its neighbours."""


@dataclass(frozen=True)
class Setting:
    """What a worker needs to play a run's episodes."""

    parts: Mapping[str | None, tuple[OneEnv, Definition | None]]
    roles: Mapping[str, str]
    sandbox: SandboxConfig
    in_waves: bool
    folder: Path
    files: Sequence[Path]


class EnvWorkers:
    def __init__(self, crew: Crew, setting: Setting, timeout: float) -> None:
        self._crew, self._home = crew, Home()
        self._parcel = Parcel.of(setting, "The environment")
        self._patience = max(timeout, SILENT_SECONDS)  # async code may block its worker's loop
        self._loads: Counter[Member] = Counter()
        self._members = [
            self._hire(f"environment worker {i}") for i in range(crew.config.env_workers)
        ]
        crew.await_places(self._members)
        crew.call({member: member.loading for member in self._members})
        for member in self._members:
            member.loading = None
        self._last_try = asyncio.Lock()
        self._watchers: set[asyncio.Task[None]] = set()
        crew.on_tend.append(self._tend)

    async def run(
        self, stage: Stage, task: Task, seed: int, group: list[Episode] | None = None
    ) -> list[Episode]:
        """The episode that was played, or `group` scored. One whose worker dies begins again."""
        for left in reversed(range(TRIES)):
            async with nullcontext() if left else self._last_try:
                member = await self._choose()
                self._loads[member] += 1
                try:
                    return await self._home.send(member.call, stage, task, seed, group)
                except Lost as error:
                    cause = f"it was lost {TRIES} times with its worker ({error})"
                finally:
                    self._loads[member] -= 1
        episodes = group or [
            Episode(task.id, dict.fromkeys(stage.env_class.roles), part=stage.part)
        ]
        for episode in episodes:
            episode.unscore(cause)  # no outage, since it kills each worker that plays it
        return episodes

    async def _choose(self) -> Member:
        while True:
            for i, member in enumerate(self._members):
                if member.gone:
                    log.warning(
                        "%s. It is replaced, and its episodes begin again.",
                        member.gone.capitalize(),
                    )
                    self._members[i] = fresh = self._hire(member.name)
                    self._watchers.add(watcher := asyncio.create_task(self._await_loaded(fresh)))
                    watcher.add_done_callback(self._watchers.discard)
            if ready := [member for member in self._members if member.loading is None]:
                return min(ready, key=self._loads.__getitem__)
            await asyncio.sleep(0.5)

    async def _await_loaded(self, member: Member) -> None:
        try:
            await member.loading
            member.loading = None
        except Exception as error:
            member.fault = Lost(f"A new {member.name} {cause_of(error)}.")

    def _hire(self, name: str) -> Member:
        spread = {"scheduling_strategy": "SPREAD"}
        member = self._crew.hire("env_workers", name, self._home.handlers, self._patience, **spread)
        member.loading = member.run(_set_up, self._parcel)
        return member

    def _tend(self) -> None:
        if all(
            not member.about and member.age > self._crew.config.wait for member in self._members
        ):
            raise self._crew.no_room("No environment worker is left. ")


def _set_up(worker: Worker, parcel: Parcel) -> None:
    setting: Setting = parcel.open(worker.files)
    for path in setting.files:
        worker.files.pull(path)
    os.chdir(worker.files.place_of(setting.folder))
    private = task_files([config for config, _ in setting.parts.values()])
    sandboxes, commons, stages = Sandboxes(private, **dict(setting.sandbox)), Commons(), {}
    for name, (config, definition) in setting.parts.items():
        env = load_environment(_here(config, worker.files), definition)
        if env.declared("needs_sandbox"):
            require_isolation(setting.sandbox)
        part = Part(name, env, [], [], system_prompt=config.system_prompt)
        stages[name] = part.stage_away(sandboxes, commons, setting.in_waves)
    worker.closers += [sandboxes.close, commons.close]
    policy_of = partial(_policy_of, setting.roles)
    worker.handlers["play"] = partial(_play, stages, policy_of, worker.link.call)


async def _play(*arguments: Any) -> list[Episode]:
    episodes = await play_away(*arguments)
    for turn in (turn for episode in episodes for turn in episode.turns if turn.info):
        try:
            cloudpickle.dumps(turn.info)
        except Exception:  # it would take a whole batch of messages with it
            turn.info = json.loads(to_json(turn.info))
    return episodes


def _policy_of(roles: Mapping[str, str], role: str) -> str:
    return roles.get(role, DEFAULT_POLICY)


def _here(config: OneEnv, files: Files) -> OneEnv:
    """With the files that its keys name brought to this machine."""

    def brought(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(brought, value))
        if isinstance(value, Path):
            return files.pull(value)
        if isinstance(value, str) and (parts := code.split_name(value)) and os.path.isabs(parts[0]):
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
