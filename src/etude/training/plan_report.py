"""A plan in words. Each reason sets the layout beside the best one that chose otherwise."""

import math
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from etude.engines import estimate
from etude.engines.gpus import GB
from etude.engines.layouts import DIMS_KEYS, Assessment, Layout
from etude.learner.config import ParallelDims
from etude.training.plan import RunPlan, as_overrides

WIDTH, INDENT = 100, 11
DIMENSIONS = {
    "expert": ("Experts", "ranks divide each layer's experts, and tokens travel to them"),
    "context": ("Context", "ranks divide each micro-batch's tokens"),
    "tensor": ("Tensors", "ranks divide each layer"),
    "pipeline": ("Pipeline", "stages divide the layers"),
    "replicas": ("Replicas", "whole copies, between which only gradients pass"),
}
ROWS = (
    *("weights", "optimiser", "gradients", "gathered weights", "activations"),
    *("sampler's weights", "KV cache", "sampler's least", "workspace", "CUDA", "margin"),
)


def as_json(plan: RunPlan) -> dict[str, Any]:
    outcome, search = plan.outcome, plan.search
    return {
        "hardware": asdict(search.hardware),
        "parameters": search.shapes[0].parameters,
        "work": search.work._asdict(),
        "keys": plan.keys(),
        "learner_bytes": outcome.learner_card,
        "sampler_bytes": outcome.sampler_card,
        "host_bytes": _host_bytes(plan),
        "seconds": {
            "sampling": outcome.decoding.seconds,
            "learning": outcome.learning,
            "step": outcome.seconds,
        },
        "reasons": dict(_reasons(plan)),
    }


def as_text(plan: RunPlan, arguments: Sequence[str]) -> str:
    """`arguments` are the recipe and the overrides that the plan was made for."""
    return f"{_explained(plan)}\n\n{_command(arguments, plan.keys())}"


def stages_as_text(plans: Mapping[str, RunPlan], arguments: Sequence[str]) -> str:
    """Each stage's plan, and one command that runs them all."""
    texts = [f"=== {name} ===\n\n{_explained(plan)}" for name, plan in plans.items()]
    return "\n\n".join([*texts, _command(arguments, keys_of_stages(plans))])


def stages_as_json(plans: Mapping[str, RunPlan]) -> dict[str, Any]:
    stages = {name: as_json(plan) for name, plan in plans.items()}
    return {"keys": keys_of_stages(plans), "stages": stages}


def keys_of_stages(plans: Mapping[str, RunPlan]) -> dict[str, Any]:
    return {f"stages.{name}.{k}": v for name, plan in plans.items() for k, v in plan.keys().items()}


def _explained(plan: RunPlan) -> str:
    facts, reasons, totals = (_labelled(part(plan)) for part in (_facts, _reasons, _totals))
    return "\n\n".join([facts, reasons, _table(plan), totals])


def _command(arguments: Sequence[str], keys: Mapping[str, Any]) -> str:
    lines = ["etude train"]
    kept = [word for word in arguments if word.partition("=")[0].strip() not in keys]
    for word in map(shlex.quote, [*kept, *as_overrides(keys)]):
        if len(lines[-1]) + len(word) + 3 > WIDTH:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def _labelled(lines: Iterator[tuple[str, str]]) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=" " * INDENT, break_on_hyphens=False)
    return "\n".join(wrapper.fill(label.ljust(INDENT) + text) for label, text in lines)


def _facts(plan: RunPlan) -> Iterator[tuple[str, str]]:
    search, recipe = plan.search, plan.recipe
    for shape in search.shapes:
        spec, facts = shape.spec, [f"{_count(shape.parameters)} parameters"]
        if shape.experts:
            facts += [f"{_count(shape.active)} for each token"]
            facts += [f"{shape.experts_per_token} of {shape.experts} experts"]
        if shape.mixers:
            facts += [f"attention in {len(shape.attention)} of {shape.layer_count} layers"]
            facts += [f"a state of {shape.state_bytes / 1e6:,.1f} MB"]
        text = f"{spec.model.name}: {', '.join(facts)}."
        if shape.is_4bit:
            text += " Its base is in 4 bits."
        optimizer = {"adamw": "AdamW", "muon": "Muon"}[spec.optimizer.name]
        if not spec.trains:
            text += " It is frozen."
        elif spec.model.lora_rank:
            text += f" {optimizer} trains an adapter of {_count(shape.count.trained)}"
            text += ", which leaves the experts alone." if shape.experts else "."
        else:
            text += f" {optimizer} trains every weight."
        yield "Model", text
    yield "GPUs", f"{search.hardware}."
    work, staleness = search.work, recipe.rollout.max_staleness
    text = (
        f"{work.groups:,} x {work.group_size} episodes of up to "
        f"{estimate.longest_context(search.shapes[0]):,} tokens, "
        f"{f'up to {staleness} steps stale' if staleness else 'synchronous'}. One is taken to "
        f"have a prompt of {work.prompt:,.0f} and {work.reply:,.0f} more."
    )
    yield "Step", text


