"""From blueprints to running engines, in this process or across a crew."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from etude.cluster import rendezvous
from etude.core.engines import Learner, Request, Sample, Sampler
from etude.core.errors import InputError
from etude.engines.spec import Engines, EngineSpec, ModelInfo, share_memory_of
from etude.engines.weight_sync import Recalling, Shelf
from etude.learner.mesh import Mesh, ParallelDims
from etude.model.weights import SharedWeights
from etude.optim import devices
from etude.sampler.engine import Engine
from etude.sampler.vllm.client import VllmSampler
from etude.system.files import writing

if TYPE_CHECKING:
    from etude.cluster.group import WorkerGroup
    from etude.cluster.worker import RayWorker


@dataclass
class Deployed:
    facts: ModelInfo
    learner: Learner
    sampler: Sampler
    stepped: list[Any] = field(default_factory=list)
    """Samplers that this process must step."""
    layers: list[torch.nn.Module] = field(default_factory=list)
    """Those of a learner that must share the host's threads with a sampler."""


class Idle:
    """The sampler of a policy that is only scored."""

    version = 0

    def counters(self) -> dict[str, float]:
        return {"tokens_sampler": 0}

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        raise InputError("A policy that no role is cast to was asked for a reply.")

    def update_weights(self, version: int) -> None:
        self.version = version

    def sleep(self) -> None:
        pass


def deploy_here(
    specs: Mapping[str, EngineSpec], scratch: Path, stack: ExitStack
) -> dict[str, Deployed]:
    bases = SharedWeights()
    built, deployed = [], {}
    for name, spec in specs.items():
        built.append(spec.build(True, True, bases))
        deployed[name] = _here(built[-1], scratch, stack)
    share_memory_of(built)
    return deployed


def _here(engines: Engines, scratch: Path, stack: ExitStack) -> Deployed:
    assert engines.facts
    if engines.learner is None:
        shelf, engine = Shelf(), engines.sampler
        assert isinstance(engine, Engine)
        recalling = Recalling(engines, engine, shelf)
        return Deployed(engines.facts, cast(Learner, shelf), recalling, [engine])
    own, model = engines.sampler, engines.learner.model
    layers = model.layers if model.backend.uses_threads else []
    if isinstance(own, VllmSampler):
        stack.callback(own.close)
        return Deployed(engines.facts, engines.learner, _Exporting(engines, own, scratch), [own])
    assert own is None or isinstance(own, Engine)
    return Deployed(engines.facts, engines.learner, own or Idle(), [own] * bool(own), layers)


class _Exporting:
    """vLLM beside a learner in this process, which writes its weights for it."""

    version = -1

    def __init__(self, engines: Engines, sampler: VllmSampler, root: Path) -> None:
        self._engines, self._sampler, self._root = engines, sampler, root
        self.sample, self.sleep = sampler.sample, sampler.sleep
        self._holds, self._folder = -1, root / "none"
        self._moved = {"transfer_seconds": 0.0, "transfer_bytes": 0.0}

    def counters(self) -> dict[str, float]:
        return self._sampler.counters() | self._moved

    def update_weights(self, version: int) -> None:
        learner, started, folder = self._engines.learner, time.perf_counter(), None
        assert learner
        if learner.changes != self._holds:
            with writing(folder := self._root / f"vllm-{learner.changes}"):
                learner.export(folder, untied=True)
        self._engines.update_weights(version, folder)
        if folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._holds, self._folder = learner.changes, folder
            self._moved["transfer_bytes"] += sum(
                p.stat().st_size for p in folder.glob("*.safetensors")
            )
        self._moved["transfer_seconds"] += time.perf_counter() - started
        self.version = version


def deploy_on(
    workers: "WorkerGroup", specs: Mapping[str, EngineSpec], scratch: Path, slack: int
) -> dict[str, Deployed]:
    from etude.cluster import weight_transport
    from etude.cluster.learner_group import LearnerGroup
    from etude.cluster.sampler_pool import SamplerPool

    config, ranks = workers.config, workers.learners
    layout = ParallelDims(
        len(ranks), config.tensor_parallel, config.context_parallel, config.replicas
    )
    one_node = len({rank.about["node"] for rank in ranks}) == 1
    (meeting,) = workers.call(
        {
            ranks[0]: ranks[0].run(
                weight_transport.open_rendezvous, len(ranks), ranks[0].about["host"], one_node
            )
        }
    )
    calls = {
        m: m.run(_build, specs, m in workers.samplers, i, layout, meeting, config.timeout)
        for i, m in enumerate(ranks)
    }
    calls |= {m: m.run(_build, specs, True) for m in workers.samplers if m not in calls}
    known: dict[str, ModelInfo] = {}
    for name, facts in ((k, v) for own in workers.call(calls) for k, v in own.items() if v):
        if known.setdefault(name, facts).dtype != facts.dtype:
            raise InputError("Only some of the workers' GPUs have bfloat16. Set model.dtype.")
        for part, path in facts.kernels.items():
            if path not in (paths := known[name].kernels.setdefault(part, path)):
                known[name].kernels[part] = f"{paths}, {path}"  # one worker has fallen back
    later = {
        name: replace(one, model=one.model.model_copy(update={"dtype": known[name].dtype}))
        for name, one in specs.items()
    }
    workers.replace_samplers_with(lambda handle: handle.run(_build, later, True))
    deployed = {}
    for name, spec in specs.items():
        by_vllm = spec.sampler.backend == "vllm"
        way: weight_transport.WeightTransport = weight_transport.ThroughFiles(
            workers, name, scratch, by_vllm
        )
        if not by_vllm and config.transfer != "files":
            way = (weight_transport.InPlace if config.colocated else weight_transport.Broadcast)(
                workers, name
            )
        learner = Shelf() if spec.loads_snapshots else LearnerGroup(workers, name, layout)
        if isinstance(learner, Shelf):
            way = weight_transport.FromShelf(workers, name, learner)
        pool = SamplerPool(workers, name, learner, way, slack, by_vllm) if spec.samples else Idle()
        deployed[name] = Deployed(known[name], cast(Learner, learner), pool)
    return deployed


def _build(
    worker: "RayWorker",
    specs: Mapping[str, EngineSpec],
    samples: bool,
    rank: int | None = None,
    layout: ParallelDims | None = None,
    meeting: rendezvous.Rendezvous | None = None,
    seconds: float = 0.0,
) -> dict[str, ModelInfo | None]:
    import ray

    rendezvous.use_interface_of(ray.util.get_node_ip_address())
    worker.closers.append(rendezvous.close)
    if ray.get_gpu_ids() and (fault := devices.find_fault(torch.device("cuda", 0))):
        raise InputError(f"A GPU on {ray.util.get_node_ip_address()} does not work: {fault}.")
    mesh, bases = None, SharedWeights()
    if rank is not None and layout and meeting and layout.ranks > 1:
        device = devices.choose(next(iter(specs.values())).model.device)[0]
        device = torch.device("cuda", 0) if device.type == "cuda" else torch.device("cpu")
        meeting.join_default(rank, device, seconds)
        mesh = Mesh(layout, device, seconds)
    for name, spec in specs.items():
        engines = spec.build(rank is not None, samples, bases, mesh, worker.files)
        if isinstance(engines.sampler, VllmSampler):
            worker.closers.append(engines.sampler.close)
        worker.add_engines(name, engines)
    share_memory_of(worker.engines.values())
    return {name: engines.facts for name, engines in worker.engines.items()}
