"""Self-distillation's hints: what a teacher is shown that the student was not, and where.

A solution is shown as earlier turns of the conversation, after which the question is asked again.
Quoted inside the question, a solution of several turns leads a model to write them all at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from etude.algorithms.traces import Trace
from etude.chat.template import ChatTemplate
from etude.core.engines import Branch
from etude.core.episode import Turn, thread_name
from etude.core.task import Message, images_in
from etude.core.tree import common_prefix

FEEDBACK = "\n\nFeedback on an earlier attempt:\n\n"


class Hint(NamedTuple):
    solved: list[Message]
    """The question and a solution's turns, or nothing."""
    feedback: str


def hints_for(group: Sequence[Trace], solution: list[Message], solved: float) -> list[Hint]:
    """Each trace's hint, which may be empty.

    With no worked `solution`, one that fails is shown the best episode that solved its task. Any
    `feedback` in its own turns' `info` is shown too.
    """
    passed = [trace for trace in group if _solves(trace, solved)]
    best = max(passed, key=lambda t: (not t.episode.truncated, t.reward), default=None)
    hints = []
    for trace in group:
        shown = []
        if solution:
            shown = [*_exchange(trace)[:1], *solution]
        elif best and not _solves(trace, solved):
            shown = _exchange(best)
        feedback = (str(text) for turn in trace.turns if (text := turn.info.get("feedback")))
        hints.append(Hint(shown, "\n\n".join(feedback)))
    return hints


def with_hint(
    trace: Trace, hint: Hint, template: ChatTemplate, max_context: int
) -> list[Branch] | None:
    """A trace's branches with the hint around its question, and all other tokens as they are.

    None if a branch would be too long, or cannot be written with the hint.
    """
    firsts: dict[int, Turn] = {}
    for turn in trace.turns:
        firsts.setdefault(turn.branch, turn)
    branches = []
    for branch, turn in zip(trace.branches, firsts.values(), strict=True):
        if (asked := _question_of(trace, turn)) is None:
            return None
        messages = _conversation(trace, turn)[: turn.message]
        text = messages[asked]["content"] + (hint.feedback and FEEDBACK + hint.feedback)
        question = messages[asked] | {"content": text}
        hinted = [*messages[:asked], *hint.solved, question, *messages[asked + 1 :]]
        try:
            before, after = (_encode(template, trace, each) for each in (messages, hinted))
        except Exception:  # a template can raise anything, as for a call that has no result
            return None
        end = len(before) - common_prefix(np.array(before[::-1]), np.array(after[::-1]))
        shift = len(after) - len(before)
        fits = branch.targets[-1] + shift < max_context
        if not fits or end > branch.targets[0] or branch.tokens[:end] != before[:end]:
            return None
        branches.append(
            replace(
                branch,
                tokens=[*after[: end + shift], *branch.tokens[end:]],
                targets=[place + shift for place in branch.targets],
                images=[*branch.images, *images_in(hint.solved)],
                routes=None,
            )
        )
    return branches


def _solves(trace: Trace, solved: float) -> bool:
    return trace.episode.rewards[trace.turns[0].role] is not None and trace.reward >= solved


def _conversation(trace: Trace, turn: Turn) -> list[Message]:
    return trace.episode.conversations[thread_name(turn.role, turn.thread)]


def _question_of(trace: Trace, turn: Turn) -> int | None:
    """The index of the last user's message before the first reply in a turn's conversation."""
    first = next(each for each in trace.turns if each.thread == turn.thread)
    opening = _conversation(trace, turn)[: first.message]
    return max((i for i, m in enumerate(opening) if m["role"] == "user"), default=None)


def _exchange(trace: Trace) -> list[Message]:
    """A trace's first conversation, from its question to its last reply."""
    first = trace.turns[0]
    last = max(turn.message for turn in trace.turns if turn.thread == first.thread)
    asked = _question_of(trace, first)
    return [] if asked is None else _conversation(trace, first)[asked : last + 1]


def _encode(template: ChatTemplate, trace: Trace, messages: list[Message]) -> list[int]:
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    text = template.render(messages, trace.episode.tools, sampled=replies)
    return template.encode(text, images_in(messages))
