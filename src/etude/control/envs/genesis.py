"""A picture of a Genesis scene that has no camera, since none can be added once it is built."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from etude.control.envs.sketch import AWAY, FAR, INK, NEAR, Sketch

DOG_METRES = 0.7


def draw(scene: Any) -> Image.Image | None:
    """The first copy's moving collision shapes. None if `scene` is not a scene of Genesis."""
    if not type(scene).__module__.startswith("genesis."):
        return None
    solver = scene.rigid_solver
    geoms = [geom for geom in solver.geoms if not geom.is_fixed]
    if not geoms:
        return None
    poses = solver.get_geoms_pos(), solver.get_geoms_quat()
    places, turns = ((pose[0] if scene.n_envs else pose).cpu().numpy() for pose in poses)
    shapes = [places[geom.idx] + _rotated(geom.init_verts, turns[geom.idx]) for geom in geoms]
    # In powers of two, or the picture would zoom at each stride.
    scale = 2 ** np.round(np.log2(np.ptp(np.concatenate(shapes), axis=0).max() / DOG_METRES))
    centre = shapes[0].mean(0)
    sketch = Sketch([*centre[:2], max(0.15 * scale, centre[2] - 0.2 * scale)], scale)
    for shape in shapes:
        sketch.solid(shape * [1, 1, 0], "#dcd8cf")
    for shape in sorted(shapes, key=lambda shape: -shape.mean(0) @ AWAY):
        sketch.solid(shape, NEAR if shape[:, 1].mean() < centre[1] - 0.03 * scale else FAR, INK)
    return sketch.picture


def _rotated(points: NDArray[Any], quaternion: NDArray[Any]) -> NDArray[Any]:
    w, axis = quaternion[0], quaternion[1:]
    return np.asarray(points + 2 * np.cross(axis, np.cross(axis, points) + w * points))
