"""Which runner serves which back end."""

from etude.model.language_model import LanguageModel
from etude.sampler.cpu import CpuRunner
from etude.sampler.paged.startup import start_paged_runner
from etude.sampler.runners import PlainRunner, Runner, TreeRunner


def runner_for(model: LanguageModel, capacity: int, max_batch: int, max_context: int) -> Runner:
    if not model.shares:
        return PlainRunner(model)
    if model.backend.name == "cpu":
        return CpuRunner(model, capacity)
    if model.backend.name == "cuda":
        paged = start_paged_runner(model, capacity, max_batch, max_context)
        if paged is not None:
            return paged
    return TreeRunner(model, capacity)
