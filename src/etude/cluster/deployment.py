"""A run's engines and rollout workers on Ray. Importing this needs neither torch nor Ray."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.cluster import placement
from etude.cluster.connection import connected
from etude.engines.config import LOCAL, ClusterConfig
from etude.engines.deployment import Deployment
from etude.workers.pool import WorkerPool
from etude.workers.worker import WorkerSpec

if TYPE_CHECKING:
    from etude.cluster.group import WorkerGroup
    from etude.engines.local import PolicyEngines
    from etude.engines.spec import EngineSpec


class RayDeployment(Deployment):
    """Making one joins the cluster until `stack` ends, and refuses what it can never hold."""

    def __init__(
        self,
        config: ClusterConfig,
        stack: ExitStack,
        run_folder: Path | None,
        *,
        device: str,
        samplers: int,
        sampler_gpus: int,
        group_size: int,
        retains_memory: bool,
    ) -> None:
        """`samplers` counts those that need workers of their own."""
        super().__init__(run_folder)
        assert config.address
        self._config = config
        self._group_size = group_size
        self._retains_memory = retains_memory
        self._workers: WorkerGroup | None = None
        self.nodes = placement.nodes_of(stack.enter_context(connected(config.address)))
        self.demands = placement.demands(config, self.nodes, device, samplers, sampler_gpus)
        if not config.autoscales:
            placement.check_fit(list(self.demands.values()), self.nodes)
        self.is_local = config.address == LOCAL
        self.uses_gpus = "GPU" in self.demands["learners"].each

    def start_engines(
        self, specs: Mapping[str, "EngineSpec"], stack: ExitStack
    ) -> dict[str, "PolicyEngines"]:
        from etude.cluster.engines import build_engines

        if not specs:
            return {}
        scratch = self._scratch(stack)
        workers = self._worker_group(stack)
        workers.place()
        return build_engines(workers, specs, scratch, self._group_size)

    def start_workers(self, spec: WorkerSpec, count: int, stack: ExitStack) -> WorkerPool:
        from etude.cluster.rollout_workers import start_actors

        if not self._config.env_workers:
            return super().start_workers(spec, count, stack)
        return start_actors(self._worker_group(stack), spec, count)

    def check_health(self) -> None:
        if self._workers:
            self._workers.check_health()

    def list_workers(self) -> list[dict[str, Any]]:
        return self._workers.list_workers() if self._workers else []

    def _worker_group(self, stack: ExitStack) -> "WorkerGroup":
        from etude.cluster.group import WorkerGroup

        if self._workers is None:
            workers = WorkerGroup(self._config, self.demands, self._retains_memory)
            self._workers = stack.enter_context(workers)
            stack.callback(setattr, self, "_workers", None)
        return self._workers
