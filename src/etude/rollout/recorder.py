"""Putting replies and rewards into an episode's record."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from etude.core.episode import Episode, Turn
from etude.core.errors import InputError, suggest
from etude.core.policy import Reply


def as_reward(value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Number) and not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number or None, not {value!r:.60}")
    if not math.isfinite(reward := float(value)):
        raise ValueError(f"the reward was {reward}")
    return reward


def as_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    values = {str(name): float(value) for name, value in metrics.items() if value is not None}
    return {name: value for name, value in values.items() if math.isfinite(value)}


def check_role(episode: Episode, role: str) -> None:
    if role not in episode.rewards:
        raise InputError(
            f"The environment named the role {role!r}, which is not in its `roles`. "
            + suggest(role, episode.rewards)
        )


def add_reward(episode: Episode, role: str, given: Any) -> None:
    """To the role's total, and to its last turn."""
    check_role(episode, role)
    reward, total = as_reward(given), episode.rewards[role]
    episode.rewards[role] = None if reward is None or total is None else total + reward
    if turn := next((turn for turn in reversed(episode.turns) if turn.role == role), None):
        turn.reward += reward or 0.0


def add_reply(episode: Episode, role: str, policy: str, reply: Reply, message: int) -> Turn:
    """A role that earns no reward is never trained, so its tokens are left out."""
    turn = Turn(role, policy, reply.text, "length" if reply.truncated else "stop")
    turn.tool_calls, turn.message = len(reply.calls), message
    episode.truncated |= reply.truncated and role in episode.rewards
    if reply.sample is None or role not in episode.rewards:
        episode.turns.append(turn)
    else:
        turn.logprobs, turn.versions = reply.sample.logprobs, reply.sample.versions
        episode.add_turn(turn, reply.context, reply.sample.tokens)
    return turn
