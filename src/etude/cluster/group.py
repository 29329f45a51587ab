"""A run's workers on Ray: placing them, watching them, and replacing those that can be."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from etude._version import __version__
from etude.cluster import placement
from etude.cluster.file_sync import FileServer
from etude.cluster.handle import SILENT_SECONDS, WorkerHandle, cause_of, gather_results
from etude.cluster.worker import RayWorker
from etude.core.errors import EtudeError, InputError, LearnerDied, RunError, WorkerDied, describe
from etude.engines.config import LOCAL, ClusterConfig
from etude.system.http import secret
from etude.system.rpc import Handlers

log = logging.getLogger(__name__)

START_SECONDS = 15
"""What a worker may take to start, beside `cluster.wait`."""
PEER_WORDS = ("gloo", "nccl", "connection", "timed out")
"""In the error of a rank whose peer has died."""

Load = Callable[[WorkerHandle], Any]
"""Makes the call that gives a worker what it holds."""


class WorkerGroup:
    def __init__(
        self, config: ClusterConfig, wanted: Mapping[str, placement.Demand], retains_memory: bool
    ) -> None:
        self.config, self._wanted, self._retains = config, wanted, retains_memory
        self.learners: list[WorkerHandle] = []
        self.samplers: list[WorkerHandle] = []
        self.health_checks: list[Callable[[], None]] = []
        self.deaths = 0
        """Of samplers, since this was last cleared."""
        self._everyone: list[WorkerHandle] = []
        self._noticed: set[str] = set()
        self._load_sampler: Load | None = None
        self._group: Any = None
        self._file_server: Any = None
        self._ended = threading.Event()
        self._watch = threading.Thread(target=self._beat, name="etude-crew", daemon=True)

    def __enter__(self) -> Self:
        if self.config.address != LOCAL:
            here = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
            self._file_server = (
                ray.remote(FileServer).options(num_cpus=0, scheduling_strategy=here).remote()
            )
        self._watch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._watch.join()
        living = [handle for handle in self._everyone if handle.about and not handle.gone]
        if closing := [handle.actor.close.remote() for handle in living]:
            ray.wait(closing, num_returns=len(closing), timeout=6)
        for handle in self._everyone:
            handle.lose("was stopped")
        if self._file_server:
            ray.kill(self._file_server)
        if self._group:
            ray.util.remove_placement_group(self._group)

    def place(self) -> None:
        """The learner's ranks are placed all or none, and on as few nodes as may be."""
        config, demand = self.config, self._wanted["learners"]
        samplers = self._wanted["samplers"]
        choosier = len(samplers.each) > len(demand.each)  # those that are go first
        own = [self.spawn("samplers", f"sampler {i}") for i in range(samplers.count * choosier)]
        self.await_places(own)
        self._group = ray.util.placement_group([demand.each] * demand.count, "PACK")
        if not self._group.wait(config.wait):
            raise self.no_room()
        own += [self.spawn("samplers", f"sampler {i}") for i in range(len(own), samplers.count)]
        ranks = [
            self.spawn(
                "learners",
                "a learner",
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, i),
            )
            for i in range(demand.count)
        ]
        self.await_places([*ranks, *own])
        self.learners = sorted(ranks, key=lambda handle: handle.about["node"])
        for rank, handle in enumerate(self.learners):
            handle.name = f"learner rank {rank}"
        self.samplers = self.learners[: config.sampler_count] if config.colocated else own

    def spawn(
        self,
        kind: str,
        name: str,
        handlers: Handlers | None = None,
        patience: float = SILENT_SECONDS,
        **options: Any,
    ) -> WorkerHandle:
        demand = self._wanted[kind]
        names = [name for name in os.environ if name.startswith(("HF_", "NCCL_"))]
        if self.config.address != LOCAL:  # a path on this machine says nothing of another
            names = [name for name in names if not os.environ[name].startswith("/")]
        elif "HOME" in os.environ:
            names.append("HOME")
        environment = {name: os.environ[name] for name in names}
        environment |= {name: secret(name, "cluster.pass_env") for name in self.config.pass_env}
        environment["OMP_NUM_THREADS"] = str(max(int(demand.each.get("CPU", 1)), 1))
        retains = self._retains and kind != "env_workers"
        actor = ray.remote(RayWorker).options(**demand.options, **options)
        handle = WorkerHandle(
            name, actor.remote(environment, self._file_server, retains), handlers or {}, patience
        )
        self._everyone = [*(other for other in self._everyone if not other.gone), handle]
        return handle

    def await_places(self, handles: Sequence[WorkerHandle]) -> None:
        if not (refs := [handle.hello for handle in handles]):
            return
        ray.wait(refs, num_returns=len(refs), timeout=self.config.wait + START_SECONDS)
        if ray.wait(refs, num_returns=len(refs), timeout=0)[1]:
            raise self.no_room()
        for handle, about in zip(handles, self.call({m: m.hello for m in handles}), strict=True):
            handle.about = about
            if about["version"] != __version__:
                raise InputError(
                    f"{about['host']} has Etude {about['version']}, and this is {__version__}."
                )

    def no_room(self, cause: str = "") -> RunError:
        asked = " and ".join(str(demand) for demand in self._wanted.values() if demand.count)
        free = placement.shown(ray.available_resources()) or "nothing"
        return RunError(
            f"{cause}The cluster had no room within {self.config.wait:g} s (cluster.wait) for "
            f"{asked}. In all, {placement.listed(placement.nodes_of(ray))}, and of that {free} is "
            "free. The same command carries on."
        )

    def call(self, calls: Mapping[WorkerHandle, Any]) -> list[Any]:
        """For calls that must all succeed. The results are in their order."""
        results = gather_results(calls, together=True)
        for handle, result in results.items():
            if isinstance(result, Exception):
                raise self.explained(handle, result)
        return [results[handle] for handle in calls]

    def explained(self, handle: WorkerHandle, error: Exception) -> Exception:
        from torch import OutOfMemoryError

        if isinstance(error, WorkerDied):
            return LearnerDied(f"{error}.")
        if isinstance(error, InputError | RunError | OutOfMemoryError | OSError) and not isinstance(
            error, ConnectionError
        ):
            return error
        said = describe(error).strip().splitlines()[0]
        if len(self.learners) > 1 and any(word in said.lower() for word in PEER_WORDS):
            time.sleep(2)  # for the watch to find which one it was
            gone = next((other.gone for other in self.learners if other.gone), None)
            return LearnerDied(f"{gone}." if gone else f"{handle.name} lost a peer ({said:.200}).")
        return RunError(f"{handle.name} failed: {said}")

    def list_workers(self) -> list[dict[str, Any]]:
        living = (handle for handle in self._everyone if handle.about and not handle.gone)
        return [{"name": m.name, "host": m.about["host"], "pid": m.about["pid"]} for m in living]

    def replace_samplers_with(self, load: Load) -> None:
        self._load_sampler = load

    def serving(self) -> list[WorkerHandle]:
        """The samplers that can take weights. It waits for one, if they are all being replaced."""
        while True:
            self._replace()
            if ready := [m for m in self.samplers if not m.gone and m.loading is None]:
                return ready
            if all(not m.about and m.age > self.config.wait for m in self.samplers):
                raise self.no_room("No sampler is left. ")
            time.sleep(0.2)

    def check_health(self) -> None:
        """Call it now and then, while the learner is idle."""
        self._replace()
        for check_health in self.health_checks:
            check_health()

    def _replace(self) -> None:
        for handle in self._everyone:
            if isinstance(handle.fault, EtudeError):
                raise handle.fault
            if handle.fault:
                handle.lose(cause_of(handle.fault))
        for handle in self.learners:
            if handle.gone:
                raise LearnerDied(f"{handle.gone}.")
        for i, handle in enumerate(self.samplers):
            if handle.loading is not None and ray.wait([handle.loading], timeout=0)[0]:
                if isinstance(error := gather_results({handle: handle.loading})[handle], Exception):
                    handle.lose(f"could not load its model ({describe(error)})")
                handle.loading = None
            if handle.gone and self._load_sampler and handle not in self.learners:
                self.deaths += 1
                if self.deaths > self.config.restarts * len(self.samplers):
                    raise RunError(f"{handle.gone}, and samplers keep dying (cluster.restarts).")
                log.warning(
                    "%s. It is replaced, and its replies are sampled again.",
                    handle.gone.capitalize(),
                )
                self.samplers[i] = fresh = self.spawn("samplers", handle.name)
                fresh.loading = self._load_sampler(fresh)

    def _beat(self) -> None:
        while not self._ended.wait(1.0):
            for handle in self._everyone:
                with suppress(RuntimeError):  # Ray is shutting down
                    for notice in set(handle.beat()) - self._noticed:
                        self._noticed.add(notice)
                        log.warning("%s", notice)
                    if handle.busy > self.config.timeout:
                        handle.lose(f"was stuck for {self.config.timeout:g} s (cluster.timeout)")
