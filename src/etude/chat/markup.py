"""Telling the sampler where a reply has its thought and its calls, for a format or a budget."""

import logging
from dataclasses import replace
from functools import cache

from etude.chat import thinking
from etude.chat.template import ChatTemplate
from etude.core.engines import SamplingParams
from etude.core.formats import FormatFailed, ReplyMarkup, Tag

log = logging.getLogger(__name__)

HARMONY_THOUGHT = "<|channel|>analysis<|message|>", "<|end|>"
HARMONY_NEXT = "<|start|>assistant"
HARMONY_ANSWER = "<|channel|>final<|message|>"
HEADERS = {"<|message|>", "<|content_text|>"}
"""A model that has one of these tokens begins each part of a reply with a header."""


def with_markup(
    template: ChatTemplate, sampling: SamplingParams, prompt: str, start: str, has_tools: bool
) -> SamplingParams:
    """`sampling` for a reply that follows `prompt`, which holds its `start` if it is a prefill.

    Raises FormatFailed if the model's replies cannot be held to its format.
    """
    budget = sampling.thinking_budget
    if budget is not None and budget >= sampling.max_tokens:  # it could never be spent
        sampling = replace(sampling, thinking_budget=None)
    if sampling.format is None and sampling.thinking_budget is None:
        return sampling
    traits, added = template.traits, template.tokenizer.added
    is_harmony = {"<|channel|>", "<|message|>"} <= added.keys()
    if not is_harmony and (template.reply_format.split_thinking or added.keys() & HEADERS):
        if sampling.format:
            raise FormatFailed("This model marks its thoughts in a way that no format can follow.")
        _warn_of_budget()  # and not refused, since many agents always send one
        return replace(sampling, thinking_budget=None)

    opening, closing = HARMONY_THOUGHT if is_harmony else traits.thinking_tags
    begun = start or thinking.opened_thought(prompt)
    is_invited = bool(thinking.closing_tag(begun)) or budget is not None
    is_over = not begun and prompt.rstrip().endswith(traits.thinking_tags[1])
    markup = ReplyMarkup(
        answer=_tag(template, HARMONY_ANSWER if is_harmony else ""),
        begun=_tag(template, template.escape(begun)),
    )
    if (is_invited or is_harmony or not traits.inlines_thinking) and not is_over:
        # Models that think in these tags are trained with the blank lines that they have here.
        forced = f"\n{closing}\n\n" if closing == "</think>" else closing
        markup = replace(
            markup,
            opening=_tag(template, opening),
            # Another model would take a blank line for the start of its answer, and have to think.
            blanks_first=not traits.inlines_thinking or begun[:1].isspace(),
            closing=_tag(template, closing),
            forced=_tag(template, forced).tokens,
            resuming=_tag(template, HARMONY_NEXT if is_harmony else ""),
        )
    if has_tools and sampling.format:
        if not (openings := template.reply_format.call_openings):
            raise FormatFailed(
                "This model's tool calls have no tag that tells them from an answer, so a reply "
                "cannot have both tools and an output format."
            )
        markup = replace(markup, calls=tuple(_tag(template, text) for text in openings))
    return replace(sampling, markup=markup)


@cache
def _warn_of_budget() -> None:
    log.warning("The thinking budget is not applied: this model's thoughts cannot be followed.")


def _tag(template: ChatTemplate, text: str) -> Tag:
    tokens = template.tokenizer.encode(text, continues=True) if text else []
    return Tag(text, tuple(tokens))
