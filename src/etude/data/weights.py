"""How much of an example is taught: each message's weight. A fault is a ValueError."""

import math
from collections.abc import Sequence
from typing import Any

from etude.core.task import Message
from etude.data.names import is_blank, plain

WEIGHTS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
MASKS = ("mask", "masked")
SPANS = ("train_detail", "training_detail")
"""Axolotl's, which teach a part of a message."""


def is_taught(message: Message) -> bool:
    """As in OpenAI's files, `"weight": 0` makes an assistant's message mere context."""
    said = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and said and message.get("weight", 1) != 0


def untaught(messages: Sequence[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def with_weights(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each assistant's flags turned into one `weight`."""
    prompts = (m for m in messages if m["role"] != "assistant")
    hidden = next((v for m in prompts for k, v in m.items() if plain(k) == "mask"), None)
    weighed = []
    for message in messages:
        flags = {k: v for k, v in message.items() if plain(k) in (*WEIGHTS, *MASKS, *SPANS)}
        own = {key: value for key, value in message.items() if key not in flags}
        if message["role"] == "assistant" and flags:
            weight = math.prod(_factor(plain(key), value, hidden) for key, value in flags.items())
            own["weight"] = int(weight) if weight in (0, 1) else weight
        weighed.append(own)
    return weighed


def _factor(name: str, value: Any, hidden: Any) -> float:
    """`hidden` is the `mask` of a message that is never taught, if the chat has one."""
    if is_blank(value):
        return 1.0
    if name in SPANS:
        raise ValueError(f"a message has `{name}`, and only whole messages can be taught")
    number = _number(name, value)
    if name not in MASKS:
        return number
    if name == "mask" and hidden is not None:
        is_masked = number == _number(name, hidden)
    elif name == "masked" or isinstance(value, bool):
        is_masked = number != 0
    else:
        raise ValueError(
            f"a message's `mask` is {value!r}, which some trainers teach and others skip. Call it "
            "`weight` if 1 is taught, or `masked` if 1 is skipped"
        )
    return 0.0 if is_masked else 1.0


def _number(name: str, value: Any) -> float:
    try:
        number = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"a message's `{name}` is {value!r:.40}, not a number of 0 or more")
    return number
