"""A model as a policy: from a conversation to the exact tokens that it is sampled after.

A later turn's context is the earlier context, the sampled ids untouched, and then only the text
that the template adds. If the template rewrites what came before (Qwen3 drops old thinking), the
context is rendered afresh, and the episode gains a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from etude.core.engines import Generator, Request, Sampling
from etude.core.images import images_in
from etude.core.policy import ContextFull, Reply, ToolSchema
from etude.core.task import Message
from etude.rollout.template import MARK, ChatTemplate

THOUGHT_MARK = "\U0010fff1"


@dataclass(frozen=True)
class ModelPolicy:
    template: ChatTemplate
    sampler: Generator
    max_context: int

    def chat(self, tools: Sequence[ToolSchema]) -> "ModelChat":
        return ModelChat(self, tools)

    async def count(self, text: str) -> int:
        codec = self.template.codec
        return len(codec.encode(codec.protect(text)))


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
        self._family: int | None = None

    async def reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        template, limit = self._template, self._policy.max_context
        prompt, images = template.render(messages, self._tools), images_in(messages)
        context = self._continued(messages, prompt) or template.encode(prompt, images)
        if len(context) >= limit:
            raise ContextFull(
                f"the prompt is too long: {len(context)} tokens, and rollout.max_context is {limit}"
            )
        sampling = replace(
            sampling,
            max_tokens=min(sampling.max_tokens, limit - len(context)),
            stop_ids=template.stop_ids,
        )
        self._family = self._family or hash(tuple(context))
        request = Request(context, sampling, seed, images, family=self._family)
        (sample,) = await self._policy.sampler.sample([request])
        body = self._remember(messages, prompt, context, sample.tokens)
        reply = template.read(template.codec.decode(body), prompt, self._tools)
        return replace(reply, context=context, sample=sample)

    def recite(self, messages: Sequence[Message], reply: Message) -> tuple[list[int], list[int]]:
        """The context and the tokens with which the model would have given `reply`."""
        template, limit = self._template, self._policy.max_context
        prompt, tokens = template.write(messages, reply, self._tools)
        context = self._continued(messages, prompt) or template.encode(prompt, images_in(messages))
        if (length := len(context) + len(tokens)) > limit:
            raise ContextFull(
                f"the example is too long: {length} tokens, and rollout.max_context is {limit}"
            )
        if not context or not tokens:
            raise ValueError("the chat template writes nothing for a reply, or before it")
        self._remember(messages, prompt, context, tokens)
        return context, tokens

    def _remember(
        self, messages: Sequence[Message], prompt: str, context: list[int], reply: list[int]
    ) -> list[int]:
        """Returns the reply without its stop token."""
        body = reply[:-1] if reply[-1] in self._template.stop_ids else reply
        self._last = _Said(list(messages), prompt, context + body)
        return body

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
        if end < 0:
            return None
        images = images_in(messages[said:])
        return last.tokens + self._template.encode(added[end:], images, continues=True)
