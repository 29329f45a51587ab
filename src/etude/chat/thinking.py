"""Telling a reply's thinking from the rest of it, in each family's own markup."""

import re

THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
)
OPENING_TAGS = tuple(opening for opening, _ in THINKING_TAGS)
MARKUP = re.compile("|".join(map(re.escape, (*OPENING_TAGS, "<|"))))
"""A reply in which this matches nothing has no thinking."""
HARMONY_PART = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|end\|>|<\|call\|>|<\|return\|>|\Z)", re.S)
MUSE_PART = re.compile(r"\s*to=([^\s<]+)<\|message\|>(.*?)(?:<\|eom\|>|\Z)", re.S)
INKLING_PART = re.compile(r"(<\|content_\w+\|>)(.*?)(?:<\|end_message\|>|\Z)", re.S)
INKLING_CALL = "<|content_invoke_tool_json|>"


def split_thinking(reply: str) -> tuple[str, str]:
    """The thinking, and the rest. A thought that is never closed leaves no rest."""
    for opening, closing in THINKING_TAGS:
        if reply.lstrip().startswith(opening):
            thinking, _, rest = reply.lstrip().removeprefix(opening).partition(closing)
            return thinking.strip(), rest.lstrip()
    if re.match(r"\s*(to=[^\s<]+\s*)?<\|channel\|>", reply):
        return _split_harmony(reply)
    if MUSE_PART.match(reply):
        parts = MUSE_PART.findall(reply)
        thoughts = [body for recipient, body in parts if recipient == "self"]
        return "\n".join(thoughts), "\n".join(body for to, body in parts if to != "self")
    if re.match(r"[^\s<]*<\|content_(thinking|text|invoke_tool_json)\|>", reply):
        return _split_inkling(reply)
    return "", reply


def opened_thought(prompt: str) -> str:
    """The tag with which a prompt ends by opening a thought, and the blanks after it."""
    for opening in OPENING_TAGS:
        if prompt.rstrip().endswith(opening):
            return prompt[prompt.rindex(opening) :]
    return ""


def closing_tag(thought: str) -> str | None:
    """The tag that closes the thought with which a text begins."""
    start = thought.lstrip()
    return next((closing for opening, closing in THINKING_TAGS if start.startswith(opening)), None)


def after_thought(content: str) -> str:
    """A reply without the thought that it begins with, whose opening tag may be the prompt's."""
    for opening, closing in THINKING_TAGS:
        before, found, rest = content.partition(closing)
        if content.lstrip().startswith(opening) or (found and opening not in before):
            return rest
    return content


def _split_harmony(reply: str) -> tuple[str, str]:
    """gpt-oss writes a row of messages, each with a header that names its channel."""
    if "<|message|>" not in reply:  # the pattern would take quadratic time to find that out
        return "", ""
    thoughts: list[str] = []
    rest: list[str] = []
    for message in HARMONY_PART.finditer(reply):
        header, body = message.groups()
        if " to=" in header:
            rest.append(message[0])
            break
        (thoughts if "analysis" in header else rest).append(body)
    return "\n".join(thoughts), "\n".join(rest)


def _split_inkling(reply: str) -> tuple[str, str]:
    thoughts: list[str] = []
    rest: list[str] = []
    for kind, body in INKLING_PART.findall(reply):
        if kind == "<|content_thinking|>":
            thoughts.append(body)
        else:
            rest.append(kind + body if kind == INKLING_CALL else body)
    return "\n".join(thoughts), "\n".join(rest)
