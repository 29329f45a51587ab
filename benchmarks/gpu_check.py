"""`make gpu-check`: the tests on CUDA and on vLLM, the benchmark, and two training runs.

Each stage has a process of its own and a deadline, so one that fails or hangs costs the others
nothing, and all are over within 9 minutes. The report is written again after each, with the whole
output in a log beside it. No network is needed.
With `--device cpu` it rehearses, at a tiny size and in Triton's interpreter.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from common import HERE

SECONDS, TRAINING_SECONDS = 525, 70
TESTS = ["tests/gpu", "tests/model/test_parity.py", "tests/sampler/test_engine.py"]
TESTS += ["tests/learner/test_learner.py", "tests/training/test_agreement.py"]
TESTS += ["tests/model/test_hybrids.py", "tests/model/test_replay.py", "tests/model/test_qlora.py"]
TESTS += ["tests/sampler/test_formats.py"]
MARKS = "(not slow or on_gpu) and not cluster"
QLORA_NEEDS = ("bitsandbytes", "peft")
VLLM_TESTS = [
    "tests/sampler/test_vllm_dev_api.py",
    "tests/sampler/test_vllm.py::"
    "test_log_probs_are_those_of_the_newest_weights_even_for_a_cached_prompt",
    "tests/sampler/test_vllm_transfer.py::test_fp8_weights_are_quantised_anew_at_each_update",
]
"""Against vLLM's source; CUDA IPC, sleeping and waking; FP8."""
PYTEST = ["-m", "pytest", "-v", "--tb=short", "--show-capture=no"]
WORKLOADS = ("maths", "document", "agent")
ENGINES = ("sampler", "learner")
STAGES = ["tests", "transfer", "engines", "steps", "trl", "vllm", "learning", "go2"]
GO2_SECONDS = 180
"""The least that is worth starting with, since Genesis first compiles its kernels."""
GAP = 0.02
ROUNDING = 1.25
"""An engine may be this many times as far from float32's log-probs as transformers in bfloat16."""
FALLBACKS = ("Running without", "Going on without a CUDA graph")
FAST_PATHS = {"fused", "compiled", "paged", "graphs", "shared"}


