"""An evaluation's first episode as an animated WebP, which Pillow writes and browsers play."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from etude.control.env import BatchEnv
from etude.core.errors import describe
from etude.system import files

log = logging.getLogger(__name__)

FRAMES_A_SECOND, MAX_SIZE = 25, (640, 480)


class VideoRecorder:
    """Asks an environment for pictures. One that fails to draw costs the run only its video."""

    def __init__(self, env: BatchEnv, seconds: float) -> None:
        self._env, self._pictures = env, list[Image.Image]()
        self._every = max(round(env.hertz / FRAMES_A_SECOND), 1)
        self._actions = round(seconds * env.hertz)

    def record(self, actions_taken: int) -> None:
        if actions_taken >= self._actions or actions_taken % self._every:
            return
        try:
            drawn = self._env.render()
            if drawn is not None:
                self._pictures.append(_picture(drawn))
                return
        except Exception as error:  # no display, no OpenGL, or no pygame
            log.warning("The environment failed to draw: %s", describe(error).splitlines()[0])
        self._actions = 0

    def save(self, path: Path) -> None:
        if not self._pictures:
            return
        first, *rest = self._pictures
        rest = [picture.resize(first.size) for picture in rest]
        duration = round(1000 * self._every / self._env.hertz)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as partial:
            first.save(partial, "WEBP", append_images=rest, save_all=True, duration=duration)


def _picture(drawn: Any) -> Image.Image:
    """A copy that is small enough to keep, since a renderer may reuse its buffer."""
    pixels = np.array(drawn.cpu() if isinstance(drawn, Tensor) else drawn)
    if pixels.dtype != np.uint8 or pixels.ndim != 3:
        raise ValueError(f"It gave {pixels.dtype} of {pixels.shape}, not uint8 of (H, W, 3).")
    picture = Image.fromarray(pixels).convert("RGB")
    picture.thumbnail(MAX_SIZE)
    return picture
