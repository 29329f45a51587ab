"""A model as a policy: from a conversation to the exact tokens that it is sampled after.

A later turn's context is the earlier context, the sampled ids untouched, and then only the text
that the template adds. If the template rewrites what came before (Qwen3 drops old thinking), the
context is rendered afresh, and the episode gains a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from etude.core.engines import Request, Sampler, Sampling
from etude.core.policy import ContextFull, Reply, ToolSchema
from etude.core.task import Message
from etude.rollout.template import MARK, ChatTemplate

THOUGHT_MARK = "\U0010fff1"


@dataclass(frozen=True)
class ModelPolicy:
    template: ChatTemplate
    sampler: Sampler
    max_context: int

    def chat(self, tools: Sequence[ToolSchema]) -> "ModelChat":
        return ModelChat(self, tools)


@dataclass(frozen=True)
class _Said:
    """The last turn."""

    messages: list[Message]
    prompt: str
    tokens: list[int]
    """Its context and its reply, without the stop token."""


class ModelChat:
    def __init__(self, policy: ModelPolicy, tools: Sequence[ToolSchema]) -> None:
        self._policy, self._template, self._tools = policy, policy.template, tools
        self._last: _Said | None = None

    async def reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        template, limit = self._template, self._policy.max_context
        prompt = template.render(messages, self._tools)
        context = self._continued(messages, prompt) or template.codec.encode(prompt)
        if len(context) >= limit:
            raise ContextFull(
                f"the prompt is too long: {len(context)} tokens, and rollout.max_context is {limit}"
            )
        sampling = replace(
            sampling,
            max_tokens=min(sampling.max_tokens, limit - len(context)),
            stop_ids=template.stop_ids,
        )
        (sample,) = await self._policy.sampler.sample([Request(context, sampling, seed)])
        body = sample.tokens[:-1] if sample.tokens[-1] in template.stop_ids else sample.tokens
        self._last = _Said(list(messages), prompt, context + body)
        reply = template.read(template.codec.decode(body), prompt, self._tools)
        return replace(reply, context=context, sample=sample)

    def _continued(self, messages: Sequence[Message], prompt: str) -> list[int] | None:
        """The last turn's tokens and what the template adds after them; None after a rewrite."""
        last, codec = self._last, self._template.codec
        if last is None or not prompt.startswith(last.prompt):
            return None
        said = len(last.messages)
        marked = dict(messages[said])
        if thought := marked.get("reasoning_content"):
            marked["reasoning_content"] = THOUGHT_MARK + thought
        if not marked.get("tool_calls"):
            marked["content"] += MARK
        added = self._template.render([*last.messages, marked, *messages[said + 1 :]], self._tools)
        added = added[len(last.prompt) :]
        if thought and THOUGHT_MARK not in added:
            return None
        if marked.get("tool_calls"):  # these follow the content, so the reply ends at a stop token
            stops = [codec.decode([stop]) for stop in self._template.stop_ids]
            end = min((added.index(stop) for stop in stops if stop and stop in added), default=-1)
            if end < 0 and not self._template.native:
                end = added.rindex("</tool_call>") + len("</tool_call>")
        else:
            end = added.find(MARK) + 1 or -1
        return None if end < 0 else last.tokens + codec.encode(added[end:], continues=True)
