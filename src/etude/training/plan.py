"""`etude plan`: from a recipe and some GPUs to a layout. It reads no weights and no tasks.

A plan changes where things run, and never what is learned.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from etude.core.errors import InputError
from etude.engines import estimate
from etude.engines.config import LOCAL
from etude.engines.gpus import GB, Hardware
from etude.engines.layout_search import LayoutSearch
from etude.engines.layouts import DIMS_KEYS, Assessment
from etude.engines.shape import ModelShape
from etude.engines.speed import StepWork
from etude.envs.workload import Workload
from etude.learner.config import ParallelDims
from etude.model.config import DEFAULT_POLICY
from etude.runs.recipes import merge, validate
from etude.training.config import Recipe
from etude.training.policies import engine_specs
from etude.training.sources import find_sources

LORA, FP8 = {"model.lora_rank": 32}, {"sampler.backend": "vllm", "sampler.quantization": "fp8"}
MUON = {"optimizer.name": "muon"}
BUILT_IN = {"sampler.backend": "builtin", "sampler.quantization": None, "sampler.venv": None}
QLORA = {"model.lora_rank": 16, "model.quantization": "nf4", **BUILT_IN}
REMEDIES: tuple[dict[str, Any], ...] = (FP8, MUON, MUON | FP8, LORA, LORA | FP8, QLORA)
"""What is tried where nothing fits. Each changes what is learned, so it is only suggested."""


@dataclass(frozen=True)
class RunPlan:
    recipe: Recipe
    search: LayoutSearch
    outcome: Assessment

    def keys(self) -> dict[str, Any]:
        """The overrides that give the recipe this layout."""
        recipe, outcome = self.recipe, self.outcome
        dims, _, samplers = outcome.layout
        address = recipe.cluster.address
        if dims.ranks == 1 and samplers.colocated:
            address = None
        elif address in (None, LOCAL):
            address = "auto" if self.search.hardware.nodes > 1 else LOCAL
        keys = {"cluster.address": address, **outcome.layout.keys()}
        if samplers.colocated and samplers.servers == dims.ranks:
            keys["cluster.samplers"] = None
        if recipe.sampler.base_url:
            keys["cluster.samplers"] = 1 if address else None
        keys["learner.micro_batch_tokens"] = outcome.micro_batch if dims.ranks > 1 else None
        busy = round(samplers.servers * outcome.decoding.batch)
        if busy > recipe.rollout.concurrency:
            keys["rollout.concurrency"] = busy
        return {key: value for key, value in keys.items() if value != _get(recipe, key)}


def plan(
    recipe: Recipe,
    hardware: Hardware,
    pinned: Mapping[str, Any] | None = None,
    prompt: int | None = None,
    reply: int | None = None,
) -> RunPlan:
    """`prompt` and `reply` are an episode's mean tokens. The `pinned` keys are planned around."""
    pinned = dict(pinned or {})
    if recipe.cluster.transfer in ("in_place", "broadcast"):  # each needs its own placement
        pinned["cluster.placement"] = recipe.cluster.placement
    search, outcome = _search(recipe, hardware, pinned, prompt, reply)
    if outcome is None:
        raise InputError(_why_none(search, pinned))
    if outcome.fits:
        found = RunPlan(recipe, search, outcome)
        with_keys(recipe, found.keys())  # the recipe's other keys may forbid it
        return found
    fitting: list[dict[str, Any]] = []
    context = estimate.longest_context(search.shapes[0])
    for remedy in (*REMEDIES, {"rollout.max_context": max(context // 2, 2)}):
        changes = {key: value for key, value in remedy.items() if _get(recipe, key) != value}
        if changes and not any(known.items() <= changes.items() for known in fitting):
            try:
                _, other = _search(with_keys(recipe, changes), hardware, pinned, prompt, reply)
            except InputError:  # such as FP8 on a card that has none
                continue
            fitting += [changes] if other and other.fits else []
    side = "learner" if outcome.peak == sum(outcome.learner_card.values()) else "sampler"
    advice = "Each of these would fit:" if fitting else "It needs more GPUs, or larger ones."
    raise InputError(
        f"No layout of {recipe.model.name} fits {hardware}. The nearest needs "
        f"{outcome.peak / GB:,.1f} GB on a {side}'s GPU. {advice}"
        + "".join(f"\n  {' '.join(as_overrides(keys))}" for keys in fitting)
    )


def with_keys(recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
    table = recipe.model_dump(exclude_unset=True)
    for key, value in keys.items():
        section, name = key.split(".")
        table = merge(table, {section: {name: value}})
    return validate(table, Recipe)


def as_overrides(keys: Mapping[str, Any]) -> list[str]:
    words = {k: v if isinstance(v, str) else str(v).lower() for k, v in keys.items()}
    return [f"{key}={word}" for key, word in words.items()]


def _get(recipe: Recipe, key: str) -> Any:
    return reduce(getattr, key.split("."), recipe)


def _search(
    recipe: Recipe,
    hardware: Hardware,
    pinned: Mapping[str, Any],
    prompt: int | None,
    reply: int | None,
) -> tuple[LayoutSearch, Assessment | None]:
    shapes, rollout, sampler = _shapes(recipe, hardware), recipe.rollout, recipe.sampler
    # Episodes are taken to be half as long as they may be.
    context = estimate.longest_context(shapes[0])
    longest = context if recipe.algorithm.is_offline else min(rollout.max_tokens, context)
    mean_prompt = (context - longest) / 2 if prompt is None else prompt
    mean_reply = reply or longest / 2
    if mean_prompt + mean_reply > context:
        raise InputError(
            f"Episodes of {mean_prompt + mean_reply:,.0f} tokens are over rollout.max_context, "
            f"which is {context:,}."
        )
    sizes = mean_prompt, mean_reply, max(longest, mean_reply)
    replies = 2 if recipe.algorithm.learns_from == "pairs" else recipe.group_size
    work = StepWork(rollout.tasks_per_step, replies, *sizes, rollout.max_staleness)

    def run(by_vllm: bool) -> tuple[LayoutSearch, Assessment | None]:
        search = LayoutSearch(shapes, hardware, work, by_vllm, pinned)
        return search, search.best()

    is_default = shapes[0].spec.name == DEFAULT_POLICY
    search, outcome = run(is_default and sampler.backend == "vllm")
    may_switch = is_default and not (search.by_vllm or shapes[0].is_4bit or recipe.deterministic)
    if may_switch and not (outcome and outcome.fits):  # only vLLM splits a sampler over GPUs
        other, found = run(True)
        if found and (found.fits or outcome is None or found.peak < outcome.peak):
            return other, found
    return search, outcome


def _shapes(recipe: Recipe, hardware: Hardware) -> list[ModelShape]:
    """Every local policy's, with one that is trained first."""
    models = recipe.models.items()
    trained = [
        name for name, config in models if config.is_trainable and name not in recipe.scorers
    ]
    if not trained:
        raise InputError("Every policy is frozen, an endpoint or a script, so nothing is trained.")
    if recipe.sampler.quantization and not hardware.gpu.has_fp8:
        raise InputError(
            f"sampler.quantization = 'fp8' needs FP8, which {hardware.gpu.name} lacks."
        )
    on_one_rank = recipe.changed(cluster={"address": LOCAL, "learners": 1})
    shapes = []
    for spec in engine_specs(on_one_rank, Workload([]), find_sources(recipe), trained).values():
        spec = replace(spec, samples=spec.samples and not spec.sampler.base_url)
        dtype = spec.model.dtype
        is_narrow = dtype == "bfloat16" or (dtype == "auto" and hardware.gpu.has_bfloat16)
        shapes.append(ModelShape(spec, 2 if is_narrow else 4))
    return sorted(shapes, key=lambda shape: not shape.spec.trains)


def _why_none(search: LayoutSearch, pinned: Mapping[str, Any]) -> str:
    degrees = {name: pinned[key] for name, key in DIMS_KEYS.items() if key in pinned}
    refusal = search.refusal(ParallelDims(max(math.prod(degrees.values()), 2), **degrees))
    if search.why_one_rank:
        refusal = f"There is one learner, since {search.why_one_rank}."
    given = " ".join(as_overrides(pinned))
    return f"No layout on {search.hardware} has {given}. {refusal or 'Give fewer of these keys.'}"
