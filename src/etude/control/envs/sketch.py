"""Drawing a robot over a grid. That needs no OpenGL, which a server seldom has."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

SIZE, PIXELS_PER_METRE = (480, 300), 380
VIEW = np.array([[0.89, -0.45, 0.0], [-0.15, -0.3, -0.94]])
"""From the world to the picture: from the robot's right, a little behind it and above."""
AWAY = np.cross(*VIEW)
ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
AROUND = np.stack([np.cos(ANGLES), np.sin(ANGLES)])
INK, NEAR, FAR = "#30343b", "#1f5fa8", "#8fb0d6"


class Sketch:
    """A picture of the floor around `centre`. `scale` is 1 for a robot the size of a dog."""

    def __init__(self, centre: Any, scale: float = 1.0) -> None:
        self._centre, self._scale = np.array(centre), scale
        self.picture = Image.new("RGB", SIZE, "#f4f2ee")
        self._pen = ImageDraw.Draw(self.picture)
        gap, reach = 0.25 * scale, 1.5 * scale
        x, y = np.round(self._centre[:2] / gap) * gap
        for at in np.linspace(-reach, reach, 13):
            self.line([(x + at, y - reach, 0), (x + at, y + reach, 0)], "#d3cfc6", 1)
            self.line([(x - reach, y + at, 0), (x + reach, y + at, 0)], "#d3cfc6", 1)

    def line(self, points: Any, colour: str, width: int) -> None:
        self._pen.line(self._flat(points).ravel().tolist(), colour, width, joint="curve")

    def solid(self, points: Any, colour: str, edge: str | None = None) -> None:
        """The convex shape around the points."""
        flat = self._flat(points)
        self._pen.polygon(flat[(flat @ AROUND).argmax(0)].ravel().tolist(), colour, edge)

    def caption(self, text: str) -> None:
        self._pen.text((10, 8), text, INK, font_size=14)

    def _flat(self, points: Any) -> NDArray[Any]:
        flat = (np.array(points) - self._centre) @ VIEW.T * (PIXELS_PER_METRE / self._scale)
        return np.asarray(flat + np.array(SIZE) / 2)
