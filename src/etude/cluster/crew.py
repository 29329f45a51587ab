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
from etude.cluster.config import LOCAL, ClusterConfig
from etude.cluster.courier import Courier
from etude.cluster.member import SILENT_SECONDS, Member, cause_of, settle
from etude.cluster.worker import Worker
from etude.core.errors import EtudeError, InputError, LearnerLost, Lost, RunError, describe
from etude.core.link import Handlers
from etude.core.network import secret

log = logging.getLogger(__name__)

START_SECONDS = 15
"""What a worker may take to start, beside `cluster.wait`."""
PEER_WORDS = ("gloo", "nccl", "connection", "timed out")
"""In the error of a rank whose peer has died."""

Load = Callable[[Member], Any]
"""Makes the call that gives a worker what it holds."""


class Crew:
    def __init__(
        self, config: ClusterConfig, wanted: Mapping[str, placement.Demand], retains_memory: bool
    ) -> None:
        self.config, self._wanted, self._retains = config, wanted, retains_memory
        self.learners: list[Member] = []
        self.samplers: list[Member] = []
        self.on_tend: list[Callable[[], None]] = []
        self.deaths = 0
        """Of samplers, since this was last cleared."""
        self._everyone: list[Member] = []
        self._noticed: set[str] = set()
        self._load_sampler: Load | None = None
        self._group: Any = None
        self._courier: Any = None
        self._ended = threading.Event()
        self._watch = threading.Thread(target=self._beat, name="etude-crew", daemon=True)

    def __enter__(self) -> Self:
        if self.config.address != LOCAL:
            here = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
            self._courier = (
                ray.remote(Courier).options(num_cpus=0, scheduling_strategy=here).remote()
            )
        self._watch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._watch.join()
        living = [member for member in self._everyone if member.about and not member.gone]
        if closing := [member.actor.close.remote() for member in living]:
            ray.wait(closing, num_returns=len(closing), timeout=6)
        for member in self._everyone:
            member.lose("was stopped")
        if self._courier:
            ray.kill(self._courier)
        if self._group:
            ray.util.remove_placement_group(self._group)

    def place(self) -> None:
        """The learner's ranks are placed all or none, and on as few nodes as may be."""
        config, demand = self.config, self._wanted["learners"]
        samplers = self._wanted["samplers"]
        choosier = len(samplers.each) > len(demand.each)  # those that are go first
        own = [self.hire("samplers", f"sampler {i}") for i in range(samplers.count * choosier)]
        self.await_places(own)
        self._group = ray.util.placement_group([demand.each] * demand.count, "PACK")
        if not self._group.wait(config.wait):
            raise self.no_room()
        own += [self.hire("samplers", f"sampler {i}") for i in range(len(own), samplers.count)]
        ranks = [
            self.hire(
                "learners",
                "a learner",
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, i),
            )
            for i in range(demand.count)
        ]
        self.await_places([*ranks, *own])
        self.learners = sorted(ranks, key=lambda member: member.about["node"])
        for rank, member in enumerate(self.learners):
            member.name = f"learner rank {rank}"
        self.samplers = self.learners[: config.sampler_count] if config.colocated else own

    def hire(
        self,
        kind: str,
        name: str,
        handlers: Handlers | None = None,
        patience: float = SILENT_SECONDS,
        **options: Any,
    ) -> Member:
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
        actor = ray.remote(Worker).options(**demand.options, **options)
        member = Member(
            name, actor.remote(environment, self._courier, retains), handlers or {}, patience
        )
        self._everyone = [*(other for other in self._everyone if not other.gone), member]
        return member

    def await_places(self, members: Sequence[Member]) -> None:
        if not (refs := [member.hello for member in members]):
            return
        ray.wait(refs, num_returns=len(refs), timeout=self.config.wait + START_SECONDS)
        if ray.wait(refs, num_returns=len(refs), timeout=0)[1]:
            raise self.no_room()
        for member, about in zip(members, self.call({m: m.hello for m in members}), strict=True):
            member.about = about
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

    def call(self, calls: Mapping[Member, Any]) -> list[Any]:
        """For calls that must all succeed. The results are in their order."""
        results = settle(calls, together=True)
        for member, result in results.items():
            if isinstance(result, Exception):
                raise self.explained(member, result)
        return [results[member] for member in calls]

    def explained(self, member: Member, error: Exception) -> Exception:
        from torch import OutOfMemoryError

        if isinstance(error, Lost):
            return LearnerLost(f"{error}.")
        if isinstance(error, InputError | RunError | OutOfMemoryError | OSError) and not isinstance(
            error, ConnectionError
        ):
            return error
        said = describe(error).strip().splitlines()[0]
        if len(self.learners) > 1 and any(word in said.lower() for word in PEER_WORDS):
            time.sleep(2)  # for the watch to find which one it was
            gone = next((other.gone for other in self.learners if other.gone), None)
            return LearnerLost(f"{gone}." if gone else f"{member.name} lost a peer ({said:.200}).")
        return RunError(f"{member.name} failed: {said}")

    def roll(self) -> list[dict[str, Any]]:
        living = (member for member in self._everyone if member.about and not member.gone)
        return [{"name": m.name, "host": m.about["host"], "pid": m.about["pid"]} for m in living]

    def replace_samplers_with(self, load: Load) -> None:
        self._load_sampler = load

    def serving(self) -> list[Member]:
        """The samplers that can take weights. It waits for one, if they are all being replaced."""
        while True:
            self._replace()
            if ready := [m for m in self.samplers if not m.gone and m.loading is None]:
                return ready
            if all(not m.about and m.age > self.config.wait for m in self.samplers):
                raise self.no_room("No sampler is left. ")
            time.sleep(0.2)

    def tend(self) -> None:
        """Call it now and then, while the learner is idle."""
        self._replace()
        for tend in self.on_tend:
            tend()

    def _replace(self) -> None:
        for member in self._everyone:
            if isinstance(member.fault, EtudeError):
                raise member.fault
            if member.fault:
                member.lose(cause_of(member.fault))
        for member in self.learners:
            if member.gone:
                raise LearnerLost(f"{member.gone}.")
        for i, member in enumerate(self.samplers):
            if member.loading is not None and ray.wait([member.loading], timeout=0)[0]:
                if isinstance(error := settle({member: member.loading})[member], Exception):
                    member.lose(f"could not load its model ({describe(error)})")
                member.loading = None
            if member.gone and self._load_sampler and member not in self.learners:
                self.deaths += 1
                if self.deaths > self.config.restarts * len(self.samplers):
                    raise RunError(f"{member.gone}, and samplers keep dying (cluster.restarts).")
                log.warning(
                    "%s. It is replaced, and its replies are sampled again.",
                    member.gone.capitalize(),
                )
                self.samplers[i] = fresh = self.hire("samplers", member.name)
                fresh.loading = self._load_sampler(fresh)

    def _beat(self) -> None:
        while not self._ended.wait(1.0):
            for member in self._everyone:
                with suppress(RuntimeError):  # Ray is shutting down
                    for notice in set(member.beat()) - self._noticed:
                        self._noticed.add(notice)
                        log.warning("%s", notice)
                    if member.busy > self.config.timeout:
                        member.lose(f"was stuck for {self.config.timeout:g} s (cluster.timeout)")
