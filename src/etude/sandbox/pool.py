"""Where sandboxes come from: some kept warm, workspaces prepared once, and one queue."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from etude.core.errors import InputError, SandboxError
from etude.core.settings import explain
from etude.sandbox import engine, pods
from etude.sandbox.box import Sandbox
from etude.sandbox.config import SandboxConfig
from etude.sandbox.images import UnpackedImage, unpacked
from etude.sandbox.process import SupervisorProcess
from etude.sandbox.snapshot import Snapshot, outage_if_full
from etude.sandbox.system import ContainerSpec, System, find_system
from etude.system.http import allow_many_descriptors
from etude.system.threads import cores, run_apart

KEPT_SNAPSHOTS = 32
IMAGES_AT_ONCE = 4
CALLS_ON_A_CLUSTER = 256

T = TypeVar("T")
Prepare = Callable[[Sandbox], Awaitable[object]]
Waiting = Callable[[bool], None]
"""Told when a caller begins and ends a wait that is not its own doing."""


class Sandboxes:
    """A pool of sandboxes, with the keys of `[sandbox]`. Use it on one event loop; close it."""

    def __init__(self, private: Sequence[Path] = (), **settings: Any) -> None:
        """`private` files and folders stay hidden even if they lie inside the system."""
        self._config = _checked(settings)
        self.settings: Mapping[str, Any] = dict(self._config)
        self._private = private
        usual = CALLS_ON_A_CLUSTER if self._config.backend == "kubernetes" else cores()
        self._slots = asyncio.Semaphore(self._config.concurrency or usual)
        self._waiting = 0
        self._systems: dict[str | None, System] = {}
        self._images: dict[Hashable, asyncio.Task[Any]] = {}
        self._image_slots = asyncio.Semaphore(IMAGES_AT_ONCE)
        self._warm: deque[asyncio.Task[SupervisorProcess]] = deque()
        self._open: set[SupervisorProcess] = set()
        self._snapshots: OrderedDict[Hashable, asyncio.Task[Snapshot]] = OrderedDict()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(
        self,
        workspace: Snapshot | None = None,
        *,
        prepare: Prepare | None = None,
        key: Hashable = None,
        at_least: Mapping[str, float] | None = None,
        waiting: Waiting = lambda _: None,
        **settings: Any,
    ) -> Sandbox:
        """A new sandbox. `settings` override the pool's own, such as `system` or `memory_mb`.

        `prepare` is run once for each `key`, and every sandbox with that key begins from the files
        that it left. The limits in `at_least` raise the pool's, and never lower them.
        """
        for name, least in (at_least or {}).items():
            settings.setdefault(name, max(least, getattr(self._config, name, least)))
        config = _checked(dict(self._config) | settings) if settings else self._config
        waiting(True)
        try:
            if prepare is not None:
                workspace = await self._prepared(workspace, prepare, key, settings)
            if workspace is None and config == self._config:
                process = await self._take_warm()
            else:
                process = await self._start(config, workspace)
        finally:
            waiting(False)
        return Sandbox(process, config, partial(self._slot, waiting))

    async def fetch(self, image: str) -> UnpackedImage | str:
        """Pull or build an image ahead of need. All who ask for it share the one attempt."""
        if self._config.in_containers:
            return await self._container_image(self._config, image)
        return await self._once(unpacked, image)

    async def close(self) -> None:
        tasks: list[asyncio.Task[Any]] = [*self._warm, *self._snapshots.values()]
        tasks += self._images.values()
        self._images.clear()
        self._warm.clear()
        self._snapshots.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(process.close() for process in self._open))
        self._open.clear()

    @asynccontextmanager
    async def _slot(self, waiting: Waiting = lambda _: None) -> AsyncIterator[None]:
        if self._slots.locked() and self._waiting >= self._config.queue:
            raise SandboxError(f"over {self._config.queue} calls were waiting (sandbox.queue)")
        self._waiting += 1
        waiting(True)
        try:
            await self._slots.acquire()
        finally:
            self._waiting -= 1
            waiting(False)
        try:
            yield
        finally:
            self._slots.release()

    async def _once(self, make: Callable[..., Coroutine[Any, Any, T]], *arguments: Hashable) -> T:
        """Work on images, which is done once unless it fails, and only a few at a time."""

        async def attempt() -> T:
            async with self._image_slots:
                return await make(*arguments)

        key = make, arguments
        if _must_start(self._images.get(key)):
            self._images[key] = asyncio.create_task(attempt())
        made: T = await asyncio.shield(self._images[key])
        return made

    async def _container_image(self, config: SandboxConfig, name: str) -> str:
        if config.backend == "kubernetes":
            return await self._once(pods.publish, name, config.registry)
        return await self._once(engine.fetch, config.backend, name)

    async def _container(self, config: SandboxConfig) -> ContainerSpec:
        python = await self._container_image(config, config.python_image)
        image = await self._container_image(config, config.image) if config.image else python
        if config.backend == "kubernetes":
            await self._once(asyncio.to_thread, pods.connection)
            return ContainerSpec(image, python, config.runtime)
        volume, runtime = await self._once(engine.set_up, config.backend, python, config.runtime)
        return ContainerSpec(image, volume, runtime)

    async def _start(self, config: SandboxConfig, workspace: Snapshot | None) -> SupervisorProcess:
        if config.system not in self._systems:
            self._systems[config.system] = find_system(config.system, self._private)
            allow_many_descriptors()
        system = self._systems[config.system]
        if workspace and workspace.is_layer and not config.image:
            raise InputError("A snapshot of an image's sandbox can only be opened with an image.")
        if config.in_containers:
            system = replace(system, container=await self._container(config))
        elif config.image:
            image = await self._once(unpacked, config.image)
            system = replace(system, image=image)
            if workspace:
                workspace.require_fits(image.root)
        async with self._slot():
            process = await SupervisorProcess.start(config, system, workspace)
        self._open = {process, *(other for other in self._open if not other.closed)}
        return process

    async def _take_warm(self) -> SupervisorProcess:
        """A supervisor that is ready, or else a new one. None is ever used twice."""
        while len(self._warm) <= self._config.warm:
            self._warm.append(asyncio.create_task(self._start(self._config, None)))
        return await self._warm.popleft()

    async def _prepared(
        self, base: Snapshot | None, prepare: Prepare, key: Hashable, settings: dict[str, Any]
    ) -> Snapshot:
        """The snapshot that `prepare` leaves, made once for each key."""

        async def make() -> Snapshot:
            async with await self.open(base, **settings) as box:
                await prepare(box)
                with outage_if_full():
                    return await box.snapshot()

        if key is None:
            raise InputError("A sandbox's `prepare` needs a `key`, such as the task's id.")
        key = getattr(prepare, "__qualname__", ""), key, repr(settings)
        if _must_start(self._snapshots.get(key)):
            self._snapshots[key] = asyncio.create_task(make())
        task = self._snapshots[key]
        self._snapshots.move_to_end(key)
        used = {id(process.snapshot) for process in self._open if not process.closed}
        done = [(k, t) for k, t in self._snapshots.items() if t.done()]
        for old, made in done[:-KEPT_SNAPSHOTS]:
            if made.cancelled() or made.exception() or id(made.result()) not in used:
                del self._snapshots[old]
        return await asyncio.shield(task)


def _must_start(task: asyncio.Task[Any] | None) -> bool:
    """Whether there is no attempt, or it has failed."""
    return task is None or (task.done() and (task.cancelled() or task.exception() is not None))


def find_fault(config: SandboxConfig) -> str | None:
    """Why this machine cannot run code under these settings, or None."""

    async def trial() -> str | None:
        async with Sandboxes((), **dict(config) | {"warm": 0}) as pool:
            box = await pool.open()
            if config.image:  # which need have no program in particular
                return None
            result = await box.python("print(6 * 7)", seconds=60)
            return None if result.stdout == "42\n" else f"a trial gave {result.text()!r}"

    try:
        return run_apart(trial())
    except SandboxError as error:
        return str(error)


def require_isolation(config: SandboxConfig) -> None:
    if fault := find_fault(config):
        if config.image:
            raise InputError(f"sandbox.image: {fault}.")
        if config.in_containers:
            raise InputError(f"sandbox.backend = {config.backend!r}: {fault}.")
        raise InputError(
            f"This environment runs code that the model writes, and there is no sandbox for it: "
            f"{fault}. A container must allow user namespaces. To run that code with all of your "
            "rights instead, set sandbox.backend = 'unisolated'."
        )


def _checked(settings: dict[str, Any]) -> SandboxConfig:
    try:
        return SandboxConfig.model_validate(settings)
    except ValidationError as error:
        known = dict.fromkeys(SandboxConfig.model_fields)
        raise InputError(explain(error, known, "sandbox.")) from None
