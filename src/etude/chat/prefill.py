"""Replies that are given and not sampled: the start of one for RL, and a whole one for SFT."""

from collections.abc import Collection, Sequence

from etude.chat import thinking
from etude.chat.template import MEND, ChatTemplate
from etude.chat.template_traits import MARK, USER, shared_start
from etude.core.errors import InputError
from etude.core.policy import ToolSchema
from etude.core.task import Message

LONGEST_OPENING = 64
"""How many characters at the end of a prompt a finished conversation may lack."""


def continuing(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[ToolSchema],
    sampled: Collection[int] = (),
) -> tuple[str, str]:
    """The prompt that continues the last message, and the part of the reply that it holds."""
    *earlier, begun = messages
    opening, closing = template.traits.thinking_tags
    start, thought = begun["content"], begun.get("reasoning_content")
    if thought:
        start = f"{opening}\n{thought}" + (f"\n{closing}\n\n{start}" if start else "")
    if not start or thinking.closing_tag(start):
        # A template would put a thought of its own, empty, before one that is still open.
        prompt = template.render(earlier, tools, sampled=sampled)
        if not start:
            return prompt, thinking.opened_thought(prompt)
        return _before_thought(prompt, template) + template.protect(start), start
    marked = {"role": "assistant", "content": f"{start}{MARK} "}
    whole = template.render([*earlier, marked], tools, prompt=False, sampled=sampled)
    prompt, _, after = whole.rpartition(MARK)
    if after.startswith(" "):
        return prompt, start
    return prompt.rstrip(), start.rstrip()  # the template trims what it is given


def teaching(
    template: ChatTemplate, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]
) -> tuple[str, list[int]]:
    """The prompt, and the tokens with which the model would give `reply` after it."""
    prompt, text = _prompt_and_reply(template, messages, reply, tools)
    if text is None:  # the reply makes the template rewrite what came before, as in gpt-oss
        text = _prompt_and_reply(template, [USER], reply, tools)[1]
    if text is None:
        raise InputError(
            "The model's chat template writes a conversation differently once it has a reply, "
            "so the reply cannot be told apart for SFT. Set model.chat_template."
        )
    thought = template.protect(reply.get("reasoning_content", "").strip())
    text = _with_thought(template, prompt, text, thought)
    tokens = _until_stop(template, template.codec.encode(text, continues=True), reply)
    if piece := next(template.lost_from(template.codec.decode(tokens), [reply]), None):
        raise InputError(
            f"The model's chat template writes the {piece.kind} of message {len(messages) + 1} "
            f"({piece.text!r:.60}) after the end of the assistant's turn. {MEND}"
        )
    return prompt, tokens


def _prompt_and_reply(
    template: ChatTemplate, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]
) -> tuple[str, str | None]:
    """The prompt, and the text that the reply adds to it. None if it changes the prompt."""
    prompt = template.render(messages, tools)
    whole = template.render([*messages, reply], tools, prompt=False)
    thinks = reply.get("reasoning_content") or thinking.closing_tag(reply["content"])
    if thinks and not thinking.opened_thought(prompt):
        prompt = _before_thought(prompt, template)
    shared = shared_start(prompt, whole)
    lacking = prompt[len(shared) :]
    if len(lacking) > LONGEST_OPENING or template.stop_ids & set(template.codec.encode(lacking)):
        return prompt, None
    return prompt, whole[len(shared) :]


def _until_stop(template: ChatTemplate, tokens: list[int], reply: Message) -> list[int]:
    if (end := next((i for i, t in enumerate(tokens) if t in template.stop_ids), None)) is not None:
        return tokens[: end + 1]
    after_calls = template.call_endings[:1] if "tool_calls" in reply else []
    return tokens + (after_calls or template.ending)


def _before_thought(prompt: str, template: ChatTemplate) -> str:
    """The prompt without the thought that it ends with, be that open or closed and empty."""
    opening, closing = template.traits.thinking_tags
    for tag in (closing, opening):
        if prompt.rstrip().endswith(tag):
            prompt = prompt[: prompt.rindex(tag)]
    return prompt


def _with_thought(template: ChatTemplate, prompt: str, reply: str, thought: str) -> str:
    """A template may leave a finished reply's thought out, even one that its prompt opens."""
    opening, closing = template.traits.thinking_tags
    if reply.lstrip().startswith(closing + opening):  # the template's empty thought, then this one
        reply = reply.lstrip().removeprefix(closing)
    lost = thought not in (reply.partition(closing)[0] if closing in reply else "")
    if template.traits.thinking_key and closing not in reply:  # it has no tags, as in gpt-oss
        lost = thought not in reply
    if not thinking.opened_thought(prompt):
        if not lost:
            return reply
        return f"{opening}\n{thought}\n{closing}\n\n{reply.lstrip().removeprefix(closing).lstrip()}"
    if reply.lstrip().startswith(opening):
        reply = reply.lstrip().removeprefix(opening)
    if lost:
        return f"{thought}\n{closing}\n\n{reply.removeprefix(closing).lstrip()}"
    return reply if closing in reply else closing + reply
