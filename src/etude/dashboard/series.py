"""Choosing which points of a long series to draw."""

import numpy as np
from numpy.typing import NDArray

from etude.runs.columns import Numbers

MOST_POINTS = 500


def extremes(values: Numbers, most: int = MOST_POINTS) -> NDArray[np.intp]:
    """The places of about `most` finite values: both ends, and each stretch's lowest and highest.

    The line through them looks like the whole series, and no spike is lost.
    """
    known = np.flatnonzero(np.isfinite(values))
    if len(known) <= most:
        return known
    width = -(-len(known) // (most // 2))
    stretches = np.pad(known, (0, -len(known) % width), mode="edge").reshape(-1, width)
    rows, own = np.arange(len(stretches)), values[stretches]
    chosen = [known[[0, -1]], stretches[rows, own.argmin(1)], stretches[rows, own.argmax(1)]]
    return np.unique(np.concatenate(chosen))
