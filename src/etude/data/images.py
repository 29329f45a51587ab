"""Images as rows and messages give them. A fault is a ValueError."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.images import MARKER, Image
from etude.core.paths import expanded
from etude.core.task import Message, is_picture, showing
from etude.data.cells import find, is_blank, nested

IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$", re.I)


def as_images(value: Any, folder: Path | None) -> list[Image]:
    """One image or a list: paths, data URLs, bytes, or the records that `datasets` writes."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['")):
        value = nested(value)
    if isinstance(value, list | tuple):
        return [image for item in value for image in as_images(item, folder)]
    if isinstance(value, Mapping):
        data = find(value, ["source.data", "data"])  # Anthropic's, Gemini's
        if isinstance(data, str):
            return [Image(base64.b64decode(data))]
        names = ["bytes", "image", "image_url", "url", "path", "source"]
        return as_images(find(value, names), folder)
    if isinstance(value, Image):
        return [value]
    if is_blank(value):
        return []
    if not isinstance(value, str):
        return [Image(value)]
    if value.startswith("data:"):
        return [Image(base64.b64decode(value.partition(",")[2]))]
    if folder is None:
        raise ValueError("an image must be sent as a data URL")
    if re.match(r"https?://", value):
        raise ValueError(f"images are not fetched: download {value:.80}, and give its path")
    path = folder / expanded(value.strip().removeprefix("file://"))
    return [Image(path if path.exists() else str(path).replace("\\", "/"))]


def holds_images(value: Any) -> bool:
    """Whether a cell holds images. A column called `image` may well name a container."""
    if isinstance(value, list | tuple):
        return any(map(holds_images, value))
    if isinstance(value, Mapping):
        return any(map(holds_images, value.values()))
    if isinstance(value, str):
        return bool(IMAGE_NAME.search(value.rstrip("\"'] ")))
    return isinstance(value, bytes) or is_picture(value)


def with_images(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """The messages, with a row's images at their marks. The rest go to the first question."""
    free = [
        0 if "images" in m or m["role"] == "assistant" else m["content"].count(MARKER)
        for m in messages
    ]
    first = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
    free[first] += max(len(images) - sum(free), 0)
    left = list(images)
    filled = []
    for message, count in zip(messages, free, strict=True):
        filled.append(showing(message, [*left[:count], *message.get("images", ())]))
        del left[:count]
    return filled
