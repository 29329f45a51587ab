"""Signs in a run's logs that it is learning nothing, or not what it seems to.

The terminal and the dashboard ask the same question of the same logs. docs/health.md has the rules.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from etude.runs.columns import MetricColumns, Numbers, number
from etude.runs.folder import (
    CHANGES,
    CONTROL,
    EVALUATION,
    INTERVALS,
    Rows,
    RunFolder,
    between,
    measure_of,
    valid_evals,
)
from etude.runs.recipes import read_table
from etude.runs.trends import LEAST_STEPS, RECENT_STEPS, Level, Trend, is_rising, noise_of_change

GAP_LIMITS = {"float32": 1e-2, "bfloat16": 0.1}
MASTERED = 0.9


class HealthWarning(NamedTuple):
    kind: str
    name: str
    """What is wrong, for the health line."""
    remedy: str
    """The setting to try, for the health line."""
    seen: str
    advice: str


class Progress(NamedTuple):
    """How far a policy's training has come."""

    share: float
    """Of the way from its first reward to the best that any episode earned."""
    mastered: bool
    """Nearly every task is solved, so a sure policy and groups that agree are the aim."""
    behind: bool
    """It has come less far than a run of its length should have."""
    rising: bool
    """Its last steps earned clearly more than those before."""
    shortfall: float
    """How far its reward is below the best, as a share of the rewards' range."""


