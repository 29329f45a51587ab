"""SFT tokenisation: turns an example into the episode that sampling it would have given."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from etude.chat.thinking import split_thinking
from etude.chat.tools import toolboxes
from etude.core.env import Step
from etude.core.episode import Episode
from etude.core.errors import InputError, locate
from etude.core.policy import ContextFull, ToolSchema
from etude.core.task import Message, Task
from etude.data.chats import is_taught
from etude.data.messages import as_messages
from etude.rollout.context import RolloutContext, open_env
from etude.rollout.policies.model import ModelPolicy
from etude.rollout.recorder import Recorder, put_system_prompt


@dataclass(frozen=True)
class Example:
    """The messages and tools of an SFT example, before any chat template."""

    messages: list[Message]
    tools: list[ToolSchema]
    taught: list[int]
    """The indices of the messages that the loss covers."""


async def tokenize_example(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    """Make an episode with no reward from an example. One that is too long is skipped whole."""
    role = ctx.env_class.roles[0]
    episode = Episode(task.id, {role: None}, part=ctx.part)
    recorder = Recorder(ctx, episode)
    _, policy = ctx.policy_for_role(role)
    assert isinstance(policy, ModelPolicy)
    with recording_faults(recorder):
        example = await example_of(ctx, task, seed, policy.template.traits.inlines_thinking)
        episode.conversations[role] = example.messages
        episode.tools = example.tools
        add_targets(recorder, policy, example)
    return episode


@contextmanager
def recording_faults(recorder: Recorder) -> Iterator[None]:
    """A row that is too long is skipped, and one that cannot be written costs only its episode."""
    try:
        yield
    except ContextFull as error:
        recorder.skip(error)
    except InputError:
        raise
    except Exception as error:
        recorder.episode.error = locate(error)


def add_targets(recorder: Recorder, policy: ModelPolicy, example: Example, thread: int = 0) -> None:
    """Record each of an example's taught messages as a turn."""
    chat, messages = policy.chat(example.tools), example.messages
    for i in example.taught:
        context, tokens = chat.teacher_force(messages[:i], messages[i])
        prefill = messages[i].get("prefill", "")
        count = _count_prefilled(prefill, tokens, policy.template.tokenizer.decode)
        role = recorder.episode.role
        recorder.add_target(role, i, context + tokens[:count], tokens[count:], thread)


async def example_of(
    ctx: RolloutContext, task: Task, seed: int, inlines_thinking: bool = False
) -> Example:
    """Read a task as an example.

    A whole chat is taken as it is. A prompt with an answer is opened by the environment, as in RL.
    """
    messages, tools = task.messages, task.tools
    if task.answer is not None:
        messages, tools = await opened(ctx, task, seed)
        reply = {"role": "assistant", "content": task.answer}
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            prefill = messages.pop()["content"]
            if not task.answer.startswith(prefill):
                reply["content"] = prefill + task.answer
            reply["prefill"] = prefill
        messages.append(reply)
    else:
        put_system_prompt(ctx, messages)
    if not inlines_thinking:
        messages = list(map(with_thought_apart, messages))
    first = 1 if task.answer is None else len(messages) - 1  # an opening's replies are context
    taught = [i for i in range(first, len(messages)) if is_taught(messages[i])]
    return Example(messages, tools, taught)


async def opened(
    ctx: RolloutContext, task: Task, seed: int
) -> tuple[list[Message], list[ToolSchema]]:
    """`opening_of`, with the row's own tools beside the environment's."""
    messages, offered = await opening_of(ctx, task, seed)
    own = {tool["function"]["name"] for tool in task.tools}
    return messages, [*(t for t in offered if t["function"]["name"] not in own), *task.tools]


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
        put_system_prompt(ctx, messages)
    return messages, tools.schemas


def with_thought_apart(message: Message) -> Message:
    """Move thinking to `reasoning_content`, as in a sampled reply, for the template to place."""
    thought, text = split_thinking(message["content"])
    if message["role"] != "assistant" or not thought or not (text or "tool_calls" in message):
        return message
    thoughts = dict.fromkeys(filter(None, [message.get("reasoning_content"), thought]))
    return message | {"reasoning_content": "\n\n".join(thoughts), "content": text}


def _count_prefilled(
    prefill: str, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> int:
    """How many of a reply's tokens lie wholly within the beginning that its prompt gave."""
    if not prefill:
        return 0
    text, end = decode(tokens), 0
    # Piece by piece, since a template puts its own white space around a thought's tags.
    for piece in re.split(r"(</?think>)", prefill):
        found = text.find(piece.strip(), end)
        if found >= 0:
            end = found + len(piece if text.startswith(piece, found) else piece.strip())
    if not end:
        return 0
    return bisect_right(range(1, len(tokens)), end, key=lambda n: len(decode(tokens[:n])))
