"""The checks on a language model's run, and on its evaluation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from etude.core.engines import vllm_needs_half
from etude.runs.health.check import HealthCheck, HealthWarning
from etude.runs.series import (
    MIN_STEPS,
    TREND_STEPS,
    Level,
    MetricColumns,
    Numbers,
    Trend,
    finite,
    is_rising,
    noise_of_change,
)

MASTERED = 0.9
ON_PREFERENCES = ("dpo", "dpo_norm", "ipo", "kto", "reward")
OFFLINE = ("sft", *ON_PREFERENCES)
"""The algorithms that sample nothing."""
IDLE_REMEDIES = {
    "learner": (
        "a higher rollout.max_staleness",
        "Raise rollout.max_staleness or rollout.concurrency, or add samplers.",
    ),
    "sampler": ("more cluster.learners", "Move devices from cluster.samplers to cluster.learners."),
}


class Progress(NamedTuple):
    """How far a policy's training has come."""

    share: float
    """The share of the way from its first reward to the best that any episode earned."""
    mastered: bool
    """Nearly every task is solved, so a sure policy and groups that agree are the aim."""
    behind: bool
    """It has come less far than a run of its length should have."""
    rising: bool
    """Its last steps earned clearly more than those before."""
    shortfall: float
    """How far its reward is below the best, as a share of the rewards' range."""


