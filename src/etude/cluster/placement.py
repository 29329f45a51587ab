"""What each worker asks of Ray, and whether the cluster could ever give it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError
from etude.engines.config import ClusterConfig

Resources = dict[str, float]

KIND = "accelerator_type:"
MIN_CPUS, CPUS_BESIDE_A_GPU = 0.25, 4


@dataclass(frozen=True)
class Demand:
    """How many workers of one kind a run needs, and the resources that each takes."""

    name: str
    count: int
    each: Resources

    def __str__(self) -> str:
        if not self.each:
            return f"{self.name} = {self.count} (anywhere)"
        each = f"{shown(self.each)} each" if self.count > 1 else shown(self.each)
        return f"{self.name} = {self.count} ({each})"

    @property
    def options(self) -> dict[str, Any]:
        custom = {name: value for name, value in self.each.items() if name not in ("CPU", "GPU")}
        return {
            "num_cpus": self.each.get("CPU", 0),
            "num_gpus": self.each.get("GPU", 0),
            "resources": custom,
        }


def nodes_of(ray: Any) -> dict[str, Resources]:
    """By address, and by id too where nodes share one."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = Counter(node["NodeManagerAddress"] for node in nodes)
    resources = {}
    for node in nodes:
        name = node["NodeManagerAddress"]
        if counts[name] > 1:
            name += f" ({node['NodeID'][:6]})"
        resources[name] = node["Resources"]
    return resources


def shown(resources: Mapping[str, float]) -> str:
    hidden = ("node:", "memory", "object_store_memory", "bundle_group")
    names = sorted((name for name in resources if not name.startswith(hidden)), key=str.islower)
    return ", ".join(
        name.removeprefix(KIND) if name.startswith(KIND) else f"{resources[name]:g} {name}"
        for name in names
    )


def listed(nodes: Mapping[str, Resources]) -> str:
    return "; ".join(
        f"{name} has {shown(resources) or 'nothing'}" for name, resources in nodes.items()
    )


def demands(
    config: ClusterConfig,
    nodes: Mapping[str, Resources],
    device: str,
    samplers: int,
    sampler_gpus: int,
) -> dict[str, Demand]:
    """`samplers` are those that need workers of their own."""
    has_gpus = any(node.get("GPU") for node in nodes.values()) or config.autoscales
    wants_gpus = device.startswith("cuda") or config.learner_gpu or config.sampler_gpu
    gpus = bool(wants_gpus or (device == "auto" and has_gpus))
    cpus = config.cpus or _even_share(
        [node.get("CPU", 0) for node in nodes.values()], config.learners + samplers
    )
    if gpus and not config.cpus:
        cpus = min(cpus, CPUS_BESIDE_A_GPU)

    def engine(gpu_count: int, kind: str | None) -> Resources:
        resources: Resources = {"CPU": cpus}
        if gpus:
            resources["GPU"] = gpu_count
        if kind:
            resources[KIND + kind] = 0.001
        return resources

    wanted = {
        "learners": (config.learners, engine(1, config.learner_gpu)),
        "samplers": (samplers, engine(sampler_gpus, config.sampler_gpu)),
        "env_workers": (config.env_workers, {}),
    }
    extra = {str(kind): resources for kind, resources in config.resources.items()}
    return {k: Demand(k, count, each | extra.get(k, {})) for k, (count, each) in wanted.items()}


def check_fit(wanted: Sequence[Demand], nodes: Mapping[str, Resources]) -> None:
    """Refuse demands that no packing meets. The most specific go first, to the fullest node."""
    free = [dict(node) for node in nodes.values()]
    for demand in sorted(wanted, key=lambda d: (-len(d.each), -d.each.get("GPU", 0))):
        for _ in range(demand.count):
            fitting = [
                n for n in free if all(n.get(k, 0) + 1e-9 >= v for k, v in demand.each.items())
            ]
            if not fitting:
                asked = " and ".join(str(d) for d in wanted if d.count)
                raise InputError(
                    f"The cluster can never hold {asked}: {listed(nodes)}. Ask for less under "
                    "[cluster], or add nodes."
                )
            node = min(fitting, key=lambda n: (len(n), n.get("GPU", 0)))
            node.update({name: node[name] - value for name, value in demand.each.items() if value})


def _even_share(cpus: Sequence[float], workers: int) -> float:
    whole = range(int(max(cpus, default=1)), 0, -1)
    shares = [*whole, 0.5]
    return next(
        (s for s in shares if sum(math.floor(count / s) for count in cpus) >= workers), MIN_CPUS
    )
