"""Signs in a run's logs that it is learning nothing, or not what it seems to.

The terminal and the dashboard ask the same question of the same logs. docs/health.md has the rules.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from etude.runs.columns import Columns, Numbers, number
from etude.runs.folder import (
    CHANGES,
    CONTROL,
    INTERVALS,
    Rows,
    RunFolder,
    between,
    measure_of,
    sound,
)
from etude.runs.recipes import read_table

log = logging.getLogger(__name__)

LEAST_STEPS, RECENT_STEPS = 5, 10
GAP_LIMITS = {"float32": 1e-2, "bfloat16": 0.1}


class Sign(NamedTuple):
    kind: str
    seen: str
    advice: str


class Trend(NamedTuple):
    """Means over the first steps and over the last. NaN, which fails every test, if too few."""

    first: float
    recent: float

    @classmethod
    def of(cls, values: Numbers, opening: int = LEAST_STEPS) -> "Trend":
        values = values[np.isfinite(values)]
        if len(values) < LEAST_STEPS:
            return cls(math.nan, math.nan)
        recent = min(max(len(values) - opening, LEAST_STEPS), RECENT_STEPS)
        return cls(float(values[:opening].mean()), float(values[-recent:].mean()))


@dataclass
class Checkup:
    metrics: Columns
    evals: Rows
    about: Mapping[str, Any]
    recipe: Mapping[str, Any]

    def signs(self) -> list[Sign]:
        found = [*self._evaluation()]
        if self.about.get("kind") == CONTROL:
            return [*found, *self._control()]
        found += [*self._shares(), *self._idle()]
        for name, facts in self.about.get("policies", {}).items():
            suffix = "" if name == "default" else f"/{name}"
            for kind, seen, advice in self._policy(name, suffix, self._gap_limit(name, facts)):
                found.append(Sign(kind + suffix, f"Policy {name}: " * bool(suffix) + seen, advice))
        return found

    def comparable(self) -> Rows:
        """The sound evaluations since the scoring last changed."""
        return sound(between(self.evals, max(self.about.get(CHANGES, ()), default=-1)))

    def _gap_limit(self, policy: str, facts: Mapping[str, Any]) -> float:
        """On a GPU, vLLM serves an adapter at 16 bits, whatever the learner's type."""
        by_vllm = policy == "default" and self.recipe.get("sampler", {}).get("backend") == "vllm"
        adapts = self.recipe.get("model", {}).get("lora_rank")
        if by_vllm and adapts and str(facts.get("device")).startswith("cuda"):
            return GAP_LIMITS["bfloat16"]
        return GAP_LIMITS.get(facts.get("dtype", ""), 0.1)

    def _roles_of(self, policy: str) -> list[str]:
        """Empty unless there are several."""
        cast, keys = self.recipe.get("roles", {}), self.metrics.keys()
        roles = (key.removeprefix("reward/") for key in keys if key.startswith("reward/"))
        return [role for role in roles if cast.get(role, "default") == policy]

    def _progress(self, roles: Sequence[str]) -> float:
        """How much of the way the reward has come to the best that any episode earned."""
        if self.recipe.get("algorithm", {}).get("advantage") == "teacher":
            first, recent = Trend.of(self.metrics["teacher_kl"], opening=3)
            return float(not recent >= first)
        rewards = self.metrics[f"reward/{roles[0]}" if roles else "reward"]
        first, recent = Trend.of(rewards, opening=3)
        tops = self.metrics["reward_max"]
        is_first = np.array_equal(rewards, self.metrics["reward"], equal_nan=True)
        best = np.fmax.reduce(np.fmax(tops, rewards) if is_first else rewards, initial=-np.inf)
        if recent <= first or math.isclose(recent, first):
            return 0.0
        return float((recent - first) / (best - first))

    def _policy(self, name: str, suffix: str, gap_limit: float) -> Iterator[Sign]:
        metrics, roles = self.metrics, self._roles_of(name)
        progress = self._progress(roles)
        # Far enough on, a sure policy and groups that agree are the aim.
        stuck = progress < min(max(metrics.count / 40, 0.2), 0.8)
        first, recent = Trend.of(metrics["entropy" + suffix], opening=1)
        if stuck and len(roles) < 2 and recent < min(0.1 * first, 0.1):  # self-play may draw
            yield Sign(
                "entropy",
                f"Entropy has collapsed from {first:.3g} to {recent:.3g}, with the task unlearned.",
                "Lower optimizer.lr, set algorithm.entropy_weight or kl_weight, and start again "
                "from an earlier checkpoint.",
            )
        if stuck and (silent := Trend.of(metrics["no_signal" + suffix]).recent) > 0.8:
            yield Sign(
                "no_signal",
                f"In {silent:.0%} of recent groups every episode earned the same reward, so there "
                "is nothing to learn from.",
                "The tasks may be too hard or too easy. Read some episodes, or raise "
                "rollout.group_size or rollout.temperature.",
            )
        kls = (kls := metrics["kl" + suffix])[np.isfinite(kls)][-RECENT_STEPS:]
        kl = np.median(kls) if len(kls) >= LEAST_STEPS else 0  # one rare token can swamp a mean
        if kl > (1 if progress < 0.2 else 3):
            yield Sign(
                "kl",
                f"The policy has drifted {kl:.3g} nats a token from the one it started as.",
                "Read episodes for a trick that pays, and raise algorithm.kl_weight.",
            )
        if (drift := Trend.of(metrics["drift" + suffix]).recent) > 0.5:
            yield Sign(
                "drift",
                f"Between sampling and learning, a token's log-prob moves by {drift:.3g}.",
                "Lower rollout.max_staleness or optimizer.lr.",
            )
        gaps = (gaps := metrics["logprob_gap" + suffix])[np.isfinite(gaps)]
        first, recent = Trend.of(gaps, opening=1)
        grows = recent > max(10 * first, 0.1 * gap_limit)
        if grows or (worst := gaps[-RECENT_STEPS:].max(initial=0)) > gap_limit:
            amount = f"{recent:.3g}, up from {first:.3g}" if grows else f"{worst:.3g}"
            yield Sign(
                "gap",
                f"At the same weights, the sampler's and learner's log-probs differ by {amount}.",
                "They should agree, so do not trust this run yet. Try model.dtype = 'float32' and "
                "sampler.backend = 'builtin' to find the cause.",
            )

    def _shares(self) -> Iterator[Sign]:
        episodes = np.maximum(self.metrics["episodes"], 1)
        first, recent = Trend.of(self.metrics["truncated"] / episodes)
        if recent > first + max(0.25, 3 * _doubt(self.metrics["truncated"] / episodes)):
            yield Sign(
                "truncated",
                f"The share of truncated episodes has risen from {first:.0%} to {recent:.0%}.",
                "Read some. Raise rollout.max_tokens or max_turns, or set "
                "algorithm.length_penalty.",
            )
        first, recent = Trend.of(self.metrics["unscored"] / episodes)
        if recent > min(first + max(0.15, 3 * _doubt(self.metrics["unscored"] / episodes)), 0.5):
            yield Sign(
                "unscored",
                f"{recent:.0%} of recent episodes are unscored, against {first:.0%} at first.",
                "Nothing is learned from them, so a policy can escape a low reward that way. Read "
                "their errors, and give a reward to those that are the model's fault.",
            )

    def _evaluation(self) -> Iterator[Sign]:
        name = measure_of(self.evals)
        sign = 1 if name == "reward" else -1
        rows = [row for row in self.comparable() if number(row.get(name)) is not None]
        if len(rows) < 2:
            return
        best, last = max(rows, key=lambda row: sign * row[name]), rows[-1]
        doubt = math.hypot(*(np.ptp(row.get(INTERVALS[name]) or [0]) / 2 for row in (best, last)))
        steps, trained = self.metrics["step"], sign * self.metrics[name]
        then, now = (_around(steps, trained, row["step"]) for row in (best, last))
        gained = now[0] - then[0] > 2 * math.hypot(now[1], then[1])
        spread = np.ptp([row[name] for row in rows])
        apart = last["step"] - max(best["step"], LEAST_STEPS) >= LEAST_STEPS
        if apart and gained and sign * (best[name] - last[name]) > max(doubt, 0.25 * spread):
            yield Sign(
                "evaluation",
                f"From step {best['step']} to {last['step']} the training {name} went from "
                f"{sign * then[0]:.3g} to {sign * now[0]:.3g}, but the evaluation's from "
                f"{best[name]:.3g} to {last[name]:.3g}.",
                "It may be memorising its tasks, or gaming the reward. Compare one task before and "
                "after, train on more tasks, and use RUN@best.",
            )

    def _idle(self) -> Iterator[Sign]:
        """In a synchronous run on one device, the two sides take turns by design."""
        overlaps = self.recipe.get("rollout", {}).get("max_staleness")
        if not (overlaps or self.recipe.get("cluster", {}).get("placement") == "disaggregated"):
            return
        if self.recipe.get("algorithm", {}).get("name") == "sft":  # it has no sampler
            return
        for side, advice in (
            ("learner", "Raise rollout.max_staleness or rollout.concurrency, or add samplers."),
            ("sampler", "Move devices from cluster.samplers to cluster.learners."),
        ):
            waited, whole = (Trend.of(self.metrics[k]).recent for k in (f"{side}_wait", "seconds"))
            if waited > 0.85 * whole:
                yield Sign(
                    f"idle_{side}", f"The {side} is idle {waited / whole:.0%} of the time.", advice
                )

    def _control(self) -> Iterator[Sign]:
        metrics = self.metrics
        key = "action_std" if "action_std" in metrics.keys() else "entropy"  # noqa: SIM118
        first, recent = Trend.of(metrics[key], opening=1)
        steps, rewards = metrics["step"], metrics["reward"]
        then, now = _around(steps, rewards, 0), _around(steps, rewards, metrics.count)
        least = max(0.05 * first, 0.01 * (key == "entropy"))  # it may go within the first update
        if recent < least and now[0] - then[0] <= 2 * math.hypot(now[1], then[1]):
            yield Sign(
                "entropy",
                f"The policy's {key} has collapsed from {first:.3g} to {recent:.3g}, and the "
                "reward has not risen.",
                "Lower optimizer.lr, or raise algorithm.entropy_weight.",
            )
        if (kl := Trend.of(metrics["update_kl"]).recent) > 0.25:
            yield Sign(
                "kl",
                f"Each update moves the policy by a KL of {kl:.3g}; 0.01 is usual.",
                "Lower optimizer.lr or algorithm.epochs, or set optimizer.schedule = 'adaptive'.",
            )


