"""What training and evaluation on preferences share: the reference, KTO's baseline, the figures."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.preferences import PreferenceLoss
from etude.algorithms.traces import Trace
from etude.core.engines import Branch, Datum, ForwardOutput, Learner, Scores
from etude.core.intervals import interval
from etude.core.scores import accuracy
from etude.system import files
from etude.training.config import REFERENCE, Recipe
from etude.training.metrics import mean
from etude.training.policies import LoadedPolicy


class ReferenceScorer:
    """The reference's log-probs. Each row's are computed when first needed, and never again.

    They are kept in `path`, so that a resumed run reads the very same numbers.
    """

    def __init__(
        self, recipe: Recipe, policies: Mapping[str, LoadedPolicy], path: Path | None = None
    ) -> None:
        self._config, self._policies, self._path = recipe.algorithm, policies, path
        self._is_separate = REFERENCE in recipe.scorers
        self._known: dict[str, NDArray[np.float32]] = {}
        for line in files.scan_lines(path) if path else ():
            with suppress(ValueError, TypeError):  # a damaged line is computed again
                for key, text in (line.parse() or {}).items():
                    self._known[key] = np.frombuffer(base64.b64decode(text), np.float32)

    def add_inputs(self, traces: Sequence[Trace], policy: str) -> None:
        """Give a batch's traces their `reference_logprobs`, and for KTO their `baseline_kl`."""
        if not traces:
            return
        student = self._policies[policy]
        keys = [_key(trace.branches) for trace in traces]
        new = {
            key: Datum(trace.branches)
            for key, trace in zip(keys, traces, strict=True)
            if len(self._known.get(key, ())) != trace.size
        }
        mismatched = []
        if self._config.learns_from == "labels" and len(traces) > 1:
            mismatched = _mismatched(traces, student.max_context)
        scored = self._forward([*new.values(), *mismatched], student.learner)
        self._keep(dict(zip(new, scored, strict=False)))
        for key, trace in zip(keys, traces, strict=True):
            trace.put("reference_logprobs", self._known[key])
        if self._config.learns_from == "labels":
            baseline = 0.0
            if mismatched:
                own = np.concatenate(student.learner.forward(mismatched, 1.0).logprobs)
                total = (own - np.concatenate(scored[len(new) :])).sum(dtype=np.float64)
                baseline = max(total / sum(len(datum.branches) for datum in mismatched), 0.0)
            for trace in traces:
                trace.put("baseline_kl", baseline)

    def _forward(self, data: Sequence[Datum], student: Learner) -> list[NDArray[np.float32]]:
        if not data:
            return []
        if self._is_separate:
            return self._policies[REFERENCE].learner.forward(data, 1.0).logprobs
        return student.forward(data, 1.0, reference=True).logprobs

    def _keep(self, found: Mapping[str, NDArray[np.float32]]) -> None:
        self._known |= found
        if found and self._path:
            line = {key: base64.b64encode(each.tobytes()).decode() for key, each in found.items()}
            files.append_line(self._path, line, sync=False)


def _key(branches: Sequence[Branch]) -> str:
    return xxhash.xxh3_128_hexdigest(repr([(b.tokens, b.targets) for b in branches]).encode())


def _mismatched(traces: Sequence[Trace], max_context: int) -> list[Datum]:
    """Each prompt with the replies of the trace before it, on which KTO estimates the KL."""
    data = []
    for trace, other in zip(traces, [traces[-1], *traces], strict=False):
        opening = trace.branches[0]
        prompt = opening.tokens[: opening.targets[0]]
        branches = []
        for thread in dict.fromkeys(turn.thread for turn in other.turns):
            turns = [turn for turn in other.turns if turn.thread == thread]
            start, number = turns[0].start, turns[0].branch
            tokens = [*prompt, *other.episode.branches[number][start:]][:max_context]
            places = (i for turn in turns if turn.branch == number for i in turn.targets)
            targets = [i for place in places if (i := place - start + len(prompt)) < len(tokens)]
            branches.append(Branch(tokens, targets, [*opening.images, *other.episode.images]))
        data.append(Datum(branches))
    return data


class RowFigures(NamedTuple):
    """What the model makes of one row. A reply that the row lacks has no reward."""

    loss: float
    chosen: float | None
    rejected: float | None
    accuracy: float


def figures_of(
    traces: Sequence[Trace], output: ForwardOutput, config: AlgorithmConfig
) -> list[RowFigures]:
    """Each trace's figures. Its turns get their reply's reward, as `score`, for the log.

    With a user's own loss they are those of the loss that the algorithm's name stands for.
    """
    loss = config.policy_loss()
    if not isinstance(loss, PreferenceLoss):
        loss = AlgorithmConfig(name=config.name).policy_loss()
        assert isinstance(loss, PreferenceLoss)
    found = []
    for i, trace in enumerate(traces):
        logprobs = torch.from_numpy(output.logprobs[i])
        values = torch.from_numpy(output.values[i]) if output.values else None
        inputs = {name: torch.from_numpy(array) for name, array in trace.inputs.items()}
        chosen, rejected = loss.rewards(Scores(logprobs, logprobs, values), inputs)
        rewards = {}
        for turn in trace.turns:
            is_chosen = turn.info["chosen"]
            rewards[is_chosen] = turn.info["score"] = float(chosen if is_chosen else rejected)
        total = float(loss.compare(chosen, rejected, inputs))
        found.append(RowFigures(total, rewards.get(True), rewards.get(False), accuracy(rewards)))
    return found


def summarise_figures(rows: Sequence[RowFigures]) -> dict[str, Any]:
    chosen, rejected = mean(row.chosen for row in rows), mean(row.rejected for row in rows)
    return {
        "accuracy": mean(row.accuracy for row in rows),
        "margin": None if chosen is None or rejected is None else chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }


def evaluate_figures(rows: Sequence[RowFigures]) -> dict[str, Any]:
    """`summarise_figures`, with the validation loss and intervals."""
    losses = [row.loss for row in rows]
    return summarise_figures(rows) | {
        "accuracy_interval": interval([row.accuracy for row in rows]),
        "loss": fmean(losses) if losses else None,
        "loss_interval": interval(losses),
    }
