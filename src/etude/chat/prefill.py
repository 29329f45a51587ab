"""Replies that are given and not sampled: the start of one for RL, and a whole one for SFT."""

from collections.abc import Collection, Sequence

from etude.chat import thinking
from etude.chat.template import ChatTemplate
from etude.chat.template_guard import REMEDY
from etude.chat.template_traits import MARK, USER, shared_start
from etude.core.errors import InputError
from etude.core.policy import ToolSchema
from etude.core.task import Message

LONGEST_OPENING = 64
"""How many characters at the end of a prompt a finished conversation may lack."""


def prefill_prompt(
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
        return _before_thought(prompt, template) + template.escape(start), start
    marked = {"role": "assistant", "content": f"{start}{MARK} "}
    whole = template.render([*earlier, marked], tools, prompt=False, sampled=sampled)
    prompt, _, after = whole.rpartition(MARK)
    if after.startswith(" "):
        return prompt, start
    return prompt.rstrip(), start.rstrip()  # the template trims what it is given


def teacher_force(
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
    thought = template.escape(reply.get("reasoning_content", "").strip())
    text = _with_thought(template, prompt, text, thought)
    tokens = _until_stop(template, template.tokenizer.encode(text, continues=True), reply)
    if lost := template.guard.lost_from(template.tokenizer.decode(tokens), [reply]):
        raise InputError(
            f"The model's chat template writes the {lost[0].kind} of message {len(messages) + 1} "
            f"({lost[0].text!r:.60}) after the end of the assistant's turn. {REMEDY}"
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
    if len(lacking) > LONGEST_OPENING or template.stop_ids & set(
        template.tokenizer.encode(lacking)
    ):
        return prompt, None
    return prompt, whole[len(shared) :]


def _until_stop(template: ChatTemplate, tokens: list[int], reply: Message) -> list[int]:
    """The tokens up to their first stop token, or with one added."""
    for i, token in enumerate(tokens):
        if token in template.stop_ids:
            return tokens[: i + 1]
    if "tool_calls" in reply and template.reply_format.end_of_call:
        return tokens + template.reply_format.end_of_call[:1]
    return tokens + template.reply_format.end_of_turn


def _before_thought(prompt: str, template: ChatTemplate) -> str:
    """The prompt without the thought that it ends with, be that open or closed and empty."""
    opening, closing = template.traits.thinking_tags
    for tag in (closing, opening):
        if prompt.rstrip().endswith(tag):
            prompt = prompt[: prompt.rindex(tag)]
    return prompt


def _with_thought(template: ChatTemplate, prompt: str, reply: str, thought: str) -> str:
    """The reply with its thought, which a template may drop even if its prompt opens one."""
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
