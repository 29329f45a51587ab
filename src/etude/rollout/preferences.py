"""Tokenising a preference: one episode, with a conversation and a branch for each reply."""

from dataclasses import dataclass, replace

from etude.core.episode import Episode, Group, thread_name
from etude.core.policy import ContextFull
from etude.core.task import Message, Task, images_in
from etude.core.tree import without_padding
from etude.data.cells import find
from etude.data.chats import is_taught
from etude.data.columns import USUAL
from etude.data.preferences import SIDES
from etude.rollout.context import RolloutContext
from etude.rollout.policies.model import ModelPolicy
from etude.rollout.recorder import Recorder, put_system_prompt
from etude.rollout.sft import Example, add_targets, opened, recording_faults, with_thought_apart


@dataclass(frozen=True)
class PreferenceTokenizer:
    """The executor of a run on preferences. A pair with a side that is too long is skipped."""

    pad: int | None = None
    """A reward model's padding token. Such a model scores each conversation only at its end."""

    async def __call__(
        self, ctx: RolloutContext, task: Task, seed: int, group: Group | None
    ) -> list[Episode]:
        if group is not None:
            return group
        episode = Episode(task.id, {ctx.env_class.roles[0]: None}, part=ctx.part)
        recorder = Recorder(ctx, episode)
        with recording_faults(recorder):
            await self._record(recorder, task.copy(), seed)
        return [episode]

    async def _record(self, recorder: Recorder, task: Task, seed: int) -> None:
        episode, role = recorder.episode, recorder.episode.role
        _, policy = recorder.ctx.policy_for_role(role)
        assert isinstance(policy, ModelPolicy)
        inlines_thinking = policy.template.traits.inlines_thinking
        sides = await sides_of(recorder.ctx, task, seed, inlines_thinking)
        tokens = []
        for thread, (side, example) in enumerate(sides.items()):
            episode.conversations[thread_name(role, thread)] = example.messages
            episode.tools = example.tools
            if self.pad is None:
                add_targets(recorder, policy, example, thread)
            else:
                _add_end(recorder, policy, example, thread, self.pad)
            turns = [turn for turn in episode.turns if turn.thread == thread]
            for turn in turns:
                turn.info["chosen"] = side == "chosen"
            tokens.append([episode.branches[turn.branch][: turn.end] for turn in turns])
        if len(tokens) == 2 and tokens[0] == tokens[1]:
            episode.error = "its two replies are equal once the chat template has written them"
        if self.pad is not None and task.answer.get("margin"):
            episode.turns[0].info["margin"] = task.answer["margin"]


async def sides_of(
    ctx: RolloutContext, task: Task, seed: int, inlines_thinking: bool = False
) -> dict[str, Example]:
    """A preference's whole conversations. A prompt of plain text is opened by the environment."""
    prompt, tools = task.messages, task.tools
    if isinstance(task.prompt, str):
        prompt, tools = await opened(ctx, replace(task, answer=find(task, USUAL["answer"])), seed)
    else:
        put_system_prompt(ctx, prompt)
    sides = {}
    for side in filter(task.answer.__contains__, SIDES):
        messages: list[Message] = [*prompt, *task.answer[side]]
        if not inlines_thinking:
            messages = list(map(with_thought_apart, messages))
        taught = [i for i in range(len(prompt), len(messages)) if is_taught(messages[i])]
        sides[side] = Example(messages, tools, taught)
    return sides


def _add_end(
    recorder: Recorder, policy: ModelPolicy, example: Example, thread: int, pad: int
) -> None:
    """Record one target, which stands after the whole conversation and so reads its last state."""
    template, messages = policy.template, example.messages
    text = template.render(messages, example.tools, prompt=False)
    tokens = template.encode(text, images_in(messages))
    if len(tokens) > policy.max_context:
        raise ContextFull(
            f"the example is too long: {len(tokens)} tokens, and the limit is {policy.max_context}"
        )
    tokens = without_padding(tokens, pad)
    recorder.add_target(recorder.episode.role, example.taught[-1], tokens, [pad], thread)
