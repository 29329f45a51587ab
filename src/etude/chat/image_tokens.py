"""Images in a prompt: from a message's marks to a template's parts, and then to tokens."""

from collections.abc import Sequence

from etude.chat.tokenizer import SafeTokenizer
from etude.core.images import MARKER, Image
from etude.core.policy import ImageProcessor
from etude.core.task import Message

PLACE = "\U0010fff2"
"""A private-use character, where an image stands. Any other `<image>` is mere text."""


def with_places(message: Message) -> Message:
    text = message["content"].replace(PLACE, "")
    text = text.replace(MARKER, PLACE, len(message.get("images", ())))
    return {key: value for key, value in message.items() if key != "images"} | {"content": text}


def as_parts(message: Message) -> Message:
    """The list of parts that a vision-language model's template reads."""
    parts = []
    for i, text in enumerate(message["content"].split(PLACE)):
        parts += [{"type": "image"}] * bool(i) + [{"type": "text", "text": text}] * bool(text)
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def encode(
    text: str, images: Sequence[Image], codec: SafeTokenizer, eyes: ImageProcessor, continues: bool
) -> list[int]:
    first, *pieces = text.split(eyes.placeholder)
    if len(pieces) != len(images):
        raise ValueError(f"the chat template shows {len(pieces)} of {len(images)} images")
    tokens = codec.encode(first, continues)
    for image, piece in zip(images, pieces, strict=True):
        tokens += eyes.tokens(image) + codec.encode(piece, continues=True)
    return tokens
