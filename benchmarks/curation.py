"""Skill curation on GeoQuery and on `parcels`; and retrieval in a large library.

python benchmarks/curation.py geoquery --data text2sql-data/data --out DIR
python benchmarks/curation.py arms --out DIR
python benchmarks/curation.py retrieval --out DIR

The first two carry on from what is in DIR.
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import fmean, median, quantiles

from common import HERE, data_folder, print_row

import etude
from etude.core.intervals import interval, with_interval
from etude.skills.skill import FILE, Skill
from etude.tools.curate import write_examples
from etude.training.launch import workload_of
from etude.training.offline import run_evaluation
from etude.training.recipe import load_recipe

SCRIPTS = "etude.skills.scripts:"
LARGER = {"policies": {"executor": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct"}}}
SHOWN = ("valid", "library_skills", "library_tokens", "inserts", "updates", "deletes")
GEOQUERY = HERE / "geoquery.toml"
COUNTS = ("valid", "inserts", "updates", "deletes", "stale_kept")


def geoquery(out, data, seeds, dtype):
    """One warm start. Then for each seed, RL on fresh streams, and more RL with stale ones."""
    out.mkdir(parents=True, exist_ok=True)
    small, large = {"dtype": dtype}, LARGER["policies"]["executor"] | {"dtype": dtype}

    def settings(curator, executor=small, **skills):
        model = {"script": curator} if isinstance(curator, str) else {"name": curator.path} | small
        env = {"folder": data, "skills": skills}
        return {"model": model, "policies": {"executor": executor}, "env": env}

    def train(name, starts, **skills):
        return {
            seed: etude.train(
                GEOQUERY, out=out / f"{name}-{seed}", seed=seed, **settings(start, **skills)
            )
            for seed, start in starts.items()
        }

    def score(name, curators, executor=small, **skills):
        """Each seed's evaluation. A script samples nothing, so it needs only one."""
        curators = {0: curators} if isinstance(curators, str) else curators
        for seed, curator in curators.items():
            own = settings(curator, executor, **skills)
            etude.evaluate(GEOQUERY, out=out / f"{name}-{seed}", seed=seed, **own)
        return [out / f"{name}-{seed}" for seed in curators]

    if not (chats := out / "warm.jsonl").exists():
        recipe = load_recipe(GEOQUERY, settings(SCRIPTS + "edit_at_random", stream=3, stale=1))
        write_examples(recipe, chats, None)
    sft = {"rollout": {"tasks_per_step": 6}, "optimizer": {"lr": 2e-4, "schedule": "linear"}}
    warm = etude.train(
        "chat", model=small, algorithm="sft", data=chats, steps=20, out=out / "warm", **sft
    )
    nothing, untrained = SCRIPTS + "keep_nothing", dict.fromkeys(seeds, warm)
    trained = train("run", untrained)
    after, before, none = (
        score("after", trained),
        score("before", untrained),
        score("none", nothing),
    )
    report(none, {"no library": none, "the curator before RL": before, "after RL": after})
    report(before, {"after RL, against before": after})

    after, none = score("larger-after", trained, large), score("larger-none", nothing, large)
    report(none, {"360M, no library": none, "360M, after RL": after})

    scripts = {name: f"{HERE / 'geoquery.py'}:{name}" for name in ("hoard", "rewrite")}
    scripted = {name: score(name, script, stale=1) for name, script in scripts.items()}
    report(scripted["hoard"], {f"stale, the script {name}": own for name, own in scripted.items()})
    before = score("stale-before", trained, stale=1)
    after = score("stale-after", train("stale-run", trained, stale=0.75), stale=1)
    report(before, {"stale, after RL on fresh streams": before, "and on stale ones": after})


def report(baseline, arms):
    """A table from `etude compare`, with each arm's gain over the baseline."""
    for i, (name, folders) in enumerate(arms.items()):
        found = etude.compare(baseline, folders)
        rows = [json.loads((folder / "evals.jsonl").read_text()) for folder in folders]
        cells = {
            "arm": name,
            "success": with_interval(found["b"]["score"], found["b"]["interval"], ".2f"),
            "gain": with_interval(found["difference"], found["interval"], "+.2f"),
            "steps": f"{found['steps']['b']:.1f}",
        }
        for key in COUNTS:
            known = [row[f"env/{key}"] for row in rows if f"env/{key}" in row]
            cells[key] = f"{fmean(known):.2f}" if known else ""
        print_row(cells, not i)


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
    parser.add_argument("what", choices=["geoquery", "arms", "retrieval"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="for geoquery: the folder of geography.json")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--dtype", default="auto", help="bfloat16 is faster where a CPU has it")
    args = parser.parse_args()
    if args.what != "geoquery":
        globals()[args.what](args.out)
    elif args.data:
        geoquery(args.out, args.data.resolve(), args.seeds, args.dtype)
    else:
        parser.error("geoquery needs --data")
