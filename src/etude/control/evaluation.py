"""Scoring a policy. Each environment plays one episode, so short ones are not over-counted."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etude.control.config import ControlRecipe
from etude.control.env import BatchEnv, Observation
from etude.control.policy import Policy
from etude.control.rollout import call_env, checked_transition
from etude.control.seeds import seeded
from etude.control.video import VideoRecorder
from etude.core.errors import RunError
from etude.core.intervals import interval, with_interval
from etude.system import files


def evaluate(
    env: BatchEnv,
    policy: Policy,
    recipe: ControlRecipe,
    baselines: bool = False,
    out: Path | None = None,
    video: Path | None = None,
) -> dict[str, Any]:
    """A row of evals.jsonl. With `baselines`, the environment's own rules are scored too."""
    row = play(env, partial(policy.act, sample=not recipe.eval.greedy), recipe, out, video)
    rules = call_env(env.baselines) if baselines else None
    if rules:
        row["baselines"] = {name: play(env, rule, recipe) for name, rule in rules.items()}
    return row


def play(
    env: BatchEnv,
    act: Callable[[Observation], Any],
    recipe: ControlRecipe,
    out: Path | None = None,
    video: Path | None = None,
) -> dict[str, Any]:
    """Play one episode in each environment. The first goes to `out` and `video`, if given."""
    count = env.num_envs
    playing = torch.ones(count, dtype=torch.bool, device="cpu")
    totals = {key: torch.zeros_like(playing, dtype=torch.float64) for key in ("reward", "length")}
    recorder = VideoRecorder(env, recipe.eval.video_seconds if video else 0)
    frames, actions_taken = [], []
    with torch.no_grad(), seeded(recipe, "evaluation") as seed:
        observation = call_env(env.reset, seed)
        for taken in range(recipe.eval.max_length):
            actions = act(observation)
            if video and playing[0]:
                recorder.record(taken)
            if out and playing[0]:
                frames.append(call_env(env.frame))
                actions_taken.append(actions)
            step = checked_transition(call_env(env.step, actions), count)
            totals["reward"] += torch.where(playing, step.reward.cpu(), 0)
            totals["length"] += playing
            for key, value in (step.metrics or {}).items():
                before = totals.get(f"env/{key}", torch.nan)
                totals[f"env/{key}"] = torch.where(playing, value.cpu().double(), before)
            playing &= ~step.terminated.cpu().bool()
            if step.truncated is not None:
                playing &= ~step.truncated.cpu().bool()
            observation = step.observation
            if not playing.any():
                break
    faulty = (~totals["reward"].isfinite()).nonzero()
    if len(faulty):
        raise RunError(f"Evaluation environment {int(faulty[0])} gave a reward that is not finite.")
    if video:
        recorder.save(video)
    if out:
        with files.writing(out):
            out.mkdir(parents=True, exist_ok=True)
            env.report(frames, actions_taken, out)
    row: dict[str, Any] = {key: float(values.nanmean()) for key, values in totals.items()}
    ends = interval(totals["reward"].tolist())
    return row | {"reward_interval": ends, "episodes": count, "cut": int(playing.sum())}


def show_evaluation(row: Mapping[str, Any]) -> str:
    text = f"reward {with_interval(row['reward'], row['reward_interval'], '.4g')}"
    text += f" in {row['episodes']} episodes, length {row['length']:.1f}"
    env_metrics = {key[4:]: value for key, value in row.items() if key.startswith("env/")}
    text += "".join(
        f", {key} {value:.4g}" for key, value in env_metrics.items() if value is not None
    )
    if row["cut"]:
        text += f", {row['cut']} cut at eval.max_length"
    others = row.get("baselines", {}).items()
    return text + "".join(f"\n  {name}: {show_evaluation(other)}" for name, other in others)
