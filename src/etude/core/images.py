"""An image in a conversation, and the token ids that stand for it.

A model gives every image the same placeholder ids. Etude gives each patch a negative id of its own,
made from the image's hash, so a tree or a cache that is keyed by tokens tells two images apart.
"""

import base64
import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.core.errors import describe
from etude.core.paths import expanded

if TYPE_CHECKING:
    import PIL.Image

MARKER = "<image>"
"""Where a message's content shows the next of its `images`."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_BYTES = 64 << 20
MAX_PIXELS = 50_000_000
PATCH_BITS = 14


class Image:
    """From a file's path, a file's bytes or a Pillow image. A file is read each time it shows."""

    def __init__(self, source: "str | os.PathLike[str] | bytes | PIL.Image.Image") -> None:
        self._source: Path | bytes
        if isinstance(source, str | os.PathLike):
            self._source = expanded(source).absolute()
        else:
            self._source = source if isinstance(source, bytes) else _as_png(source)
        data = self._read()
        self.digest = _digest(data)
        self.name = f"{self.digest}.{str(self._open(data).format).lower()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __getstate__(self) -> dict[str, Any]:
        """Another machine may not have its file."""
        return vars(self) | {"_source": self.data()}

    def __repr__(self) -> str:
        """Also how it is written in a run folder, where it is the path of the image's copy."""
        return f"images/{self.name}"

    @property
    def key(self) -> int:
        """What its patches' ids have in common."""
        return int(self.digest, 16) >> (4 * len(self.digest) - 63 + PATCH_BITS)

    def patches(self, count: int) -> list[int]:
        if count > 1 << PATCH_BITS:
            raise ValueError(f"an image took {count} tokens, over the limit of {1 << PATCH_BITS}")
        return [~(self.key << PATCH_BITS | patch) for patch in range(count)]

    def data(self) -> bytes:
        """The file's content."""
        data = self._read()
        if isinstance(self._source, Path) and _digest(data) != self.digest:
            raise ValueError(f"{self._label} has changed since it was first read")
        return data

    def url(self) -> str:
        kind, data = self.name.partition(".")[2], base64.b64encode(self.data()).decode()
        return f"data:image/{kind};base64,{data}"

    def pixels(self) -> "PIL.Image.Image":
        """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
        opened = self._open(self.data())
        try:
            return _as_shown(opened)
        except OSError as error:
            raise ValueError(f"{self._label} is damaged ({error})") from error

    @property
    def _label(self) -> str:
        return f"the image {self._source}" if isinstance(self._source, Path) else "an image"

    def _read(self) -> bytes:
        source = self._source
        if isinstance(source, Path) and not source.is_file():
            raise ValueError(f"there is no image at {source}")
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MAX_BYTES:
            raise ValueError(f"{self._label} is over the limit of {MAX_BYTES >> 20} MiB")
        try:
            return source.read_bytes() if isinstance(source, Path) else source
        except OSError as error:
            raise ValueError(f"{self._label} could not be read: {describe(error)}") from error

    def _open(self, data: bytes) -> "PIL.Image.Image":
        """Reads only the header."""
        import PIL.Image

        try:
            opened = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
            if opened.width * opened.height <= MAX_PIXELS:
                return opened
        except PIL.Image.DecompressionBombError:
            pass
        except OSError:
            raise ValueError(f"{self._label} is not one of {', '.join(FORMATS)}") from None
        raise ValueError(f"{self._label} is over the limit of {MAX_PIXELS:,} pixels")


def is_picture(value: Any) -> bool:
    """Whether it is an Image or a Pillow image."""
    return isinstance(value, Image) or hasattr(value, "getbands")


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def showing(message: Mapping[str, Any], images: Iterable[Image]) -> dict[str, Any]:
    """The message with these images. Those that its text does not mark go before the text."""
    if not (images := list(images)):
        return dict(message)
    unmarked = max(len(images) - message["content"].count(MARKER), 0)
    return {**message, "content": MARKER * unmarked + message["content"], "images": images}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _as_png(image: "PIL.Image.Image") -> bytes:
    if not hasattr(image, "getbands"):
        raise ValueError(f"an image is a path, bytes or a Pillow image, not {image!r:.60}")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image is over the limit of {MAX_PIXELS:,} pixels")
    file = io.BytesIO()
    _as_shown(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _as_shown(image: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
