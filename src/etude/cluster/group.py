"""A run's workers on Ray: placing them, watching them, and replacing samplers that die.

A thread of its own takes every worker's heartbeat. The main thread calls the rest, except that the
episodes' event loop may `spawn` a rollout worker.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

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

if TYPE_CHECKING:
    from etude.cluster.rendezvous import Rendezvous

log = logging.getLogger(__name__)

START_SECONDS = 15
"""What a worker may take to start, beside `cluster.wait`."""
PEER_WORDS = ("gloo", "nccl", "connection", "timed out")
"""In the error of a rank whose peer has died. torch raises a plain RuntimeError for that."""

Load = Callable[[WorkerHandle], Any]
"""Makes the call that gives a worker what it holds."""


class WorkerGroup:
    def __init__(
        self, config: ClusterConfig, demands: Mapping[str, placement.Demand], retains_memory: bool
    ) -> None:
        self.config, self._demands, self._retains_memory = config, demands, retains_memory
        self.learners: list[WorkerHandle] = []
        self.samplers: list[WorkerHandle] = []
        self.health_checks: list[Callable[[], None]] = []
        self.sampler_deaths = 0
        """Counted since the last step."""
        self._handles: list[WorkerHandle] = []
        self._logged: set[str] = set()
        self._load_sampler: Load | None = None
        self._placement_group: Any = None
        self._file_server: Any = None
        self._ended = threading.Event()
        self._heartbeats = threading.Thread(
            target=self._run_heartbeats, name="etude-heartbeats", daemon=True
        )

    def __enter__(self) -> Self:
        if self.config.address != LOCAL:
            here = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
            self._file_server = (
                ray.remote(FileServer).options(num_cpus=0, scheduling_strategy=here).remote()
            )
        self._heartbeats.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._heartbeats.join()
        living = [handle for handle in self._handles if handle.about and not handle.gone]
        if closing := [handle.actor.close.remote() for handle in living]:
            ray.wait(closing, num_returns=len(closing), timeout=6)
        for handle in self._handles:
            handle.kill("was stopped")
        if self._file_server:
            ray.kill(self._file_server)
        if self._placement_group:
            ray.util.remove_placement_group(self._placement_group)

    def place(self) -> None:
        """Start the engines' workers. The ranks are placed all or none, on the fewest nodes."""
        config = self.config
        demand, sampler_demand = self._demands["learners"], self._demands["samplers"]

        def spawn_samplers() -> list[WorkerHandle]:
            return [self.spawn("samplers", f"sampler {i}") for i in range(sampler_demand.count)]

        # Those that ask for more kinds of resource go first.
        samplers = spawn_samplers() if len(sampler_demand.each) > len(demand.each) else []
        self.await_places(samplers)
        self._placement_group = ray.util.placement_group([demand.each] * demand.count, "PACK")
        if not self._placement_group.wait(config.wait):
            raise self.no_room()
        samplers = samplers or spawn_samplers()
        ranks = [
            self.spawn(
                "learners",
                "a learner",
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, i),
            )
            for i in range(demand.count)
        ]
        self.await_places([*ranks, *samplers])
        self.learners = sorted(ranks, key=lambda handle: handle.about["node"])
        for rank, handle in enumerate(self.learners):
            handle.name = f"learner rank {rank}"
        self.samplers = self.learners[: config.sampler_count] if config.colocated else samplers

    def spawn(
        self,
        kind: str,
        name: str,
        handlers: Handlers | None = None,
        patience: float = SILENT_SECONDS,
        **options: Any,
    ) -> WorkerHandle:
        demand = self._demands[kind]
        names = [name for name in os.environ if name.startswith(("HF_", "NCCL_"))]
        if self.config.address != LOCAL:  # a path on this machine says nothing of another
            names = [name for name in names if not os.environ[name].startswith("/")]
        elif "HOME" in os.environ:
            names.append("HOME")
        environment = {name: os.environ[name] for name in names}
        environment |= {name: secret(name, "cluster.pass_env") for name in self.config.pass_env}
        environment["OMP_NUM_THREADS"] = str(max(int(demand.each.get("CPU", 1)), 1))
        retains = self._retains_memory and kind != "env_workers"
        actor = ray.remote(RayWorker).options(**demand.options, **options)
        handle = WorkerHandle(
            name, actor.remote(environment, self._file_server, retains), handlers or {}, patience
        )
        self._handles = [*(other for other in self._handles if not other.gone), handle]
        return handle

    def await_places(self, handles: Sequence[WorkerHandle]) -> None:
        if not (refs := [handle.hello for handle in handles]):
            return
        ray.wait(refs, num_returns=len(refs), timeout=self.config.wait + START_SECONDS)
        if ray.wait(refs, num_returns=len(refs), timeout=0)[1]:
            raise self.no_room()
        for handle, about in zip(
            handles, self.call({handle: handle.hello for handle in handles}), strict=True
        ):
            handle.about = about
            if about["version"] != __version__:
                raise InputError(
                    f"{about['host']} has Etude {about['version']}, and this is {__version__}."
                )

    def no_room(self, cause: str = "") -> RunError:
        asked = " and ".join(str(demand) for demand in self._demands.values() if demand.count)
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
                raise self._explain(handle, result)
        return [results[handle] for handle in calls]

    def _explain(self, handle: WorkerHandle, error: Exception) -> Exception:
        from torch import OutOfMemoryError

        if isinstance(error, WorkerDied):
            return LearnerDied(f"{error}.")
        if isinstance(error, InputError | RunError | OutOfMemoryError | OSError) and not isinstance(
            error, ConnectionError
        ):
            return error
        message = describe(error).strip().splitlines()[0]
        if len(self.learners) > 1 and any(word in message.lower() for word in PEER_WORDS):
            time.sleep(2)  # for the heartbeats to show which one it was
            gone = next((other.gone for other in self.learners if other.gone), None)
            return LearnerDied(
                f"{gone}." if gone else f"{handle.name} lost a peer ({message:.200})."
            )
        return RunError(f"{handle.name} failed: {message}")

    def open_rendezvous(self, handles: Sequence[WorkerHandle]) -> "Rendezvous":
        """For a process group of these workers, in the order of their ranks."""
        first = handles[0]
        one_node = all(handle.about.get("node") == first.about["node"] for handle in handles)
        opening = first.run(_open_rendezvous, len(handles), first.about["host"], one_node)
        meeting: Rendezvous = self.call({first: opening})[0]
        return meeting

    def list_workers(self) -> list[dict[str, Any]]:
        living = (handle for handle in self._handles if handle.about and not handle.gone)
        return [
            {"name": handle.name, "host": handle.about["host"], "pid": handle.about["pid"]}
            for handle in living
        ]

    def replace_samplers_with(self, load: Load) -> None:
        self._load_sampler = load

    def serving(self) -> list[WorkerHandle]:
        """The samplers that can take weights. It waits for one, if they are all being replaced."""
        while True:
            self._replace_dead_samplers()
            if ready := [
                handle for handle in self.samplers if not handle.gone and handle.loading is None
            ]:
                return ready
            if all(not handle.about and handle.age > self.config.wait for handle in self.samplers):
                raise self.no_room("No sampler is left. ")
            time.sleep(0.2)

    def check_health(self) -> None:
        """Replace dead samplers, or raise. Call it now and then, while the learner is idle."""
        self._replace_dead_samplers()
        for check in self.health_checks:
            check()

    def _replace_dead_samplers(self) -> None:
        for handle in self._handles:
            if isinstance(handle.fault, EtudeError):
                raise handle.fault
            if handle.fault:
                handle.kill(cause_of(handle.fault))
        for handle in self.learners:
            if handle.gone:
                raise LearnerDied(f"{handle.gone}.")
        for i, handle in enumerate(self.samplers):
            if handle.loading is not None and ray.wait([handle.loading], timeout=0)[0]:
                if isinstance(error := gather_results({handle: handle.loading})[handle], Exception):
                    handle.kill(f"could not load its model ({describe(error)})")
                handle.loading = None
            if handle.gone and self._load_sampler and handle not in self.learners:
                self.sampler_deaths += 1
                if self.sampler_deaths > self.config.restarts * len(self.samplers):
                    raise RunError(f"{handle.gone}, and samplers keep dying (cluster.restarts).")
                log.warning(
                    "%s. It is replaced, and its replies are sampled again.",
                    handle.gone.capitalize(),
                )
                self.samplers[i] = fresh = self.spawn("samplers", handle.name)
                fresh.loading = self._load_sampler(fresh)

    def _run_heartbeats(self) -> None:
        while not self._ended.wait(1.0):
            for handle in self._handles:
                with suppress(RuntimeError):  # Ray is shutting down
                    for notice in set(handle.heartbeat()) - self._logged:
                        self._logged.add(notice)
                        log.warning("%s", notice)
                    if handle.busy > self.config.timeout:
                        handle.kill(f"was stuck for {self.config.timeout:g} s (cluster.timeout)")


def _open_rendezvous(worker: RayWorker, size: int, host: str, one_node: bool) -> "Rendezvous":
    from etude.cluster.rendezvous import Rendezvous

    return Rendezvous.create(size, host, one_node)
