"""One episode, laid out for reading."""

import base64
import io
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import PIL.Image

from etude.core.episode import thread_name
from etude.core.images import FORMATS, MAX_BYTES, MAX_PIXELS
from etude.dashboard.library import changes
from etude.dashboard.records import StoredEpisode, format_call, text_of
from etude.dashboard.registry import Missing, RunLocation
from etude.dashboard.tokens import speller
from etude.runs.series import number

LARGEST_SIDE = 1200
TURN_FIELDS = {"policy", "reward", "advantage", "trained", "finish", "info"}


def describe(location: RunLocation, record: StoredEpisode) -> dict[str, Any]:
    spellers = cache(partial(speller, location))

    def turn_at(index: int) -> dict[str, Any]:
        turn = record.turns[index]
        ids = record.branches[turn.branch] if 0 <= turn.branch < len(record.branches) else []
        lead = min(turn.start, 4)  # a token's spelling may depend on the one before
        pieces = spellers(turn.policy)(ids[turn.start - lead : turn.end])[lead:]
        probs = [None if p is None else math.exp(min(p, 0)) for p in turn.logprobs]
        probs += [None] * (len(pieces) - len(probs))
        fields = turn.model_dump(include=TURN_FIELDS)
        return fields | {"context": turn.start, "tokens": list(zip(pieces, probs, strict=False))}

    def messages_of(thread: str, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        turns = record.turns_of(thread)
        for i, message in enumerate(messages):
            yield {
                "role": str(message.get("role")),
                "text": str(message.get("content") or ""),
                "thought": str(message.get("reasoning_content") or ""),
                "calls": [format_call(call) for call in _listed(message.get("tool_calls"))],
                "images": [str(name) for name in _listed(message.get("images"))],
                "turn": turn_at(turns[i]) if i in turns else None,
            }

    def side_of(thread: str) -> str | None:
        """In a preference, whether the conversation is the chosen one, and the model's score."""
        for index in record.turns_of(thread).values():
            info = (record.turns[index].model_extra or {}).get("info")
            if isinstance(info, dict) and isinstance(info.get("chosen"), bool):
                side, score = "chosen" if info["chosen"] else "rejected", number(info.get("score"))
                return side if score is None else f"{side}, scored {score:.3g}"
        return None

    threads = [
        {
            "name": name,
            "side": side_of(name),
            "role": name.partition("#")[0],
            "reward": record.reward_of(name.partition("#")[0]),
            "messages": list(messages_of(name, messages)),
        }
        for name, messages in record.threads().items()
    ]
    fields = record.model_dump(include={"metrics", "tools", "skipped"})
    return record.row() | fields | {"threads": threads, "edits": list(_edits(record))}


def image(location: RunLocation, name: str) -> str:
    """An image as a data URL. It is encoded anew, so that only a picture reaches the page."""
    if not name.startswith("images/") or name.count("/") != 1:
        raise Missing(f"{name!a:.100} is not one of the run's images.")
    try:
        picture = PIL.Image.open(io.BytesIO(location.read(name, MAX_BYTES)), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        data = io.BytesIO()
        picture.convert("RGBA").save(data, "WEBP", quality=90, method=0)
    except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise Missing(f"{name} is damaged.") from error
    return f"data:image/webp;base64,{base64.b64encode(data.getvalue()).decode()}"


def _edits(record: StoredEpisode) -> Iterator[dict[str, Any]]:
    """What a curator did to its library, in the shape of a library's own history."""
    texts: dict[str, str | None] = {}
    for count, turn in enumerate(record.turns, 1):
        info = (turn.model_extra or {}).get("info")
        edits = _listed(info.get("edits")) if isinstance(info, dict) else []
        messages = record.threads().get(thread_name(turn.role, turn.thread), [])
        reply = messages[turn.message] if 0 <= turn.message < len(messages) else {}
        for edit, call in zip(edits, _listed(reply.get("tool_calls")), strict=False):
            try:
                name, arguments = str(edit["name"]), call["function"]["arguments"]
                before = after = texts.get(name)
                if "error" not in edit:
                    text = text_of(arguments) or before
                    after = texts[name] = None if edit["tool"] == "delete_skill" else text
            except (LookupError, TypeError, AttributeError):
                continue
            yield {
                "by": f"turn {count}",
                "name": name,
                "action": str(edit["tool"]).removesuffix("_skill"),
                "error": edit.get("error"),
                "lines": changes(before, after),
            }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
