"""A thinking budget: when a reply's thought is closed by force. It needs only the reply's text."""

from collections.abc import Callable, Sequence

from etude.core.engines import SamplingParams

Decode = Callable[[Sequence[int]], str]


def first_due(sampling: SamplingParams) -> int | None:
    """The budget, if it can bind. The forced tokens must leave room for one that is sampled."""
    budget, forced = sampling.thinking_budget, sampling.markup.forced
    if budget is None or not forced or budget + len(forced) >= sampling.max_tokens:
        return None
    return budget


def is_overdue(sampling: SamplingParams, reply: Sequence[int], decode: Decode) -> bool:
    """Whether a reply that has spent its budget is in a thought that can still be closed."""
    markup = sampling.markup
    if len(reply) + len(markup.forced) >= sampling.max_tokens:
        return False
    text = (markup.begun.text + decode(reply)).lstrip()
    return text.startswith(markup.opening.text) and markup.closing.text not in text


def may_open(sampling: SamplingParams, reply: Sequence[int], decode: Decode) -> bool:
    """Whether a reply is so short that it may yet turn out to begin with a thought."""
    markup = sampling.markup
    text = (markup.begun.text + decode(reply)).lstrip()
    return len(text) < len(markup.opening.text) and markup.opening.text.startswith(text)
