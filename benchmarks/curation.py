"""Skill curation on `parcels`, over 200 streams of unseen towns; and retrieval in a large library.

python benchmarks/curation.py arms --out DIR   # carries on from what is in DIR
python benchmarks/curation.py retrieval --out DIR
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import fmean, median, quantiles

from common import data_folder, print_row

import etude
from etude.core.intervals import interval
from etude.skills.skill import FILE, Skill
from etude.tools.curate import write_examples
from etude.training.launch import workload_of
from etude.training.offline import run_evaluation
from etude.training.recipe import load_recipe

SCRIPTS = "etude.skills.scripts:"
LARGER = {"policies": {"executor": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct"}}}
SHOWN = ("valid", "library_skills", "library_tokens", "inserts", "updates", "deletes")


def played(out, name, **settings):
    """Each stream's metrics."""
    if not (kept := out / f"{name}.json").exists():
        recipe = load_recipe("parcels", settings)
        groups = run_evaluation(recipe, workload_of(recipe))[1]
        kept.write_text(json.dumps([group[0].metrics for group in groups]))
    return json.loads(kept.read_text())


def spread(values, signed=False):
    return "{:.3f} ({:.3f} to {:.3f})".format(fmean(values), *interval(values, signed))


def arms(out):
    out.mkdir(parents=True, exist_ok=True)
    if not (chats := out / "warm.jsonl").exists():
        write_examples(
            load_recipe("parcels", {"model": {"script": SCRIPTS + "note_a_line"}}), chats, 160
        )
    warm = etude.train(
        "chat", algorithm="sft", data=chats, steps=20, optimizer={"lr": 1e-4}, out=out / "warm"
    )
    run = etude.train("parcels", model=warm, eval={"every": 0}, out=out / "run")
    nothing, trained = {"script": SCRIPTS + "keep_nothing"}, {"name": run.path}
    results = {
        "no library": played(out, "none", model=nothing),
        "every success": played(out, "successes", model={"script": SCRIPTS + "store_successes"}),
        "the curator before RL": played(out, "before", model={"name": warm.path}),
        "the curator after RL": played(out, "after", model=trained),
        "360M, no library": played(out, "larger-none", model=nothing, **LARGER),
        "360M, the curator after RL": played(out, "larger-after", model=trained, **LARGER),
    }
    for i, (name, streams) in enumerate(results.items()):
        means = {key: f"{fmean(own[key] for own in streams):.2f}" for key in SHOWN}
        print_row(
            {"arm": name, "success": spread([own["success"] for own in streams])} | means, not i
        )
    pairs = zip(results["the curator before RL"], results["the curator after RL"], strict=True)
    print(
        "RL gains", spread([after["success"] - before["success"] for before, after in pairs], True)
    )


def retrieval(out, count=10_000):
    """A skill is a GSM8K question and two worked answers. A query is a test question."""
    train, test = (
        [json.loads(line) for line in next(data_folder().glob(f"gsm8k/*{split}*.jsonl")).open()]
        for split in ("train", "test")
    )
    rng = random.Random(0)
    for i in range(count):
        first, second = rng.sample(train, 2)
        skill = Skill.new(
            f"skill-{i}", first["answer"] + "\n\n" + second["answer"], first["question"][:1000]
        )
        (out / skill.name).mkdir(parents=True, exist_ok=True)
        (out / skill.name / FILE).write_text(skill.text)
    for i, kind in enumerate(("bm25", "dense", "hybrid")):  # the first dense one embeds them all
        library = etude.Skills(out, retrieval=kind)
        opening = timed(library.search, "first")
        times = [1000 * timed(library.search, row["question"]) for row in test[:500]]
        edit = timed(library.update, "skill-0", f"Changed at {time.time()}.")
        figures = {
            "median, ms": median(times),
            "99th": quantiles(times, n=100)[98],
            "opening, s": opening,
        }
        figures |= {"an edit, s": edit, "the next search, s": timed(library.search, "next")}
        print_row(
            {"retrieval": kind} | {key: f"{value:.2f}" for key, value in figures.items()}, not i
        )


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["arms", "retrieval"])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    globals()[args.what](args.out)
