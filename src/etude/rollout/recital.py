"""An episode read from a worked example, with the tokens that sampling it would have given."""

from functools import partial

from etude.core.env import Step
from etude.core.episode import Episode, Turn
from etude.core.errors import InputError, locate
from etude.core.policy import ContextFull, ToolSchema
from etude.core.task import Message, Task
from etude.data.chats import is_taught, tools_of
from etude.data.messages import as_messages
from etude.rollout.chat import ModelPolicy
from etude.rollout.formats import split_thinking
from etude.rollout.stage import Stage, open_env
from etude.rollout.tools import toolboxes


async def recite(stage: Stage, task: Task, seed: int) -> Episode:
    """An example that is too long is skipped whole. It has no reward."""
    role = stage.env_class.roles[0]
    episode = Episode(task.id, {role: None}, part=stage.part)
    name, policy = stage.cast(role)
    assert isinstance(policy, ModelPolicy)
    try:
        messages, episode.tools = await _example(stage, task, seed)
        stage.put_system(messages)
        episode.conversations[role] = messages = list(map(_with_thought_apart, messages))
        chat = policy.chat(episode.tools)
        first = 1 if task.answer is None else len(messages) - 1  # an opening's replies are context
        for i in range(first, len(messages)):
            if is_taught(message := messages[i]):
                turn = Turn(role, name, message["content"], "stop", message=i)
                turn.tool_calls = len(message.get("tool_calls", ()))
                episode.add_turn(turn, *chat.recite(messages[:i], message))
    except ContextFull as error:
        episode.skipped, episode.error = True, str(error)
    except InputError:
        raise
    except Exception as error:
        episode.error = locate(error)
    return episode


def _with_thought_apart(message: Message) -> Message:
    """As a sampled reply is kept, so that each template treats its thinking in its own way."""
    thought, text = split_thinking(message["content"])
    if message["role"] != "assistant" or not thought or not text:
        return message
    return message | {"reasoning_content": thought, "content": text}


async def _example(stage: Stage, task: Task, seed: int) -> tuple[list[Message], list[ToolSchema]]:
    """A whole chat stands as it is. A prompt is opened by the environment, as it is in RL."""
    if task.answer is None:
        return task.messages, tools_of(task.row)
    async with open_env(stage, seed) as (env, caller):
        first = await caller.call(partial(env.reset, task), "reset")
        roles = stage.env_class.roles
        tools = toolboxes(await caller.call(env.tools, "tools"), roles)[roles[0]].schemas
    first = first.observation if isinstance(first, Step) else first
    opening = task.messages if first is None else as_messages(first)
    return [*opening, {"role": "assistant", "content": task.answer}], tools or tools_of(task.row)
