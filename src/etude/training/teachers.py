"""Scoring a student's episodes with its teachers, for distillation."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from etude.algorithms.distillation import TopKLoss
from etude.algorithms.estimators import SelfTeacher
from etude.algorithms.traces import Trace
from etude.core.engines import Branch, Datum, TopK
from etude.core.task import Task
from etude.data.chats import solution_of
from etude.training.config import Recipe
from etude.training.hints import hints_for, with_hint
from etude.training.policies import LoadedPolicy

log = logging.getLogger(__name__)

Lessons = list[tuple[Trace, Sequence[Branch]]]
"""Traces, each with its branches as its teacher sees them."""


@dataclass
class Teachers:
    recipe: Recipe
    policies: Mapping[str, LoadedPolicy]
    student: str
    _has_warned: bool = False

    def add_inputs(self, groups: Sequence[Sequence[Trace]], tasks: Sequence[Task]) -> None:
        """Give each group's traces their `teacher_logprobs`, and what a top-k loss reads.

        In self-distillation, a trace with no hint gets none.
        """
        estimator = self.recipe.algorithm.estimator()
        by_teacher: dict[str, Lessons] = defaultdict(list)
        for group, task in zip(groups, tasks, strict=True):
            traces = [trace for trace in group if trace.turns]
            if isinstance(estimator, SelfTeacher):
                by_teacher[self.student] += self._hinted(traces, task, estimator.solution_column)
            else:
                for trace in traces:
                    lesson = trace, trace.datum(replays=False).branches
                    by_teacher[self.recipe.teacher_of(trace.episode.part)].append(lesson)
        for teacher, lessons in by_teacher.items():
            if lessons:
                self._score(teacher, lessons)

    def _hinted(self, traces: Sequence[Trace], task: Task, column: str | None) -> Lessons:
        student, lessons = self.policies[self.student], Lessons()
        hints = hints_for(traces, solution_of(task, column), self.recipe.rollout.solved)
        for trace, hint in zip(traces, hints, strict=True):
            if not any(hint):
                continue
            if branches := with_hint(trace, hint, student.template, student.max_context):
                trace.turns[0].info["hint"] = [message["content"] for message in hint.solved]
                lessons.append((trace, branches))
            elif not self._has_warned:
                self._has_warned = True
                log.warning(
                    "An episode of task %s is not trained on: its hint does not fit in "
                    "rollout.max_context, or in its conversation. The "
                    "metric `hinted` is the share that is.",
                    task.id,
                )
        return lessons

    def _score(self, teacher: str, lessons: Lessons) -> None:
        algorithm, temperature = self.recipe.algorithm, self.recipe.temperature
        loss, traces = algorithm.policy_loss(), [trace for trace, _ in lessons]
        forward = partial(
            self.policies[teacher].learner.forward, reference=algorithm.teaches_itself
        )
        data = [Datum(branches) for _, branches in lessons]
        if not isinstance(loss, TopKLoss):
            output = forward(data, temperature)
        else:
            student = self.policies[self.student]
            vocabulary = student.facts["vocabulary"]
            top_k = TopK(min(loss.top_k, vocabulary), vocabulary)
            if loss.forward:
                output = forward([_asking(datum, top_k) for datum in data], temperature)
                top_ids = output.top_ids
            else:
                own = [_asking(trace.datum(), top_k) for trace in traces]
                top_ids = student.learner.forward(own, temperature).top_ids
                data = [datum.with_top_ids(top_ids[i]) for i, datum in enumerate(data)]
                output = forward(data, temperature)
            for i, trace in enumerate(traces):
                trace.top_ids = top_ids[i]
                trace.inputs["teacher_top_logprobs"] = output.top_logprobs[i]
        for trace, logprobs in zip(traces, output.logprobs, strict=True):
            trace.put("teacher_logprobs", logprobs)


def _asking(datum: Datum, top_k: TopK) -> Datum:
    return Datum([replace(branch, top_k=top_k) for branch in datum.branches])