class LanguageHealth(HealthCheck):
    """The checks on a language model's training run."""

    def warnings(self) -> list[HealthWarning]:
        last_eval = MetricColumns(self.evals[-1:])
        errors = [*_errors(self.metrics, "recent"), *_errors(last_eval, "the last evaluation's")]
        warnings = [*errors[:1], *self._truncation(self.metrics), *_unscored(self.metrics)]
        for policy, facts in self.about.get("policies", {}).items():
            is_default = policy == "default"
            suffix = "" if is_default else f"/{policy}"
            sampler = self.recipe.get("sampler", {}) if is_default else {}
            limit = gap_limit(facts, sampler, self._setting("model", "lora_rank", 0))
            for warning in (*self._learning(policy, suffix), *self._gap(suffix, limit)):
                warnings.append(warning if is_default else _of_policy(warning, policy))
        return [*warnings, *self._overfitting(), *self._weakening(), *self._idle()]

    def _weakening(self) -> Iterator[HealthWarning]:
        """Warns if the latest weights clearly lose to earlier ones, as self-play's may."""
        for row in self.evals[-1:]:
            for match in row.get("matches", ()):
                wins, losses = match["wins"], match["losses"]
                if losses - wins > 3 * math.sqrt(wins + losses):
                    yield HealthWarning(
                        "rating",
                        "losing to its earlier self",
                        "a larger pool of past selves, or a lower optimizer.lr",
                        f"Against its weights of step {match['against']}, step {row['step']} won "
                        f"{wins} games and lost {losses}.",
                        "It may have forgotten how to beat them. Play a pool of past selves or "
                        "raise its pool_size, or lower optimizer.lr, and use RUN@best.",
                    )
                    return

    def _setting(self, table: str, key: str, default: Any = None) -> Any:
        return self.recipe.get(table, {}).get(key, default)

    def _roles_of(self, policy: str) -> list[str]:
        """The roles that a policy plays. Empty if the run has only one role."""
        roles = (key.removeprefix("reward/") for key in self.metrics if key.startswith("reward/"))
        return [role for role in roles if self._setting("roles", role, "default") == policy]

    def _progress(self, roles: Sequence[str] = ()) -> Progress:
        metrics = self.metrics
        if any(key.startswith("teacher_kl") for key in metrics):
            first, recent = Trend.of(metrics["teacher_kl"], opening=3)
            if recent >= first:
                return Progress(0.0, mastered=False, behind=True, rising=False, shortfall=0.0)
            return Progress(1.0, mastered=True, behind=False, rising=False, shortfall=0.0)
        rewards = metrics[f"reward/{roles[0]}" if roles else "reward"]
        first, recent = Trend.of(rewards, opening=3)
        is_first = np.array_equal(rewards, metrics["reward"], equal_nan=True)
        tops = np.fmax(metrics["reward_max"], rewards) if is_first else rewards
        best = np.fmax.reduce(tops, initial=-np.inf)
        least = np.fmin.reduce(rewards, initial=0.0)
        share = 0.0
        if recent > first and not math.isclose(recent, first):
            share = float((recent - first) / (best - first))
        # Where rewards go beyond rollout.solved, reaching it says nothing.
        solved = self._setting("rollout", "solved", 1.0)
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
        progress = self._progress(roles)
        no_signal = Trend.of(metrics["no_signal" + suffix]).recent
        stuck = Trend.of(metrics["stuck" + suffix]).recent
        if math.isnan(stuck):  # it is logged only where groups are compared
            stuck = no_signal * progress.shortfall
        stalled = stuck >= 0.12 and not progress.mastered and not progress.rising
        entropies = metrics["entropy" + suffix]
        first = Trend.of(entropies, opening=1).first
        now = Level.at(metrics["step"], entropies).mean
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
        if no_signal > 0.8 and (stalled or progress.behind or never_any):
            is_cut = self._setting("rollout", "top_k") or self._setting("rollout", "top_p", 1) < 1
            yield _no_signal(no_signal, progress.mastered, is_cut)
        kls = finite(metrics["kl" + suffix])[-TREND_STEPS:]
        kl = np.median(kls) if len(kls) >= MIN_STEPS else 0  # one rare token can swamp a mean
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
        gaps = finite(self.metrics["logprob_gap" + suffix])
        first, recent = Trend.of(gaps, opening=1)
        grows = recent > max(10 * first, 0.1 * limit)
        worst = gaps[-TREND_STEPS:].max(initial=0)
        if grows or worst > limit:
            amount = f"{recent:.3g}, up from {first:.3g}" if grows else f"{worst:.3g}"
            remedy = "model.dtype = 'float32' and sampler.backend = 'builtin'"
            if self._setting("sampler", "quantization"):
                remedy = "sampling without sampler.quantization"
            yield HealthWarning(
                "gap",
                f"a {'growing' if grows else 'wide'} sampler-learner gap",
                remedy,
                f"At the same weights, the sampler's and learner's log-probs differ by {amount}.",
                f"They should agree, so do not trust this run yet. Try {remedy} to find the cause.",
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
        """Whether truncation costs reward. With a one-word answer, say, it need not."""
        if self._setting("algorithm", "name") in OFFLINE:  # its replies are not sampled
            return False
        rewards = finite(rows["reward"])
        if not len(rewards):
            return False
        best = np.fmax.reduce(rows["reward_max"], initial=rewards.max())
        least, recent = rewards.min(initial=0), rewards[-TREND_STEPS:].mean()
        if recent - least <= (1 - share) * (best - least) + 1e-9:  # the others earn all there is
            return True
        return self._falls_short(recent, best)

    def _falls_short(self, recent: float, best: float) -> bool:
        """Whether the reward is poor, though truncated episodes are paid."""
        progress = self._progress()
        return self.metrics.count >= TREND_STEPS and progress.share < 0.1 and not progress.mastered

    def _idle(self) -> Iterator[HealthWarning]:
        """Warns of an idle engine, unless the sampler and the learner take turns by design."""
        overlaps = self._setting("rollout", "max_staleness")
        if not (overlaps or self._setting("cluster", "placement") == "disaggregated"):
            return
        if self._setting("algorithm", "name") in OFFLINE:  # it has no sampler
            return
        for side, (remedy, advice) in IDLE_REMEDIES.items():
            waited, whole = (Trend.of(self.metrics[k]).recent for k in (f"{side}_wait", "seconds"))
            if waited > 0.85 * whole:
                seen = f"The {side} is idle {waited / whole:.0%} of the time."
                yield HealthWarning(f"idle_{side}", f"an idle {side}", remedy, seen, advice)


class EvaluationHealth(LanguageHealth):
    """The checks on a stored evaluation, which has no steps."""

    def warnings(self) -> list[HealthWarning]:
        row = MetricColumns(self.evals[-1:])
        return [*_errors(row, "its"), *self._truncation(row), *_unscored(row)]

    def _healthy_line(self) -> str:
        return "healthy" if self.evals else "not judged until it has finished"

    def _falls_short(self, recent: float, best: float) -> bool:
        return bool(recent < MASTERED * best)


def gap_limit(facts: Mapping[str, Any], sampler: Mapping[str, Any], lora_rank: int) -> float:
    """The largest healthy `logprob_gap`, by a policy's `device` and `dtype` and its `[sampler]`."""
    if sampler.get("quantization"):
        return 0.2
    by_vllm = sampler.get("backend") == "vllm"
    device, dtype = str(facts.get("device")), facts.get("dtype", "")
    at_16_bits = dtype != "float32" or (by_vllm and vllm_needs_half(device, dtype, lora_rank))
    return 0.1 if at_16_bits else 1e-2


def _no_signal(share: float, too_easy: bool, is_cut: bool) -> HealthWarning:
    seen = (
        f"In {share:.0%} of recent groups every episode earned the same reward, so there is "
        "nothing to learn from."
    )
    if too_easy:
        remedy = "harder tasks in env.data"
        advice = "Every task was solved from the first step. Check the reward, or use harder ones."
    elif is_cut:
        remedy = "a higher rollout.top_p or top_k"
        advice = "A token that is cut is never tried. Raise rollout.top_p or top_k, or set neither."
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
            "Nothing is learned from them. An evaluation counts them as failed, or as missing if "
            "the task is broken or the infrastructure failed. Read their errors; if they timed "
            "out, raise rollout.timeout.",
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
    """Warns of episodes that had no error, and still no reward."""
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
    """`counts` as a share of the last steps' episodes."""
    episodes = np.nansum(rows["episodes"][-TREND_STEPS:])
    return float(np.nansum(counts[-TREND_STEPS:]) / max(episodes, 1))


def _of_policy(warning: HealthWarning, policy: str) -> HealthWarning:
    return warning._replace(
        kind=f"{warning.kind}/{policy}",
        name=f"{warning.name} in policy {policy}",
        seen=f"Policy {policy}: {warning.seen}",
    )
