"""`etude control` beside rsl_rl on Genesis's Go2 example, at the example's own settings.

python benchmarks/control_genesis.py learning | speed EXAMPLE [--envs N] [--steps N] [--small]

EXAMPLE is the folder examples/locomotion of a checkout of Genesis, which is used unchanged. This
Python needs genesis-world and rsl-rl-lib. The example's full size is 4,096 copies and 101 updates.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import torch
from common import print_row

from etude import control
from etude.optim.allocator import retained_memory

LAST_EPISODES = 100
"""As many as rsl_rl's own log averages over."""


class Meter:
    """Times a simulator's steps and keeps its rewards, from outside either system."""

    def __init__(self, env, length):
        self._step, self._length = env.step, length
        self._wait = torch.cuda.synchronize if env.device.type == "cuda" else lambda: None
        self.inside, self.rollouts, self.rewards, self.ends = 0.0, [], [], []

    def step(self, actions):
        self._wait()
        started = time.perf_counter()
        if len(self.rewards) % self._length == 0:
            self.rollouts.append((started, self.inside))
        result = self._step(actions)
        self.rewards.append(result[1].clone())
        self.ends.append(result[2].clone())
        self._wait()
        self.inside += time.perf_counter() - started
        return result

    def figures(self):
        size = self._length * len(self.rewards[0])
        spans = [
            (b[0] - a[0], b[1] - a[1])
            for a, b in zip(self.rollouts[1:], self.rollouts[2:], strict=False)
        ]
        returns, running = [], 0
        for reward, ended in zip(self.rewards, self.ends, strict=True):
            running = running + reward
            returns += running[ended].tolist()
            running = running * ~ended
        return {
            "samples": len(self.rewards) * len(self.rewards[0]),
            "training return": fmean(returns[-LAST_EPISODES:] or [float("nan")]),
            "own": size / median(whole - inside for whole, inside in spans),
            "whole": size / median(whole for whole, _ in spans),
        }


def with_etude(env, settings, steps, seed, out):
    ppo, actor = settings["algorithm"], settings["actor"]
    run = control.train(
        env=lambda: env,
        out=out,
        quiet=True,
        steps=steps,
        seed=seed,
        device=str(env.device),
        policy={
            "hidden": actor["hidden_dims"],
            "activation": actor["activation"],
            "init": "uniform",
            "initial_std": actor["distribution_cfg"]["init_std"],
            "normalize": actor.get("obs_normalization", False),
        },
        rollout={"envs": env.num_envs, "length": settings["num_steps_per_env"]},
        algorithm={
            "gamma": ppo["gamma"],
            "gae_lambda": ppo["lam"],
            "clip": ppo["clip_param"],
            "value_clip": ppo["clip_param"] if ppo["use_clipped_value_loss"] else 0,
            "value_weight": ppo["value_loss_coef"],
            "entropy_weight": ppo["entropy_coef"],
            "epochs": ppo["num_learning_epochs"],
            "minibatches": ppo["num_mini_batches"],
        },
        optimizer={
            "lr": ppo["learning_rate"],
            "schedule": ppo["schedule"],
            "std_space": {"scalar": "linear", "log": "log"}[actor["distribution_cfg"]["std_type"]],
            "eps": 1e-8,  # torch's default, which rsl_rl leaves
            "target_kl": ppo["desired_kl"],
            "max_grad_norm": ppo["max_grad_norm"],
        },
        eval={"every": 0},
    )
    policy = run.policy().to(env.device)
    return lambda groups: policy.act(dict(groups))


def with_rsl_rl(env, settings, steps, seed, out):
    from rsl_rl.runners import OnPolicyRunner

    torch.manual_seed(seed)
    extra = settings["actor"].get("obs_normalization", False)
    with torch.inference_mode():
        env.reset()
    with retained_memory():  # as Etude does for itself
        runner = OnPolicyRunner(env, settings, str(out), device=env.device)
        # Etude plays one rollout for its normalisers. The peer gets it too, and learns from it.
        runner.learn(steps + extra, init_at_random_ep_len=True)
    return runner.get_inference_policy(env.device)


