"""An image in a conversation, and the token ids that stand for it.

A model gives every image the same placeholder ids. Etude gives each patch a negative id of its own,
made from the image's hash, so a tree or a cache that is keyed by tokens tells two images apart.
"""

import base64
import hashlib
import io
import os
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
    """An image, made from a file's path, a file's bytes or a Pillow image.

    A file is not kept in memory, but read again each time that it is needed.
    """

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
        """Pickle the bytes and not the path, since another machine may not have the file."""
        return vars(self) | {"_source": self.data()}

    def __repr__(self) -> str:
        """The path of the image's copy in a run folder. Stored episodes name images by this."""
        return f"images/{self.name}"

    @property
    def key(self) -> int:
        """The hash bits that the token ids of all the image's patches share."""
        return int(self.digest, 16) >> (4 * len(self.digest) - 63 + PATCH_BITS)

    def patches(self, count: int) -> list[int]:
        """The token ids of the image's first `count` patches."""
        if count > 1 << PATCH_BITS:
            raise ValueError(f"an image took {count} tokens, over the limit of {1 << PATCH_BITS}")
        return [~(self.key << PATCH_BITS | patch) for patch in range(count)]

    def data(self) -> bytes:
        """The file's content."""
        data = self._read()
        if isinstance(self._source, Path) and _digest(data) != self.digest:
            raise ValueError(f"{self._label} has changed since it was first read")
        return data

    @classmethod
    def from_url(cls, url: Any) -> "Image":
        """The inverse of `url`. Anything but a data URL is refused, so no file is ever opened."""
        if not isinstance(url, str) or not url.startswith("data:"):
            raise ValueError("an image must be sent inline, as a data URL")
        return cls(base64.b64decode(url.partition(",")[2]))

    def url(self) -> str:
        """The image as a data URL."""
        kind = self.name.partition(".")[2]
        return f"data:image/{kind};base64,{base64.b64encode(self.data()).decode()}"

    def pixels(self) -> "PIL.Image.Image":
        """The image as a viewer shows it: upright, in RGB, and white where it is transparent."""
        opened = self._open(self.data())
        try:
            return _to_rgb(opened)
        except OSError as error:
            raise ValueError(f"{self._label} is damaged ({error})") from error

    @property
    def _label(self) -> str:
        return f"the image {self._source}" if isinstance(self._source, Path) else "an image"

    def _read(self) -> bytes:
        source = self._source
        if isinstance(source, Path) and not source.is_file():
            raise ValueError(f"there is no image at {source}")
        size = source.stat().st_size if isinstance(source, Path) else len(source)
        if size > MAX_BYTES:
            raise ValueError(f"{self._label} is over the limit of {MAX_BYTES >> 20} MiB")
        try:
            return source.read_bytes() if isinstance(source, Path) else source
        except OSError as error:
            raise ValueError(f"{self._label} could not be read: {describe(error)}") from error

    def _open(self, data: bytes) -> "PIL.Image.Image":
        """Open the image, reading only its header."""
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


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _as_png(image: "PIL.Image.Image") -> bytes:
    if not hasattr(image, "getbands"):
        raise ValueError(f"an image is a path, bytes or a Pillow image, not {image!r:.60}")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image is over the limit of {MAX_PIXELS:,} pixels")
    file = io.BytesIO()
    _to_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _to_rgb(image: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
