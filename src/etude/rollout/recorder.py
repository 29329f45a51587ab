"""The rules for recording an episode: turn limits, the system prompt, turns and rewards.

`reset` and `step` (episode.py), `play` (live.py) and SFT (sft.py) all record through here. Each
derives its own seeds. A `Recorder` is used only on its episode's event loop.
"""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.env import EpisodeHooks
from etude.core.episode import FORCED, Episode, Turn, thread_name
from etude.core.errors import EtudeError, InputError, suggest
from etude.core.policy import ChatSession, ContextFull, Reply
from etude.core.task import Message
from etude.rollout.context import RolloutContext

MAX_UNREWARDED_TURNS = 1000
"""The turn limit of a role that earns no reward, such as a judge or a simulated user."""


class OutOfTurns(ContextFull):
    """A role has had its `rollout.max_turns`."""


class Recorder:
    """Writes one episode's turns, and enforces its limits."""

    def __init__(self, ctx: RolloutContext, episode: Episode) -> None:
        self.ctx = ctx
        self.episode = episode
        self.hooks: EpisodeHooks | None = None
        self.limit: str | None = None
        """The limit that ended the episode before its environment did: "turns" or "context"."""
        self._turn_counts: Counter[str] = Counter()

    @property
    def has_rewarded_turn(self) -> bool:
        return any(turn.role in self.episode.rewards for turn in self.episode.turns)

    def check_turn_limit(self, role: str) -> None:
        count, max_turns = self._turn_counts[role], self.ctx.config.max_turns
        if role in self.episode.rewards:
            if count >= max_turns:
                raise OutOfTurns(f"{role} has had its {max_turns} turns (rollout.max_turns)")
        elif count >= MAX_UNREWARDED_TURNS:
            raise EtudeError(f"the role {role!r} was asked over {MAX_UNREWARDED_TURNS:,} times")

    def prepare_prompt(self, role: str, messages: list[Message], system: bool = True) -> None:
        """Apply `env.system_prompt`, unless `system` is false, and then the hooks, in place."""
        if system:
            put_system_prompt(self.ctx, messages)
        if self.hooks and role == self.episode.role:
            self.hooks.edit_prompt(messages)

    async def sample(
        self,
        role: str,
        chat: ChatSession,
        messages: Sequence[Message],
        sampling: SamplingParams,
        seed: int,
    ) -> Reply:
        """Get a reply. The turn counts from the request on, so parallel ones obey the limit."""
        self._turn_counts[role] += 1
        try:
            return await chat.reply(messages, sampling, seed)
        except ContextFull:
            self._turn_counts[role] -= 1
            raise

    def add_reply(self, role: str, reply: Reply, message: int, thread: int = 0) -> Turn:
        """Record a sampled reply, which is message number `message` of its conversation."""
        episode, sample = self.episode, reply.sample
        finish = "length" if reply.truncated else "stop"
        turn = self._new_turn(role, reply.text, finish, len(reply.calls), message)
        turn.thread = thread
        is_rewarded = role in episode.rewards
        if is_rewarded and finish == "length":
            episode.truncated = True
        if is_rewarded and sample is not None:
            turn.logprobs, turn.versions = sample.logprobs, sample.versions
            turn.candidates, turn.routes = sample.candidates, sample.routes
            turn.masks = sample.masks
            if sample.forced:
                turn.info[FORCED] = list(sample.forced)
            episode.add_turn(turn, reply.context, sample.tokens)
        else:  # it is never trained on, so its tokens are left out
            episode.turns.append(turn)
        return turn

    def add_target(
        self,
        role: str,
        message: int,
        context: Sequence[int],
        tokens: Sequence[int],
        thread: int = 0,
    ) -> None:
        """Record message number `message` of an SFT example as if it had been sampled."""
        target = self.episode.conversations[thread_name(role, thread)][message]
        calls = len(target.get("tool_calls", ()))
        turn = self._new_turn(role, target["content"], "stop", calls, message)
        turn.thread = thread
        if target.get("weight", 1) != 1:
            turn.info["weight"] = target["weight"]
        self.episode.add_turn(turn, context, tokens)

    def stop_at(self, error: ContextFull) -> None:
        """End the episode at a limit. One that has had no turn yet is skipped."""
        if self.has_rewarded_turn:
            self.limit = "turns" if isinstance(error, OutOfTurns) else "context"
        else:
            self.skip(error)

    def skip(self, error: ContextFull) -> None:
        self.episode.skipped = True
        self.episode.unscore(str(error))

    def _new_turn(self, role: str, text: str, finish: str, calls: int, message: int) -> Turn:
        policy = self.ctx.policy_for_role(role)[0]
        return Turn(role, policy, text, finish, tool_calls=calls, message=message)


def put_system_prompt(ctx: RolloutContext, messages: list[Message]) -> None:
    """Make `env.system_prompt` the system message, in place.

    With several roles, their own system messages tell them apart, so those follow it.
    """
    if ctx.system_prompt is None:
        return
    content = ctx.system_prompt
    if messages[0]["role"] == "system":
        replaced = messages.pop(0)
        if len(ctx.env_class.roles) > 1:
            content += "\n\n" + replaced["content"]
    messages.insert(0, {"role": "system", "content": content})


def add_reward(episode: Episode, role: str, value: Any) -> None:
    """Add a reward to the role's total and to its last turn. None leaves the role unscored."""
    check_role(episode, role)
    reward, total = as_reward(value), episode.rewards[role]
    episode.rewards[role] = None if reward is None or total is None else total + reward
    if reward and (turn := episode.last_turn(role)):
        turn.reward += reward


def check_role(episode: Episode, role: str) -> None:
    if role not in episode.rewards:
        raise InputError(
            f"The environment named the role {role!r}, which is not in its `roles`. "
            + suggest(role, episode.rewards)
        )


def as_reward(value: Any) -> float | None:
    """Check that a user's reward is a finite number or None."""
    if value is None:
        return None
    if not hasattr(value, "__float__") and not isinstance(value, numbers.Number):
        raise TypeError(f"a reward must be a number or None, not {value!r:.60}")
    reward = float(value)
    if not math.isfinite(reward):
        raise ValueError(f"the reward was {reward}")
    return reward


def as_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Convert a user's metrics to floats, dropping those that are None or not finite."""
    values = {str(name): float(value) for name, value in metrics.items() if value is not None}
    return {name: value for name, value in values.items() if math.isfinite(value)}
