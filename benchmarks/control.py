"""`etude control` beside Stable-Baselines3 and rsl_rl: the same environment and recipe for both.

python benchmarks/control.py speed | learning [CASE]... [KEY=VALUE]...
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from statistics import fmean, median

import torch
from common import TUNED_ALLOCATOR, measure, print_row
from gymnasium.spaces import Box

from etude import control
from etude.control.config import ControlRecipe
from etude.control.envs.registry import EnvFactory
from etude.control.evaluation import play
from etude.control.recipe import load_recipe
from etude.runs.recipes import parse_overrides

SB3 = "stable_baselines3"
PLAIN = "policy.normalize=false"  # Stable-Baselines3 has it only as a wrapper of the environment
SPEED = [
    ("cartpole", SB3, PLAIN, "algorithm.epochs=4"),
    ("pendulum", "rsl_rl"),
    ("quadruped", "rsl_rl"),
]
LEARNING = {
    "cartpole": (SB3, 475, range(3), PLAIN),
    "pendulum": (SB3, -200, range(3), PLAIN),
    "maintenance": (SB3, 8, range(3)),
    "quadruped": ("rsl_rl", 5, range(1)),
}
"""The peer, the target for the mean return of the last 32 training episodes, and the seeds."""


class Metered(control.BatchEnv):
    def __init__(self, env, length):
        self.env, self.num_envs, self.action_space = env, env.num_envs, env.action_space
        self.radius = 1
        if isinstance(space := env.action_space, Box) and space.is_bounded():
            # Etude would scale actions to the bounds and the peers would not, so all get -1 to 1.
            self.radius, self.action_space = float(space.high[0]), Box(-1, 1, space.shape)
        self.length, self.calls, self.seconds = length, 0, 0.0
        self.reset, self.open = env.reset, torch.zeros(env.num_envs)
        self.rollouts, self.episodes = [], []

    def step(self, actions):
        started = time.perf_counter()
        if self.calls % self.length == 0:
            self.rollouts.append((started, self.seconds))
        self.calls += 1
        step = self.env.step(actions * self.radius)
        ended = step.terminated if step.truncated is None else step.terminated | step.truncated
        self.open = self.open + step.reward
        if ended.any():
            self.episodes += [(started, total) for total in self.open[ended].tolist()]
            self.open = self.open * ~ended
        self.seconds += time.perf_counter() - started
        return step


def trial(system, name, target, *overrides):
    recipe = load_recipe(name, parse_overrides(overrides, ControlRecipe))
    source, cpu = EnvFactory(recipe), torch.device("cpu")
    env = Metered(source.make(cpu), recipe.rollout.length)
    if system == "etude":
        with tempfile.TemporaryDirectory() as out:
            table = recipe.model_dump(exclude={"env", "eval"}) | {"eval": {"every": 0}}
            act = control.train(env=lambda: env, out=out, quiet=True, **table).policy().act
    else:
        import control_peers

        act = getattr(control_peers, system)(env, recipe)
    began, size = env.rollouts[0][0], env.num_envs * env.length
    spans = [
        (b[0] - a[0], b[1] - a[1]) for a, b in zip(env.rollouts[2:], env.rollouts[3:], strict=False)
    ]
    times, returns = zip(*env.episodes, strict=True) if env.episodes else ((), ())
    reached = (
        times[i - 1]
        for i in range(32, len(times) + 1)
        if fmean(returns[i - 32 : i]) >= float(target)
    )
    return play(Metered(source.make(cpu, evaluation=True), 1), act, recipe) | {
        "whole": size / median(whole for whole, _ in spans),
        "own": size / median(whole - inside for whole, inside in spans),
        "target": next((at - began for at in reached), None),
        "seconds": env.rollouts[-1][0] - began,
    }


def run(system, *arguments, **tuning):
    tuning |= {} if system == "etude" else TUNED_ALLOCATOR
    return json.loads(measure(__file__, "trial", system, *arguments, **tuning)[0])


def speed(cases, overrides):
    """Actions a second: the median update of each seed, then the median seed.

    A peer gets the better of one thread and all of them.
    """
    first = True
    for name, peer, *own in (case for case in SPEED if not cases or case[0] in cases):
        for width, steps in ((64, 16), (512, 6)):
            keys = [*own, f"policy.hidden=[{width},{width}]", f"steps={steps}", "eval.max_length=1"]
            sides = (("etude", {}), (peer, {}), (peer, {"OMP_NUM_THREADS": "1"}))
            runs = [
                [
                    run(who, name, "inf", *keys, f"seed={seed}", *overrides, **how)
                    for who, how in sides
                ]
                for seed in range(3)
            ]
            row = {"environment": name, "peer": peer, "width": width}
            for key, label in (("own", "without the environment"), ("whole", "with it")):
                ours, *others = (
                    median(one[key] for one in side) for side in zip(*runs, strict=True)
                )
                theirs = max(others)
                row[label] = f"{ours:,.0f} against {theirs:,.0f}: {ours / theirs:.2f}x"
            print_row(row, first)
            first = False


def learning(cases, overrides):
    for name in cases or LEARNING:
        peer, target, seeds, *own = LEARNING[name]
        for system in ("etude", peer):
            runs = [run(system, name, target, *own, f"seed={seed}", *overrides) for seed in seeds]
            row = {"environment": name, "system": system}
            for key in (
                "reward",
                *(key for key in runs[0] if key.startswith("env/")),
                "target",
                "seconds",
            ):
                row[key] = ", ".join("never" if r[key] is None else f"{r[key]:.4g}" for r in runs)
            print_row(row, system == "etude")


if __name__ == "__main__":
    mode, *words = sys.argv[1:]
    if mode == "trial":
        with redirect_stdout(sys.stderr):
            result = trial(*words)
        print(json.dumps(result))
    else:
        cases = [word for word in words if "=" not in word]
        {"speed": speed, "learning": learning}[mode](cases, [w for w in words if "=" in w])
