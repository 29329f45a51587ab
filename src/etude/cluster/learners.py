"""The ranks of a learner, as the one Learner that the loop sees."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etude.cluster.crew import Crew
from etude.cluster.parcel import Parcel
from etude.cluster.worker import Worker
from etude.core.engines import Datum, Loss, Pass
from etude.learner.local import LocalLearner
from etude.learner.mesh import Layout
from etude.learner.packing import deal


class LearnerGroup:
    def __init__(self, crew: Crew, policy: str, layout: Layout) -> None:
        self._crew, self._policy, self._layout = crew, policy, layout
        self._loss: Loss | None = None
        self.changes = 0

    def forward(self, data: Sequence[Datum], temperature: float, reference: bool = False) -> Pass:
        return self._pass(_forward, data, temperature, reference)

    def forward_backward(self, data: Sequence[Datum], temperature: float, loss: Loss) -> Pass:
        if loss is not self._loss:
            self._each(_keep_loss, Parcel.of(loss, "algorithm.loss"))
            self._loss = loss
        return self._pass(_forward_backward, data, temperature)

    def step(self, lr: float) -> float:
        norm: float = self._each(_step, lr)[0]
        self.changes += 1
        return norm

    def save(self, folder: Path) -> None:
        self._each(write, folder.absolute(), "save")

    def export(self, folder: Path) -> None:
        self._each(write, folder.absolute(), "export")

    def load(self, folder: Path) -> None:
        self._each(_load, folder.absolute())
        self.changes += 1

    def _each(self, function: Any, *arguments: Any) -> list[Any]:
        calls = {m: m.run(function, self._policy, *arguments) for m in self._crew.learners}
        return self._crew.call(calls)

    def _pass(self, function: Any, data: Sequence[Datum], *arguments: Any) -> Pass:
        layout = self._layout
        shares = deal(data, layout.ways)
        calls = {
            member: member.run(
                function, self._policy, [data[i] for i in shares[layout.way_of(rank)]], *arguments
            )
            for rank, member in enumerate(self._crew.learners)
        }
        passes: list[Pass] = self._crew.call(calls)
        result = Pass.of(len(data), any(own.values for own in passes))
        for own in passes[:: layout.tensor]:  # each of these has routed other tokens
            result.count_experts(own.expert_tokens)
        for share, own in zip(shares, passes[:: layout.tensor * layout.context], strict=True):
            result.loss += own.loss
            result.tokens_computed += own.tokens_computed
            for place, i in enumerate(share):
                result.logprobs[i] = own.logprobs[place].copy()  # Ray's arrays are read-only
                if own.values:
                    result.values[i] = own.values[place].copy()
        return result


def learner_of(worker: Worker, policy: str) -> LocalLearner:
    learner = worker.engines[policy].learner
    assert learner
    return learner


def write(worker: Worker, policy: str, folder: Path, verb: str, *arguments: Any) -> None:
    """What the first rank writes ends in the driver's `folder`."""
    learner = learner_of(worker, policy)
    place = worker.files.place_for(folder) if learner.leads else folder
    getattr(learner, verb)(place, *arguments)
    worker.files.push(place, folder)


def _forward(worker: Worker, policy: str, *arguments: Any) -> Pass:
    return learner_of(worker, policy).forward(*arguments)


def _forward_backward(
    worker: Worker, policy: str, data: Sequence[Datum], temperature: float
) -> Pass:
    return learner_of(worker, policy).forward_backward(
        data, temperature, worker.kept["loss", policy]
    )


def _keep_loss(worker: Worker, policy: str, parcel: Parcel) -> None:
    worker.kept["loss", policy] = parcel.open(worker.files)


def _step(worker: Worker, policy: str, lr: float) -> float:
    return learner_of(worker, policy).step(lr)


def _load(worker: Worker, policy: str, folder: Path) -> None:
    learner_of(worker, policy).load(worker.files.pull(folder))
    worker.files.drop(folder)
