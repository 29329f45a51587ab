"""Where a run's engines and environments are: in this process, or on a cluster."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.cluster import placement
from etude.cluster.connection import connected
from etude.engines.config import LOCAL
from etude.envs.workload import Workload
from etude.rollout.context import RemoteRunner
from etude.system import files
from etude.training.config import Recipe

if TYPE_CHECKING:
    from etude.cluster.deploy import Deployed
    from etude.cluster.group import WorkerGroup
    from etude.engines.spec import EngineSpec


class Deployment:
    """Making one joins the cluster, and refuses what that can never hold. `stack` leaves it."""

    def __init__(
        self,
        recipe: Recipe,
        stack: ExitStack,
        run: Path | None = None,
        remote_runner: RemoteRunner | None = None,
    ) -> None:
        self._recipe, self._run, self._remote_runner = recipe, run, remote_runner
        self._workers: WorkerGroup | None = None
        self.ray: Any = None
        if (config := recipe.cluster).address:
            self.ray = stack.enter_context(connected(config.address))
            self.nodes = placement.nodes_of(self.ray)
            samplers = 0 if config.colocated or recipe.algorithm.is_sft else config.sampler_count
            gpus = 0 if recipe.sampler.base_url else recipe.sampler.gpus
            self.wanted = placement.demands(config, self.nodes, recipe.model.device, samplers, gpus)
            if not config.autoscales:
                placement.check_fit(list(self.wanted.values()), self.nodes)

    @property
    def uses_gpus(self) -> bool | None:
        """None if that is for this process to find out."""
        return "GPU" in self.wanted["learners"].each if self.ray else None

    @property
    def is_here(self) -> bool:
        return self._recipe.cluster.address in (None, LOCAL)

    def deploy(self, specs: Mapping[str, "EngineSpec"], stack: ExitStack) -> dict[str, "Deployed"]:
        from etude.cluster.deploy import deploy_here, deploy_on

        scratch = self._scratch(stack)
        if not self.ray or not specs:
            return deploy_here(specs, scratch, stack)
        workers = self._worker_group(stack)
        workers.place()
        return deploy_on(workers, specs, scratch, self._recipe.rollout.group_size)

    def remote_runner(self, workload: Workload, stack: ExitStack) -> RemoteRunner | None:
        recipe = self._recipe
        if not self.ray or not recipe.cluster.env_workers or recipe.algorithm.is_sft:
            return self._remote_runner
        from etude.cluster.env_workers import EnvWorkers, Setting

        setting = Setting(
            {part.name: part.env.origin for part in workload.parts},
            recipe.roles,
            recipe.sandbox,
            recipe.deterministic,
            Path.cwd(),
            list(map(Path, recipe.cluster.files)),
        )
        return EnvWorkers(self._worker_group(stack), setting, recipe.rollout.timeout).run

    @property
    def check_health(self) -> Callable[[], None]:
        return self._workers.check_health if self._workers else lambda: None

    def workers(self) -> list[dict[str, Any]]:
        return self._workers.list_workers() if self._workers else []

    def _worker_group(self, stack: ExitStack) -> "WorkerGroup":
        from etude.cluster.group import WorkerGroup

        if self._workers is None:
            retains = not self._recipe.learner.activation_offload
            self._workers = stack.enter_context(
                WorkerGroup(self._recipe.cluster, self.wanted, retains)
            )
            stack.callback(setattr, self, "_crew", None)
        return self._workers

    def _scratch(self, stack: ExitStack) -> Path:
        """For weights on their way to samplers. A run's folder is likeliest to be shared."""
        if self._run is None:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-")))
        folder = self._run.absolute() / f".transfer{files.PARTIAL_SUFFIX}"
        stack.callback(files.delete, folder)
        return folder
