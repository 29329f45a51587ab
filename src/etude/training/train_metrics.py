"""What one policy's share of a step showed. docs/runs.md describes each key."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from etude.algorithms.estimators import differ, has_signal
from etude.algorithms.losses import EpisodeLoss, Inputs, k3
from etude.algorithms.traces import Trace
from etude.core.engines import ForwardOutput
from etude.core.episode import Group
from etude.training.metrics import mean


class TrainMetrics:
    def __init__(
        self, played: Sequence[Group], roles: Sequence[str], loss: EpisodeLoss, version: int
    ) -> None:
        self._loss, self._config, self._version = loss, loss.config, version
        sides = [(group, role) for group in played for role in roles if role in group[0].rewards]
        traces = [Trace.of(episode, role) for group, role in sides for episode in group]
        ages = [version - int(t.versions.min()) for t in traces if len(t.versions)]
        self.metrics: dict[str, Any] = {
            "tokens_flat": sum(trace.length for trace in traces),
            "tokens_skipped": 0,
            "tokens_computed": 0,
            "no_signal": self._no_signal(sides),
            # From every sampled token: the learner sees only groups that disagree, a biased sample.
            "entropy": _mean(-t.inputs["sampled_logprobs"] for t in traces if t.inputs),
            "staleness": mean(ages),
            "staleness_max": max(ages, default=0),
        }
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._before: list[tuple[Trace, NDArray[np.float32]]] = []  # under the step's first weights
        self._clipped = self._tokens = 0
        self._routed: list[NDArray[np.int64]] = []

    def note_traces(self, traces: Sequence[Trace], needed: Sequence[Trace]) -> None:
        metrics, inputs = self.metrics, [trace.inputs for trace in traces]
        metrics["tokens_skipped"] = metrics["tokens_flat"] - sum(t.length for t in needed)
        self._before = [(t, t.inputs["old_logprobs"]) for t in needed if "old_logprobs" in t.inputs]
        if self._config.distils:
            metrics["teacher_kl"] = _mean(
                i["sampled_logprobs"] - i["teacher_logprobs"] for i in inputs
            )
        if self._config.has_values:
            metrics["value_error"] = _mean((i["old_values"] - i["returns"]) ** 2 for i in inputs)

    def note_update(
        self, traces: Sequence[Trace], result: ForwardOutput, norm: float, epoch: int
    ) -> None:
        if not self._before:
            self._before = list(zip(traces, result.logprobs, strict=True))
        self._losses.append(result.loss)
        self._norms.append(norm)
        if epoch == 0:
            self.metrics["tokens_computed"] += result.tokens_computed
            self._routed += [] if result.expert_tokens is None else [result.expert_tokens]
        if not self._loss.custom and not self._config.is_sft:
            for trace, logprobs in zip(traces, result.logprobs, strict=True):
                inputs = {name: torch.from_numpy(values) for name, values in trace.inputs.items()}
                self._clipped += count_clipped(self._loss, torch.from_numpy(logprobs), inputs)
                self._tokens += trace.size

    def finish(self) -> dict[str, Any]:
        gaps = [
            (np.abs(logprobs - trace.inputs["sampled_logprobs"]), trace.versions == self._version)
            for trace, logprobs in self._before
            if "sampled_logprobs" in trace.inputs
        ]
        metrics = self.metrics | {
            "logprob_gap": _mean(gap[fresh] for gap, fresh in gaps),
            "drift": _mean(gap[~fresh] for gap, fresh in gaps),
            "clipped": self._clipped / self._tokens if self._tokens else None,
            "loss": mean(self._losses),
            "grad_norm": mean(self._norms) or 0.0,
        }
        if self._config.kl_weight:
            pairs = ((logprobs, t.inputs["reference_logprobs"]) for t, logprobs in self._before)
            metrics["kl"] = _mean(k3(*map(torch.from_numpy, pair)).numpy() for pair in pairs)
        if self._routed:
            routed = np.sum(self._routed, axis=0)
            load = (routed.max(1) / np.maximum(routed.mean(1), 1e-9)).tolist()
            metrics |= {"expert_load": load, "expert_load_max": max(load)}
            metrics["experts_idle"] = float((routed == 0).mean())
        return metrics

    def _no_signal(self, sides: Sequence[tuple[Group, str]]) -> float | None:
        config = self._config
        if config.compares or config.refill:
            return mean(not has_signal(group, [role], config) for group, role in sides)
        rewards = [e.rewards[role] for group, role in sides for e in group]
        return float(config.rewarded and not differ([r for r in rewards if r is not None]))


@torch.enable_grad()
def count_clipped(loss: EpisodeLoss, logprobs: torch.Tensor, inputs: Inputs) -> int:
    """How many tokens have an advantage, and yet no gradient from the policy loss."""
    leaf = logprobs.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss.policy_loss(leaf, inputs).sum(), leaf)
    return int(((gradient == 0) & (inputs["advantages"] != 0)).sum())


def _mean(arrays: Iterable[NDArray[Any]]) -> float | None:
    joined = np.concatenate([np.empty(0), *arrays])
    return float(joined.mean()) if len(joined) else None
