"""Where a run's engines and environments are: in this process, or on a cluster."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.cluster import placement
from etude.cluster.config import LOCAL
from etude.cluster.connection import connected
from etude.envs.workload import Workload
from etude.rollout.stage import Venue
from etude.runs import files
from etude.training.config import Recipe

if TYPE_CHECKING:
    from etude.cluster.blueprint import Blueprint
    from etude.cluster.crew import Crew
    from etude.cluster.deploy import Deployed


class Site:
    """Making one joins the cluster, and refuses what that can never hold. `stack` leaves it."""

    def __init__(
        self, recipe: Recipe, stack: ExitStack, run: Path | None = None, venue: Venue | None = None
    ) -> None:
        self._recipe, self._run, self._venue = recipe, run, venue
        self._crew: Crew | None = None
        self.ray: Any = None
        if (config := recipe.cluster).address:
            self.ray = stack.enter_context(connected(config.address))
            self.nodes = placement.nodes_of(self.ray)
            samplers = 0 if config.colocated or recipe.algorithm.imitates else config.sampler_count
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

    def deploy(
        self, blueprints: Mapping[str, "Blueprint"], stack: ExitStack
    ) -> dict[str, "Deployed"]:
        from etude.cluster.deploy import deploy_here, deploy_on

        scratch = self._scratch(stack)
        if not self.ray or not blueprints:
            return deploy_here(blueprints, scratch, stack)
        crew = self._hired(stack)
        crew.place()
        return deploy_on(crew, blueprints, scratch, self._recipe.rollout.group_size)

    def venue(self, workload: Workload, stack: ExitStack) -> Venue | None:
        recipe = self._recipe
        if not self.ray or not recipe.cluster.env_workers or recipe.algorithm.imitates:
            return self._venue
        from etude.cluster.envs import EnvWorkers, Setting

        setting = Setting(
            {part.name: part.env.origin for part in workload.parts},
            recipe.roles,
            recipe.sandbox,
            recipe.deterministic,
            Path.cwd(),
            list(map(Path, recipe.cluster.files)),
        )
        return EnvWorkers(self._hired(stack), setting, recipe.rollout.timeout).run

    @property
    def tend(self) -> Callable[[], None]:
        return self._crew.tend if self._crew else lambda: None

    def workers(self) -> list[dict[str, Any]]:
        return self._crew.roll() if self._crew else []

    def _hired(self, stack: ExitStack) -> "Crew":
        from etude.cluster.crew import Crew

        if self._crew is None:
            retains = not self._recipe.learner.activation_offload
            self._crew = stack.enter_context(Crew(self._recipe.cluster, self.wanted, retains))
            stack.callback(setattr, self, "_crew", None)
        return self._crew

    def _scratch(self, stack: ExitStack) -> Path:
        """For weights on their way to samplers. A run's folder is likeliest to be shared."""
        if self._run is None:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-")))
        folder = self._run.absolute() / f".transfer{files.ASIDE}"
        stack.callback(files.delete, folder)
        return folder