class Monitor:
    """Tells each sign once, while a run trains."""

    def __init__(self, folder: RunFolder, metrics: Rows, evals: Rows) -> None:
        """`evals` is the caller's to add to."""
        self._told: set[str] = set()
        self._checkup = Checkup(
            Columns(metrics), evals, folder.about(), read_table(folder.recipe_file)
        )

    def step(self, row: Mapping[str, Any], check: bool = True) -> None:
        self._checkup.metrics.add(row)
        if check:
            self.check()

    def check(self) -> None:
        for kind, seen, advice in self._checkup.signs():
            if kind not in self._told:
                self._told.add(kind)
                log.warning("%s %s", seen, advice)


def _doubt(values: Numbers) -> float:
    """The standard error of a `Trend`'s change. A fault tends to take a whole group."""
    moves = np.diff(values[np.isfinite(values)])
    return float(moves.std()) * math.sqrt(1 / LEAST_STEPS) if len(moves) else 0.0


def _around(steps: Numbers, values: Numbers, step: int) -> tuple[float, float]:
    """The mean of the few values nearest to a step, and its standard error."""
    known = np.isfinite(values)
    end = max(int(np.searchsorted(steps[known], step, "right")), LEAST_STEPS)
    near = values[known][end - LEAST_STEPS : end]
    if len(near) < LEAST_STEPS:
        return math.nan, math.nan
    # By differences, so that a steady rise does not count as noise.
    return float(near.mean()), float(np.diff(near).std(ddof=1) / math.sqrt(2 * LEAST_STEPS))