class Report:
    def __init__(self, path):
        self.path, self.began = path, time.monotonic()
        self.figures, self.stages, self.failures, self.skipped = {}, [], {}, []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".log").write_text("")

    def start(self, name, *command, python=sys.executable, **environment):
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        process = subprocess.Popen(
            [python, *map(str, command)],
            cwd=HERE.parent,
            env=os.environ | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        print(f"{name} ...", flush=True)
        return name, process, log, time.monotonic()

    def finish(self, stage, most, spare=0):
        """Wait until it has run for `most` seconds, or only `spare` of the whole are left."""
        name, process, log, started = stage
        deadline = min(started + most, self.began + SECONDS - spare)
        try:
            outcome = "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            os.killpg(process.pid, signal.SIGINT)  # so that it says where it was, and what failed
            with suppress(subprocess.TimeoutExpired):
                process.wait(4)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        with log:
            log.seek(0)
            lines = log.read().splitlines()
        with self.path.with_suffix(".log").open("a") as whole:
            print(f"===== {name}", *lines, sep="\n", file=whole)
        for line in lines:
            if "RESULT {" in line:
                self.figures |= json.loads(line.partition("RESULT ")[2])
            if line.startswith("SKIPPED ["):
                self.skipped.append(f"- {line.removeprefix('SKIPPED ')}")
        if outcome != "passed" or any(notice in line for line in lines for notice in FALLBACKS):
            self.failures[name] = "\n".join(line[:300] for line in lines[-150:])
        if name.startswith("Tests") and lines:
            outcome += f": {lines[-1].strip('= ')}"
        self.note(name, f"{outcome}, after {time.monotonic() - started:.0f} s")

    def note(self, name, outcome):
        print(f"{name}: {outcome}", flush=True)
        self.stages.append(f"| {name} | {outcome} |")
        self.path.write_text(self.text())

    def text(self):
        figures = self.figures
        libraries = ", ".join(
            f"{n} {installed(n)}" for n in ("torch", "transformers", "triton", "trl")
        )
        lines = [f"# GPU check: {figures.get('card', 'unknown card')}", "", f"{libraries}.", ""]
        if os.environ["ETUDE_TEST_DEVICE"] == "cpu":
            lines += ["A rehearsal in Triton's interpreter: its speeds mean nothing.", ""]
        lines += ["| stage | outcome |", "|---|---|", *self.stages, ""]
        lines += ["| figure | measured | target | |", "|---|---|---|---|", *self.targets(), ""]
        lines += [f"- {key}: {shown(value)}" for key, value in figures.items()]
        if self.skipped:
            lines += ["", "## Skipped tests", "", *self.skipped]
        for name, output in self.failures.items():
            lines += ["", f"## {name}: its last lines", "", "````", output, "````"]
        return "\n".join(lines) + "\n"

    def ratio(self, above, below):
        known = above in self.figures and below in self.figures
        return self.figures[above] / self.figures[below] if known else None

    def rounding(self):
        return {name: self.ratio(f"rounding/{name}", "rounding/transformers") for name in ENGINES}

    def is_inexact(self):
        """Float32 is run on one episode a group. The gaps cover the others too."""
        gaps = [self.ratio(f"{name}/gap", "rounding/transformers") for name in WORKLOADS]
        return not all((found or 0) < ROUNDING for found in (*self.rounding().values(), *gaps))

    def targets(self):
        def row(what, value, target, form, below=False):
            if value is None:
                return f"| {what} | not measured | {form.format(target)} | |"
            met = value < target if below else value >= target
            verdict = "met" if met else "MISSED"
            return f"| {what} | {form.format(value)} | {form.format(target)} | {verdict} |"

        figure, ratio = self.figures.get, self.ratio
        yield row("maths: tokens sampled a second", figure("maths/sampling"), 25_000, "{:,.0f}")
        for name in WORKLOADS[1:]:
            speed = ratio(f"{name}/sampling", f"{name}/vLLM")
            yield row(f"{name}: sampling, beside vLLM", speed, 1.5, "{:.2f}x")
        for name in WORKLOADS:
            yield row(
                f"{name}: learner's share of peak", figure(f"{name}/share of peak"), 0.35, "{:.0%}"
            )
            speed = ratio(f"{name}/TRL", f"{name}/step")
            yield row(f"{name}: a step, beside TRL", speed, 5 if name == "maths" else 10, "{:.1f}x")
            yield row(f"{name}: log-prob gap", figure(f"{name}/gap"), GAP, "{:.4f}", below=True)
        for name, found in self.rounding().items():
            what = f"{name}: error against float32, beside transformers'"
            yield row(what, found, ROUNDING, "{:.2f}x", below=True)
        for key, what, target in (("return", "return", 1), ("own", "speed outside Genesis", 2)):
            found = ratio(f"go2/etude {key}", f"go2/rsl_rl {key}")
            yield row(f"Go2: {what}, beside rsl_rl", found, target, "{:.2f}x")


def shown(value):
    return f"{value:.4g}" if isinstance(value, float) else value


def installed(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return "missing"


def check_transfer(report, venv):
    """Alone on the card, since a server that sleeps measures the memory that it has freed."""
    name = "Tests of weight transfer and FP8 on vLLM"
    if venv is None:
        report.note(name, "NOT RUN: there is no vLLM. Set VLLM to an environment with it")
    else:
        report.finish(report.start(name, *PYTEST, "-m", "vllm", *VLLM_TESTS, ETUDE_VLLM=venv), 170)


def check_go2(report, genesis, device):
    """Genesis's own example at its full size, on one seed, with Etude and then with rsl_rl."""
    name, example = "Go2 in Genesis", genesis.absolute() / "examples/locomotion"
    if not (find_spec("genesis") and find_spec("rsl_rl") and example.is_dir()):
        needs = "Install genesis-world and rsl-rl-lib, and set GENESIS to a checkout of Genesis"
        report.note(name, f"NOT RUN: there is no simulator. {needs}")
    elif time.monotonic() - report.began > SECONDS - GO2_SECONDS:
        report.note(name, 'NOT RUN: too little time is left. Run it alone: ARGS="--stages go2"')
    else:
        size = ["--envs", 16, "--steps", 4] if device == "cpu" else []
        command = [HERE / "control_genesis.py", "learning", example, "--device", device, *size]
        report.finish(report.start(name, *command, "--seeds", 1), SECONDS)


def check(args, folder):
    report, rehearses = Report(args.report), args.device == "cpu"
    shape = "tiny" if rehearses else args.shape
    ours, peers = HERE / "gpu_etude.py", HERE / "gpu_peers.py"
    model = [folder / "model", "--lora-rank", args.lora_rank]
    vllm = args.vllm.absolute() / "bin/python"
    venv = str(args.vllm.absolute())
    if not vllm.exists():  # the tests take "" for this Python's own
        vllm, venv = (sys.executable, "") if find_spec("vllm") else (None, None)
    pytest = [*PYTEST, "-m", MARKS]
    if find_spec("xdist"):
        pytest += ["--numprocesses", min(max(os.cpu_count() * 3 // 4, 1), 12)]
    pytest += ["tests/gpu/test_plans.py"] if rehearses else TESTS

    # Nothing is timed yet, so the big model is compiled for while the tests run.
    tests = report.start("Tests", *pytest) if "tests" in args.stages else None
    if args.stages != ["go2"]:
        report.finish(report.start("Compiling", ours, "prepare", *model, "--shape", shape), 180)
    if tests:
        report.finish(tests, 180)
        if missing := [name for name in QLORA_NEEDS if not find_spec(name)]:
            report.note("Tests of QLoRA", f"NOT RUN in full: install {' and '.join(missing)}")
    if "transfer" in args.stages:
        check_transfer(report, venv)
    if "engines" in args.stages:
        report.finish(report.start("Sampler and learner", ours, "engines", *model), 100)
    if "steps" in args.stages:
        report.finish(report.start("Whole steps", ours, "steps", *model), 120, TRAINING_SECONDS)
    if "trl" in args.stages and find_spec("trl"):
        report.finish(report.start("TRL", peers, "trl", *model), 300, TRAINING_SECONDS)
    else:
        report.note("TRL", "not run: it is not installed, or was not asked for")
    report.note(
        "TRL's asynchronous trainer",
        "not run: it needs a vLLM server on a second GPU, and attention kernels from the hub",
    )
    if "vllm" in args.stages and vllm:
        stage = report.start("vLLM", peers, "vllm", model[0], python=vllm)
        report.finish(stage, 240, TRAINING_SECONDS)
    else:
        report.note("vLLM", "not run: VLLM names no environment with it, or it was not asked for")
    if "learning" in args.stages:
        report.finish(report.start("Training", ours, "learning", *model), SECONDS)
    if "go2" in args.stages:
        check_go2(report, args.genesis, args.device)
    print(f"\n{report.text()}\nWrote {args.report}")
    unknown = {} if args.stages == ["go2"] else {"": "unknown"}
    fell_back = not set(report.figures.get("kernels", unknown).values()) <= FAST_PATHS
    return fell_back or report.is_inexact() or bool(report.failures.keys() - {"TRL", "vLLM"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--shape", default="1.7B")
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--vllm", type=Path, default=Path(".venv/peers/vllm"))
    parser.add_argument("--genesis", type=Path, default=Path(".venv/peers/genesis"))
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    args = parser.parse_args()
    os.environ.update(ETUDE_TEST_DEVICE=args.device, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # a dozen processes compile at once
    if args.device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    else:
        probe = "import torch, etude.optim.devices as d; exit(d.find_fault(torch.device('cuda')))"
        if subprocess.run([sys.executable, "-c", probe]).returncode:
            sys.exit("Nothing was checked, for the reason above. DEVICE=cpu rehearses with no GPU.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(check(args, Path(folder)))


if __name__ == "__main__":
    main()
