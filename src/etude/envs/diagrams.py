"""Drawing geometry tasks that a very small model can learn. Only the picture has the answer."""

import io
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

SIZE = 256
COLOURS = ["navy", "darkred", "darkgreen", "purple", "black", "saddlebrown"]

Point = tuple[float, float]


@dataclass(frozen=True)
class Diagram:
    question: str
    answer: int
    png: bytes


def _draw(corners: list[Point], labels: dict[Point, str], rng: random.Random) -> bytes:
    image = PIL.Image.new("RGB", (SIZE, SIZE), "white")
    pen = PIL.ImageDraw.Draw(image)
    pen.line([*corners, *corners[:2]], fill=rng.choice(COLOURS), width=4, joint="curve")
    for place, text in labels.items():
        pen.text(place, text, fill="black", font=PIL.ImageFont.load_default(34), anchor="mm")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def polygon(rng: random.Random) -> Diagram:
    sides, radius, turn = rng.randint(3, 6), rng.uniform(70, 105), rng.uniform(0, math.tau)
    x, y = (SIZE / 2 + rng.uniform(-15, 15) for _ in range(2))
    angles = [turn + math.tau * i / sides for i in range(sides)]
    corners = [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]
    question = "How many sides does this shape have? Answer with a number."
    return Diagram(question, sides, _draw(corners, {}, rng))


def _rectangle(width: int, height: int, rng: random.Random) -> bytes:
    left, top, right = rng.uniform(15, 35), rng.uniform(60, 80), rng.uniform(165, 190)
    bottom = top + (right - left) * min(max(height / width, 0.35), 1.0)
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    above, beside = ((left + right) / 2, top - 26), (right + 30, (top + bottom) / 2)
    return _draw(corners, {above: str(width), beside: str(height)}, rng)


def side(rng: random.Random) -> Diagram:
    short, long = sorted(rng.sample(range(11, 100), 2))
    question = "How long is the longer side of this rectangle? Answer with a number."
    return Diagram(question, long, _rectangle(long, short, rng))


def area(rng: random.Random) -> Diagram:
    short, long = sorted(rng.sample(range(11, 100), 2))
    question = "What is the area of this rectangle? Multiply the two numbers in the image."
    return Diagram(question, short * long, _rectangle(long, short, rng))


Maker = Callable[[random.Random], Diagram]
TO_READ: list[Maker] = [polygon, side]
TO_CALCULATE: list[Maker] = [area]