@torch.inference_mode()
def walk(env, act):
    """One episode of the likeliest actions. Nothing in it is random, so one copy says it all."""
    groups, total, speeds, ended = env.reset(), 0.0, [], False
    while not ended:
        speeds.append(float(env.base_lin_vel[0, 0]))
        groups, reward, ended, _ = env.step(act(groups))
        total += float(reward)
    return {"return": total, "seconds upright": len(speeds) * env.dt, "m/s": fmean(speeds)}


SYSTEMS = {"etude": with_etude, "rsl_rl": with_rsl_rl}


def shrink(settings):
    """For both systems: settings that walk within the samples that a CPU can simulate."""
    for network in ("actor", "critic"):
        settings[network] |= {"hidden_dims": [128, 128], "obs_normalization": True}
    settings["algorithm"] |= {"entropy_coef": 0.0, "desired_kl": 0.03}


def trial(env, system, seed, args):
    """Train from a reset. All trials share one scene, since building one takes a minute."""
    from go2_train import get_train_cfg

    settings = get_train_cfg("go2")
    if args.small:
        shrink(settings)
    meter = Meter(env, settings["num_steps_per_env"])
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(env, "step", meter.step),
        redirect_stdout(sys.stderr),
    ):
        out = (args.out or Path(scratch)) / f"{system}-{seed}"
        act = SYSTEMS[system](env, settings, args.steps, seed, out)
    return meter.figures(), act


def learning(make, args):
    """The mean return of the last training episodes, and then one of the likeliest actions."""
    env, single, rows = make(args.envs), make(1), []
    for seed in args.seeds:
        for system in args.systems:
            figures, act = trial(env, system, seed, args)
            rows.append({"system": system, "seed": seed} | figures | walk(single, act))
            shown = {k: f"{v:,.3f}" if isinstance(v, float) else v for k, v in rows[-1].items()}
            print_row(shown, len(rows) == 1)
    means = {
        f"go2/{system} {key}": fmean(row[key] for row in rows if row["system"] == system)
        for system in args.systems
        for key in ("return", "m/s", "own")
    }
    print("RESULT", json.dumps(means))


def speed(make, args):
    """Actions a second, in the median update of the median seed. The sides take turns.

    The peer gets the better of one thread and all.
    """
    env, threads, sides = make(args.envs), torch.get_num_threads(), defaultdict(list)
    for seed in args.seeds:
        sides["Etude"].append(trial(env, "etude", seed, args)[0])
        for count in dict.fromkeys((threads, 1)):
            torch.set_num_threads(count)
            sides[f"rsl_rl, threads = {count}"].append(trial(env, "rsl_rl", seed, args)[0])
        torch.set_num_threads(threads)
        with patch("etude.control.networks.onednn_is_faster", return_value=False):
            sides["Etude, without oneDNN"].append(trial(env, "etude", seed, args)[0])
    for name, trials in sides.items():
        row = {"system": name}
        for key, label in (("own", "without the simulator"), ("whole", "with it")):
            peer = max(median(t[key] for t in own) for n, own in sides.items() if "rsl_rl" in n)
            rates = [one[key] for one in trials]
            by_seed = "; ".join(f"{rate:,.0f}" for rate in rates)
            row[label] = f"{by_seed}: {median(rates) / peer:.2f}x"
        print_row(row, name == "Etude")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("learning", "speed"))
    parser.add_argument("example", type=Path)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=101)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--small", action="store_true", help=shrink.__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, help="keep the runs of `learning` in this folder")
    args = parser.parse_args()
    if not (args.example / "go2_env.py").is_file():
        parser.error(f"{args.example} has no go2_env.py. Name Genesis's examples/locomotion.")
    if args.steps < 3 or (args.out and args.mode == "speed"):
        parser.error("It needs at least 3 steps, and --out is only for `learning`.")
    sys.path.insert(0, os.fspath(args.example))
    import genesis as gs
    from go2_env import Go2Env
    from go2_train import get_cfgs

    # The example's performance_mode would only speed the simulator, and compile anew for each size.
    threads = torch.get_num_threads()
    gs.init(backend=gs.cpu if args.device == "cpu" else gs.gpu, logging_level="warning", seed=1)
    torch.set_num_threads(threads)
    mode = {"learning": learning, "speed": speed}[args.mode]
    mode(lambda count: Go2Env(count, *get_cfgs()), args)


if __name__ == "__main__":
    main()
