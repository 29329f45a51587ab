"""An episode read from a worked example, with the tokens that sampling it would have given."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from etude.chat.thinking import split_thinking
from etude.chat.tools import toolboxes
from etude.core.env import Step
from etude.core.episode import Episode, Turn
from etude.core.errors import InputError, locate
from etude.core.policy import ContextFull, ToolSchema
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.data.weights import is_taught
from etude.rollout.context import RolloutContext, open_env
from etude.rollout.policies.model import ModelPolicy


@dataclass(frozen=True)
class Example:
    """All that SFT reads of a task, before any template."""

    messages: list[Message]
    tools: list[ToolSchema]
    taught: list[int]
    """The places of the messages that the loss covers."""


async def tokenize_example(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    """An example that is too long is skipped whole. It has no reward."""
    role = ctx.env_class.roles[0]
    episode = Episode(task.id, {role: None}, part=ctx.part)
    name, policy = ctx.policy_for_role(role)
    assert isinstance(policy, ModelPolicy)
    try:
        example = await example_of(ctx, task, seed, policy.template.traits.inlines_thinking)
        episode.conversations[role] = messages = example.messages
        episode.tools = example.tools
        chat = policy.chat(episode.tools)
        for i in example.taught:
            message = messages[i]
            turn = Turn(role, name, message["content"], "stop", message=i)
            turn.tool_calls = len(message.get("tool_calls", ()))
            if message.get("weight", 1) != 1:
                turn.info["weight"] = message["weight"]
            context, tokens = chat.recite(messages[:i], message)
            given = _prefilled(message.get("prefill", ""), tokens, policy.template.codec.decode)
            episode.add_turn(turn, [*context, *tokens[:given]], tokens[given:])
    except ContextFull as error:
        episode.skipped, episode.error = True, str(error)
    except InputError:
        raise
    except Exception as error:
        episode.error = locate(error)
    return episode


async def example_of(
    ctx: RolloutContext, task: Task, seed: int, inlines_thinking: bool = False
) -> Example:
    """A whole chat stands as it is. A prompt is opened by the environment, as it is in RL."""
    messages, tools = task.messages, task.tools
    if task.answer is not None:
        messages, offered = await opening_of(ctx, task, seed)
        own = {tool["function"]["name"] for tool in tools}
        tools = [*(tool for tool in offered if tool["function"]["name"] not in own), *tools]
        reply = {"role": "assistant", "content": task.answer}
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            begun = messages.pop()["content"]
            if not task.answer.startswith(begun):
                reply["content"] = begun + task.answer
            reply["prefill"] = begun
        messages.append(reply)
    else:
        ctx.put_system(messages)
    if not inlines_thinking:
        messages = list(map(_with_thought_apart, messages))
    first = 1 if task.answer is None else len(messages) - 1  # an opening's replies are context
    return Example(
        messages, tools, [i for i in range(first, len(messages)) if is_taught(messages[i])]
    )


async def opening_of(
    ctx: RolloutContext, task: Task, seed: int
) -> tuple[list[Message], list[ToolSchema]]:
    """The conversation and the tools with which the environment begins the task."""
    role = ctx.env_class.roles[0]
    async with open_env(ctx, seed) as (env, caller):
        first = await caller.call(partial(env.reset, task.copy()), "reset")
        tools = toolboxes(await caller.call(env.tools, "tools"), ctx.env_class, task)[role]
    if isinstance(first, Step):
        first = first.observations.get(role, first.observation)
    messages = task.messages if first is None else as_messages(first)
    if messages:
        ctx.put_system(messages)
    return messages, tools.schemas


def _with_thought_apart(message: Message) -> Message:
    """As a sampled reply is kept, so that each template treats its thinking in its own way."""
    thought, text = split_thinking(message["content"])
    if message["role"] != "assistant" or not thought or not (text or "tool_calls" in message):
        return message
    thoughts = dict.fromkeys(filter(None, [message.get("reasoning_content"), thought]))
    return message | {"reasoning_content": "\n\n".join(thoughts), "content": text}


def _prefilled(prefill: str, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> int:
    """How many of a reply's tokens lie wholly within the beginning that its prompt gave."""
    text, end = decode(tokens) if prefill else "", 0
    # Piece by piece, since a template puts its own white space around a thought's tags.
    for piece in re.split(r"(</?think>)", prefill):
        if (found := text.find(piece.strip(), end)) >= 0:
            end = found + len(piece if text.startswith(piece, found) else piece.strip())
    if not end:
        return 0
    return bisect_right(range(1, len(tokens)), end, key=lambda n: len(decode(tokens[:n])))
