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

SCRIPTS, OWN_SCRIPTS = "etude.skills.scripts:", f"{HERE / 'geoquery.py'}:"
NOTHING = SCRIPTS + "keep_nothing"
LARGER = {"policies": {"executor": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct"}}}
SHOWN = ("valid", "library_skills", "library_tokens", "inserts", "updates", "deletes")
GEOQUERY = HERE / "geoquery.toml"
PARTS = ("fresh", "stale")
COUNTS = ("valid", "inserts", "updates", "deletes", "stale_kept")


def geoquery(out, data, seeds, dtype, parts):
    """On fresh streams RL has to find what to write, and on stale ones which call to make."""
    out.mkdir(parents=True, exist_ok=True)
    small, large = {"dtype": dtype}, LARGER["policies"]["executor"] | {"dtype": dtype}

    def settings(curator, executor=small, **skills):
        model = {"script": curator} if isinstance(curator, str) else {"name": curator.path} | small
        env = {"folder": data, "skills": skills}
        return {"model": model, "policies": {"executor": executor}, "env": env}

    def score(name, curators, executor=small, stale=0):
        """Each seed's evaluation. A script samples nothing, so it needs only one."""
        curators = {0: curators} if isinstance(curators, str) else curators
        for seed, curator in curators.items():
            own = settings(curator, executor, stale=stale)
            etude.evaluate(GEOQUERY, out=out / f"{name}-{seed}", seed=seed, **own)
        return [out / f"{name}-{seed}" for seed in curators]

    def warmed(name, model, script, steps, lr, **skills):
        """SFT on a script's turns, in two passes over the training streams."""
        if not (chats := out / f"{name}.jsonl").exists():
            passes = [out / f"{name}-{seed}.jsonl" for seed in range(2)]
            for seed, path in enumerate(passes):
                recipe = load_recipe(GEOQUERY, settings(script, stale=1, **skills) | {"seed": seed})
                write_examples(recipe, path, None)
            chats.write_text("".join(path.read_text() for path in passes))
        sft = {"rollout": {"tasks_per_step": 6}, "optimizer": {"lr": lr, "schedule": "linear"}}
        return etude.train(
            "chat", model=model, algorithm="sft", data=chats, steps=steps, out=out / name, **sft
        )

    def trained_from(name, start, stale):
        """Each seed's curator after RL, and the table of what that gained."""
        own = settings(start, stale=stale)
        trained = {
            seed: etude.train(GEOQUERY, out=out / f"{name}-run-{seed}", seed=seed, **own)
            for seed in seeds
        }
        after = score(f"{name}-after", trained, stale=stale)
        before = score(f"{name}-before", dict.fromkeys(seeds, start), stale=stale)
        none = score(f"{name}-none", NOTHING, stale=stale)
        report(none, {f"{name}, no library": none, "before RL": before, "after RL": after})
        report(before, {"after RL, against before": after})
        return trained

    warm = warmed("warm", small, SCRIPTS + "edit_at_random", 42, 3e-4, stream=3)
    if "fresh" in parts:
        trained = trained_from("fresh", warm, stale=0)
        after, none = score("larger-after", trained, large), score("larger-none", NOTHING, large)
        report(none, {"360M, no library": none, "360M, after RL": after})
    if "stale" in parts:
        taught = warmed("taught", {"name": warm.path} | small, OWN_SCRIPTS + "any_call", 20, 1e-4)
        trained_from("stale", taught, stale=1)
        scripted = {name: score(name, OWN_SCRIPTS + name, stale=1) for name in ("hoard", "rewrite")}
        report(scripted["hoard"], {f"the script {name}": own for name, own in scripted.items()})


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
    nothing, trained = {"script": NOTHING}, {"name": run.path}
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--dtype", default="auto", help="bfloat16 is faster where a CPU has it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if args.what != "geoquery":
        globals()[args.what](args.out)
    elif args.data:
        geoquery(args.out, args.data.resolve(), args.seeds, args.dtype, args.parts)
    else:
        parser.error("geoquery needs --data")