def _reasons(plan: RunPlan) -> Iterator[tuple[str, str]]:
    search, outcome = plan.search, plan.outcome
    (dims, recompute, samplers), shape = outcome.layout, search.shapes[0]
    peers = search.outcomes(dims.ranks, samplers)
    what = "a step" if samplers.colocated else "learning"

    def otherwise(differs: Callable[[Layout], bool]) -> Assessment | None:
        return search.best_of([peer for peer in peers if differs(peer.layout)])

    def compared(start: str, other: Assessment | None) -> str:
        if other is None:
            return ""
        return f" {start} {_effect(other, what, other.own_seconds / outcome.own_seconds)}."

    if search.samples:
        yield "Placement", _placement(plan)
    if shape.spec.samples:
        yield "Samplers", _samplers(plan)
    if dims.ranks == 1:
        yield (
            "Learner",
            f"One GPU, since {search.why_one_rank}." if search.why_one_rank else "One GPU.",
        )
    else:
        whole = 2 * sum(estimate.learner_memory(shape, ParallelDims(2))[:3]) / GB
        text = f"FSDP shards {whole:,.0f} GB of weights, gradients and optimiser"
        yield "Learner", f"{dims.ranks} ranks. {text} over {dims.ranks // dims.replicas}."
    for name, (label, effect) in DIMENSIONS.items():
        degree = getattr(dims, name)
        if dims.ranks == 1 or (name == "expert" and not shape.experts):
            continue
        other = otherwise(lambda x: (getattr(x.dims, name) > 1) != (degree > 1))  # noqa: B023
        if degree > 1:
            yield label, f"{degree} {effect}.{compared('Without that,', other)}"
        elif other:
            start = f"With {DIMS_KEYS[name]}={getattr(other.layout.dims, name)},"
            yield label, f"Not used.{compared(start, other)}"
        else:
            refusal = search.refusal(replace(dims, **{name: 2}))
            yield label, f"Not used. {refusal or 'The ranks, or the keys given, do not allow it.'}"
    batch = f"{outcome.micro_batch:,} tokens"
    if recompute == "long":
        text = f"Only for a pass of over {'about ' * (dims.ranks == 1)}{batch}."
        text += compared("In every pass,", otherwise(lambda x: x.recompute == "all"))
    elif recompute == "all":
        text = f"Every layer, so that a micro-batch holds {batch}."
        text += compared("Only for long episodes,", otherwise(lambda x: x.recompute == "long"))
    else:
        text = "Every layer, with its input in the host's memory."
        text += compared("Without that,", otherwise(lambda x: x.recompute != "offload"))
    yield "Recompute", text


def _placement(plan: RunPlan) -> str:
    search, outcome = plan.search, plan.outcome
    dims, _, samplers = outcome.layout
    if samplers.colocated:
        how = "work at once" if search.work.staleness else "take turns"
        text = f"Colocated: learner and sampler {how} on {'each' if dims.ranks > 1 else 'one'} GPU."
        start, others = "Apart,", search.apart()
    else:
        text = f"{dims.ranks} to learn and {samplers.servers * samplers.gpus} to sample"
        if search.work.staleness:
            return f"{text}, at the same time. A step takes as long as the slower of the two."
        text += ". They wait for each other, unless rollout.max_staleness is above 0."
        start, others = "Colocated,", search.together()
    if other := min(others, key=lambda o: (o.seconds, o.peak), default=None):
        text += f" {start} {_effect(other, 'a step', other.seconds / outcome.seconds)}."
    return text