@dataclass
class HealthCheck:
    metrics: MetricColumns
    evals: Rows
    about: Mapping[str, Any]
    recipe: Mapping[str, Any]

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        recipe = read_table(folder.recipe_file)
        return cls(MetricColumns(folder.metrics()), folder.evals(), folder.about(), recipe)

    def signs(self) -> list[HealthWarning]:
        if self.about.get("kind") == CONTROL:
            return [*self._evaluation(), *self._control()]
        evaluated = MetricColumns(self.evals[-1:])
        if self.about.get("kind") == EVALUATION:
            return [*_errors(evaluated, "its"), *self._truncation(evaluated), *_unscored(evaluated)]
        errors = [*_errors(self.metrics, "recent"), *_errors(evaluated, "the last evaluation's")]
        found = [*errors[:1], *self._truncation(self.metrics), *_unscored(self.metrics)]
        for name, facts in self.about.get("policies", {}).items():
            suffix = "" if name == "default" else f"/{name}"
            own = [*self._learning(name, suffix), *self._gap(suffix, self._gap_limit(name, facts))]
            found += [_of_policy(sign, name) for sign in own] if suffix else own
        return [*found, *self._evaluation(), *self._idle()]

    def line(self, signs: Sequence[HealthWarning]) -> str:
        """The health line: "healthy", or each thing that is wrong with the setting to try."""
        if signs:
            return "; ".join(f"{sign.name} (try {sign.remedy})" for sign in signs)
        if self.about.get("kind") == EVALUATION:
            return "healthy" if self.evals else "not judged until it has finished"
        if self.metrics.count < LEAST_STEPS:
            return f"healthy so far; trends show from step {LEAST_STEPS}"
        return "healthy"

    def comparable(self) -> Rows:
        """The sound evaluations since the scoring last changed."""
        return valid_evals(between(self.evals, max(self.about.get(CHANGES, ()), default=-1)))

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

    def _progress(self, roles: Sequence[str] = ()) -> Progress:
        metrics = self.metrics
        if self.recipe.get("algorithm", {}).get("advantage") == "teacher":
            first, recent = Trend.of(metrics["teacher_kl"], opening=3)
            if recent >= first:
                return Progress(0.0, mastered=False, behind=True, rising=False, shortfall=0.0)
            return Progress(1.0, mastered=True, behind=False, rising=False, shortfall=0.0)
        rewards = metrics[f"reward/{roles[0]}" if roles else "reward"]
        first, recent = Trend.of(rewards, opening=3)
        is_first = np.array_equal(rewards, metrics["reward"], equal_nan=True)
        tops = np.fmax(metrics["reward_max"], rewards) if is_first else rewards
        best, least = np.fmax.reduce(tops, initial=-np.inf), np.fmin.reduce(rewards, initial=0.0)
        share = 0.0
        if recent > first and not math.isclose(recent, first):
            share = float((recent - first) / (best - first))
        # Where rewards go beyond rollout.solved, reaching it says nothing.
        solved = self.recipe.get("rollout", {}).get("solved", 1.0)
        solves = math.isclose(best, solved) and recent >= best - (1 - MASTERED) * (best - least)
        mastered = bool(share >= MASTERED or solves)
        return Progress(
            share,
            mastered,
            behind=not mastered and share < min(max(metrics.count / 40, 0.2), 0.8),
            rising=is_rising(rewards),
            shortfall=float((best - recent) / (best - least)) if best > least else 1.0,
        )

    def _learning(self, policy: str, suffix: str) -> Iterator[HealthWarning]:
        metrics, roles = self.metrics, self._roles_of(policy)
        progress, steps = self._progress(roles), metrics["step"]
        silent = Trend.of(metrics["no_signal" + suffix]).recent
        stuck = Trend.of(metrics["stuck" + suffix]).recent
        if math.isnan(stuck):  # it is logged only where groups are compared
            stuck = silent * progress.shortfall
        stalled = stuck >= 0.12 and not progress.mastered and not progress.rising
        entropies = metrics["entropy" + suffix]
        first, now = Trend.of(entropies, opening=1).first, Level.at(steps, entropies).mean
        collapsed = now < min(first / 4, 0.1) if stalled else now < min(first / 10, 0.1)
        if collapsed and (stalled or progress.behind) and len(roles) < 2:  # self-play may draw
            alike = f"{stuck:.0%} of groups fail alike" if stalled else "the task is unlearned"
            yield HealthWarning(
                "entropy",
                "collapsed entropy",
                "a higher algorithm.exploration, or a lower optimizer.lr",
                f"Entropy has collapsed from {first:.3g} to {now:.3g}, and {alike}.",
                "Raise algorithm.exploration or algorithm.refill, or lower optimizer.lr, and start "
                "again from an earlier checkpoint.",
            )
        never_any = not (metrics["no_signal" + suffix] < 1).any()
        if silent > 0.8 and (stalled or progress.behind or never_any):
            yield _no_signal(silent, too_easy=progress.mastered)
        kls = (kls := metrics["kl" + suffix])[np.isfinite(kls)][-RECENT_STEPS:]
        kl = np.median(kls) if len(kls) >= LEAST_STEPS else 0  # one rare token can swamp a mean
        if kl > (1 if progress.share < 0.2 else 3):
            yield HealthWarning(
                "kl",
                "KL drift",
                "a higher algorithm.kl_weight",
                f"The policy has drifted {kl:.3g} nats a token from the one it started as.",
                "Read episodes for a trick that pays, and raise algorithm.kl_weight.",
            )
        if (drift := Trend.of(metrics["drift" + suffix]).recent) > 0.5:
            yield HealthWarning(
                "drift",
                "stale tokens",
                "a lower rollout.max_staleness",
                f"Between sampling and learning, a token's log-prob moves by {drift:.3g}.",
                "Lower rollout.max_staleness or optimizer.lr.",
            )

    def _gap(self, suffix: str, limit: float) -> Iterator[HealthWarning]:
        gaps = (gaps := self.metrics["logprob_gap" + suffix])[np.isfinite(gaps)]
        first, recent = Trend.of(gaps, opening=1)
        grows = recent > max(10 * first, 0.1 * limit)
        if grows or (worst := gaps[-RECENT_STEPS:].max(initial=0)) > limit:
            amount = f"{recent:.3g}, up from {first:.3g}" if grows else f"{worst:.3g}"
            yield HealthWarning(
                "gap",
                f"a {'growing' if grows else 'wide'} sampler-learner gap",
                "model.dtype = 'float32' and sampler.backend = 'builtin'",
                f"At the same weights, the sampler's and learner's log-probs differ by {amount}.",
                "They should agree, so do not trust this run yet. Try model.dtype = 'float32' and "
                "sampler.backend = 'builtin' to find the cause.",
            )

    def _truncation(self, rows: MetricColumns) -> Iterator[HealthWarning]:
        shares = rows["truncated"] / np.maximum(rows["episodes"], 1)
        first, recent = Trend.of(shares)
        share = _recent_share(rows, rows["truncated"])
        if recent > first + max(0.25, 3 * noise_of_change(shares)):
            seen = f"The share of truncated episodes has risen from {first:.0%} to {recent:.0%}."
        elif share >= 0.2 and self._truncation_costs(rows, share):
            seen = f"{share:.0%} of episodes are truncated by a limit on tokens or turns."
        else:
            return
        yield HealthWarning(
            "truncated",
            "truncation",
            "a higher rollout.max_tokens or max_turns",
            seen,
            "Read some. Raise rollout.max_tokens, max_turns or max_context, or set "
            "algorithm.length_penalty.",
        )

    def _truncation_costs(self, rows: MetricColumns, share: float) -> bool:
        """It does not if cut episodes are paid and the reward rises, as with a one-word answer."""
        if self.recipe.get("algorithm", {}).get("name") == "sft":  # its replies are not sampled
            return False
        rewards = (rewards := rows["reward"])[np.isfinite(rewards)]
        if not len(rewards):
            return False
        best = np.fmax.reduce(rows["reward_max"], initial=rewards.max())
        least, recent = rewards.min(initial=0), rewards[-RECENT_STEPS:].mean()
        if recent - least <= (1 - share) * (best - least) + 1e-9:  # the others earn all there is
            return True
        if self.about.get("kind") == EVALUATION:
            return bool(recent < MASTERED * best)
        progress = self._progress()
        return rows.count >= RECENT_STEPS and progress.share < 0.1 and not progress.mastered

    def _evaluation(self) -> Iterator[HealthWarning]:
        """Training has improved since an earlier evaluation, and the last one has not."""
        name = measure_of(self.evals)
        sign = 1 if name == "reward" else -1
        rows = [row for row in self.comparable() if number(row.get(name)) is not None]
        if len(rows) < 2:
            return
        best, last = max(rows, key=lambda row: sign * row[name]), rows[-1]
        steps, trained = self.metrics["step"], sign * self.metrics[name]
        now, spread = Level.at(steps, trained, last["step"]), np.ptp([row[name] for row in rows])
        for earlier in (best, rows[0], rows[len(rows) // 2]):
            then = Level.at(steps, trained, earlier["step"])
            apart = last["step"] - max(earlier["step"], LEAST_STEPS) >= LEAST_STEPS
            if not (apart and now.is_above(then)):
                continue
            halves = [np.ptp(row.get(INTERVALS[name]) or [0]) / 2 for row in (earlier, last)]
            doubt, gain = math.hypot(*halves), now.mean - then.mean
            followed = sign * (last[name] - earlier[name])
            falls = -followed > max(doubt, 0.25 * spread)
            # Greedy evaluation may be at its ceiling while sampled training catches up with it.
            left_behind = now.mean - sign * last[name] > gain / 2
            flat = followed < gain / 4 and gain - followed > doubt and left_behind
            if falls or flat:
                yield HealthWarning(
                    "evaluation",
                    f"training {name} improves while evaluation does not",
                    "more tasks in env.data, or algorithm.kl_weight",
                    f"From step {earlier['step']} to {last['step']} the training {name} went from "
                    f"{sign * then.mean:.3g} to {sign * now.mean:.3g}, but the evaluation's from "
                    f"{earlier[name]:.3g} to {last[name]:.3g}.",
                    "It may be memorising its tasks, or gaming the reward. Compare one task before "
                    "and after, put more tasks in env.data or set algorithm.kl_weight, and use "
                    "RUN@best.",
                )
                return

    def _idle(self) -> Iterator[HealthWarning]:
        """In a synchronous run on one device, the two sides take turns by design."""
        overlaps = self.recipe.get("rollout", {}).get("max_staleness")
        if not (overlaps or self.recipe.get("cluster", {}).get("placement") == "disaggregated"):
            return
        if self.recipe.get("algorithm", {}).get("name") == "sft":  # it has no sampler
            return
        for side, remedy, advice in (
            (
                "learner",
                "a higher rollout.max_staleness",
                "Raise rollout.max_staleness or rollout.concurrency, or add samplers.",
            ),
            (
                "sampler",
                "more cluster.learners",
                "Move devices from cluster.samplers to cluster.learners.",
            ),
        ):
            waited, whole = (Trend.of(self.metrics[k]).recent for k in (f"{side}_wait", "seconds"))
            if waited > 0.85 * whole:
                seen = f"The {side} is idle {waited / whole:.0%} of the time."
                yield HealthWarning(f"idle_{side}", f"an idle {side}", remedy, seen, advice)

    def _control(self) -> Iterator[HealthWarning]:
        metrics = self.metrics
        key = "action_std" if "action_std" in metrics.keys() else "entropy"  # noqa: SIM118
        first, recent = Trend.of(metrics[key], opening=1)
        steps, rewards = metrics["step"], metrics["reward"]
        then, now = Level.at(steps, rewards, 0), Level.at(steps, rewards)
        least = max(0.05 * first, 0.01 if key == "entropy" else 0)  # it may go in one update
        if recent < least and math.isfinite(now.mean) and not now.is_above(then):
            yield HealthWarning(
                "entropy",
                "collapsed entropy",
                "a lower optimizer.lr, or a higher algorithm.entropy_weight",
                f"The policy's {key} has collapsed from {first:.3g} to {recent:.3g}, and the "
                "reward has not risen.",
                "Lower optimizer.lr, or raise algorithm.entropy_weight.",
            )
        if (kl := Trend.of(metrics["update_kl"]).recent) > 0.25:
            yield HealthWarning(
                "kl",
                "updates that are too large",
                "a lower optimizer.lr",
                f"Each update moves the policy by a KL of {kl:.3g}; 0.01 is usual.",
                "Lower optimizer.lr or algorithm.epochs, or set optimizer.schedule = 'adaptive'.",
            )


def _no_signal(share: float, too_easy: bool) -> HealthWarning:
    seen = (
        f"In {share:.0%} of recent groups every episode earned the same reward, so there is "
        "nothing to learn from."
    )
    if too_easy:
        remedy = "harder tasks in env.data"
        advice = "Every task was solved from the first step. Check the reward, or use harder ones."
    else:
        remedy = "algorithm.refill, or a higher rollout.group_size"
        advice = (
            "The tasks may be too hard or too easy. Read some episodes, set algorithm.refill, or "
            "raise rollout.group_size or rollout.temperature."
        )
    return HealthWarning("no_signal", "groups without signal", remedy, seen, advice)


def _errors(rows: MetricColumns, whose: str) -> Iterator[HealthWarning]:
    errors, skipped = (_recent_share(rows, rows[key]) for key in ("errors", "skipped"))
    if errors >= 0.05:
        yield HealthWarning(
            "errors",
            f"errors in {errors:.0%} of episodes",
            "mending the error that they show, or a higher rollout.timeout",
            f"{errors:.0%} of {whose} episodes ended in an error.",
            "Nothing is learned from them, and an evaluation counts them as failed. Read their "
            "errors; if they timed out, raise rollout.timeout.",
        )
    elif skipped >= 0.05:
        yield HealthWarning(
            "skipped",
            f"prompts that are too long in {skipped:.0%} of episodes",
            "a higher rollout.max_context",
            f"{skipped:.0%} of {whose} episodes were skipped, since their prompts did not fit.",
            "Raise rollout.max_context, or shorten the prompts.",
        )


def _unscored(rows: MetricColumns) -> Iterator[HealthWarning]:
    """Episodes that had no error, and still no reward."""
    counts = rows["unscored"] - np.nan_to_num(rows["errors"]) - np.nan_to_num(rows["skipped"])
    shares = counts / np.maximum(rows["episodes"], 1)
    first, recent = Trend.of(shares)
    if recent > first + max(0.15, 3 * noise_of_change(shares)):
        seen = f"{recent:.0%} of recent episodes are unscored, against {first:.0%} at first."
    elif (share := _recent_share(rows, counts)) > 0.5:
        seen = f"{share:.0%} of episodes are unscored."
    else:
        return
    yield HealthWarning(
        "unscored",
        "unscored episodes",
        "a reward in place of None, or rollout.on_truncation = 'zero'",
        seen,
        "Nothing is learned from them, so a policy can escape a low reward that way. Give a "
        "reward to those that are the model's fault.",
    )


def _recent_share(rows: MetricColumns, counts: Numbers) -> float:
    """Of the last steps' episodes."""
    episodes = np.nansum(rows["episodes"][-RECENT_STEPS:])
    return float(np.nansum(counts[-RECENT_STEPS:]) / max(episodes, 1))


def _of_policy(sign: HealthWarning, policy: str) -> HealthWarning:
    return sign._replace(
        kind=f"{sign.kind}/{policy}",
        name=f"{sign.name} in policy {policy}",
        seen=f"Policy {policy}: {sign.seen}",
    )


def health_line(folder: RunFolder) -> str:
    checkup = HealthCheck.of(folder)
    return checkup.line(checkup.signs())
