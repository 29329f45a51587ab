"""Self-distillation's hints: what a teacher is shown that the student was not, and where."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from etude.algorithms.traces import Trace
from etude.chat.template import ChatTemplate
from etude.core.engines import Branch
from etude.core.episode import Turn, thread_name
from etude.core.task import Message, images_in
from etude.core.tree import common_prefix

SOLUTION = "\n\nA correct solution:\n\n{}"
FEEDBACK = "\n\nFeedback on an earlier attempt:\n\n{}"
REQUEST = "\n\nNow solve the task correctly yourself."


def hints_for(group: Sequence[Trace], solution: str | None, solved: float) -> list[str]:
    """Each trace's hint, or "" if there is none.

    With no worked `solution`, one that fails is shown the best episode that solved its task.
    Any `feedback` in its turns' `info` is shown too.
    """
    passed = [trace for trace in group if _solves(trace, solved)]
    hints = []
    for trace in group:
        shown = solution
        if not shown and passed and not _solves(trace, solved):
            shown = _replies(max(passed, key=lambda t: (not t.episode.truncated, t.reward)))
        feedback = "\n\n".join(str(text) for t in trace.turns if (text := t.info.get("feedback")))
        hint = (SOLUTION.format(shown) if shown else "") + (feedback and FEEDBACK.format(feedback))
        hints.append(hint and hint + REQUEST)
    return hints


def _solves(trace: Trace, solved: float) -> bool:
    return trace.episode.rewards[trace.turns[0].role] is not None and trace.reward >= solved


def _replies(trace: Trace) -> str:
    """What a trace's role said and called, without its thinking."""
    parts = []
    for turn in trace.turns:
        message = _conversation(trace, turn)[turn.message]
        calls = (call["function"] for call in message.get("tool_calls", ()))
        parts += [message["content"].strip(), *(json.dumps(c, ensure_ascii=False) for c in calls)]
    return "\n".join(filter(None, parts))


def _conversation(trace: Trace, turn: Turn) -> list[Message]:
    return trace.episode.conversations[thread_name(turn.role, turn.thread)]


def with_hint(
    trace: Trace, hint: str, template: ChatTemplate, max_context: int
) -> list[Branch] | None:
    """A trace's branches with the hint after the task's question, and all other tokens as they are.

    None if a branch would be too long, or does not begin with its conversation's opening.
    """
    firsts: dict[int, Turn] = {}
    for turn in trace.turns:
        firsts.setdefault(turn.branch, turn)
    branches = []
    for branch, turn in zip(trace.branches, firsts.values(), strict=True):
        opening = next(t.message for t in trace.turns if t.thread == turn.thread)
        messages = _conversation(trace, turn)[: turn.message]
        asked = [i for i, message in enumerate(messages[:opening]) if message["role"] == "user"]
        if not asked:
            return None
        hinted = list(messages)
        hinted[asked[-1]] = hinted[asked[-1]] | {"content": hinted[asked[-1]]["content"] + hint}
        before, after = (_encode(template, trace, turn, each) for each in (messages, hinted))
        start = common_prefix(np.array(before), np.array(after))
        same = common_prefix(np.array(before[start:][::-1]), np.array(after[start:][::-1]))
        end, shift = len(before) - same, len(after) - len(before)
        fits = branch.targets[-1] + shift < max_context
        if not fits or end > branch.targets[0] or branch.tokens[:end] != before[:end]:
            return None
        tokens = [*after[: end + shift], *branch.tokens[end:]]
        targets = [place + shift for place in branch.targets]
        branches.append(replace(branch, tokens=tokens, targets=targets, routes=None))
    return branches


def _encode(template: ChatTemplate, trace: Trace, turn: Turn, messages: list[Message]) -> list[int]:
    sampled = {t.message for t in trace.turns if t.thread == turn.thread}
    text = template.render(messages, trace.episode.tools, sampled=sampled)
    return template.encode(text, images_in(messages))