def _samplers(plan: RunPlan) -> str:
    search, outcome = plan.search, plan.outcome
    (dims, _, samplers), shape = outcome.layout, search.shapes[0]
    kind = "vLLM" + " in FP8" * bool(shape.spec.sampler.quantization)
    text = f"{samplers.servers} x {kind if samplers.by_vllm else 'built-in'}"
    if samplers.gpus > 1:
        text += f" on {samplers.gpus} GPUs"
    elif samplers.colocated and dims.ranks == 1 and not samplers.by_vllm:
        text += ", on the learner's own weights"
    tokens = outcome.cache_bytes / estimate.cache_token_bytes(
        shape, samplers.by_vllm, samplers.gpus
    )
    text += f". A KV cache holds {_count(tokens)} tokens"
    text += f", and the batch is {outcome.decoding.batch:.0f}."
    if samplers.by_vllm and plan.recipe.sampler.backend != "vllm":
        text += " No layout fits with the built-in sampler, which has one GPU."
    for fleet in () if samplers.colocated else search.fleets(dims.ranks):
        if fleet.gpus in (samplers.gpus // 2, samplers.gpus * 2):
            ratio = search.sampling_apart(fleet) / outcome.decoding.seconds
            effect = "a server does not fit" if ratio == math.inf else _slower("sampling", ratio)
            text += f" With sampler.gpus={fleet.gpus}, {effect}."
    return text


def _effect(other: Assessment, what: str, ratio: float) -> str:
    if not other.fits:
        return f"a GPU would need {other.peak / GB:,.1f} GB"
    return (
        _slower(what, ratio) + f", {'but' if ratio < 1 else 'and'} memory is tight" * other.is_tight
    )


def _slower(what: str, ratio: float) -> str:
    if abs(ratio - 1) < 0.005:
        return f"{what} is no faster"
    if ratio < 1:
        return f"{what} is only {1 - ratio:.0%} faster"
    return f"{what} takes " + (f"{ratio - 1:.0%} longer" if ratio < 2 else f"{ratio:.1f}x as long")


def _table(plan: RunPlan) -> str:
    outcome = plan.outcome
    cards = {"learning": outcome.learner_card, "sampling": outcome.sampler_card}
    cards = {title: card for title, card in cards.items() if card}
    lines = ["The least GB on a GPU".ljust(24) + "".join(title.rjust(10) for title in cards)]
    for row in ROWS:
        sizes = [card.get(row, 0) / GB for card in cards.values()]
        if max(sizes) >= 0.05:
            lines.append(f"  {row:<22}" + "".join(f"{s:10.1f}" if s else " " * 10 for s in sizes))
    totals = "".join(f"{sum(card.values()) / GB:10.1f}" for card in cards.values())
    lines.append(f"  {'in all':<22}{totals}  of {plan.search.card / GB:.1f}")
    return "\n".join(line.rstrip() for line in lines)


def _totals(plan: RunPlan) -> Iterator[tuple[str, str]]:
    outcome = plan.outcome
    if outcome.is_tight:
        yield "Memory", "It is tight. If a rank runs out, set learner.activation_offload=true."
    if (host := _host_bytes(plan)) >= GB:
        yield "Host", f"A learner's node also holds {host / GB:,.0f} GB that is offloaded."
    text = f"About {_seconds(outcome.seconds)} s a step"
    if outcome.decoding.seconds:
        sampling, learning = _seconds(outcome.decoding.seconds), _seconds(outcome.learning)
        text += f": {sampling} to sample and {learning} to learn"
    yield "Time", f"{text}. All of these figures are estimates."


def _host_bytes(plan: RunPlan) -> float:
    """On a node of learners: what sleeps there between turns, and offloaded activations."""
    search, outcome = plan.search, plan.outcome
    (dims, recompute, samplers), shape = outcome.layout, search.shapes[0]
    each = 0.0
    if samplers.colocated and not search.work.staleness and (dims.ranks > 1 or samplers.by_vllm):
        each += outcome.sampler_card.get("sampler's weights", 0)
        each += outcome.learner_card["optimiser"] * search.samples
    if recompute == "offload":
        tokens = max(outcome.micro_batch, estimate.longest_context(shape))
        each += tokens * estimate.layer_inputs(shape) / dims.context
    return each * min(dims.ranks, search.hardware.per_node)


def _seconds(seconds: float) -> str:
    return f"{float(f'{seconds:.2g}'):,g}"


def _count(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return (
                f"{number / size:.1f}{letter}"
                if number < 1e2 * size
                else f"{number / size:.0f}{letter}"
            )
    return f"{number:.0f}"
