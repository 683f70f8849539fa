"""Groups a scene's triangles into small clusters of neighbours, which can be ruled out at once."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np

CLUSTER_SIZE = 32
_GEOM = mujoco.mjtGeom
MESH, BOX, PLANE = map(int, (_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_BOX, _GEOM.mjGEOM_PLANE))
_CUBE = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SIDES = [[1, 5, 7, 3], [0, 2, 6, 4], [0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6]]
_CUBE_FACES = np.array(_SIDES)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)  # the top comes first
_BITS = 10
# Each number with two zeros put between its bits. Three of these interleave to a Morton code.
_SPREAD = sum((np.arange(2**_BITS) >> bit & 1) << 3 * bit for bit in range(_BITS))


class Clusters(NamedTuple):
    """The triangles of all geoms, in clusters. Faces are numbered geom by geom, as in the model."""

    corners: np.ndarray  # (cluster, corner × axis, lane)
    faces: np.ndarray  # (cluster, lane)
    counts: np.ndarray  # of each cluster's faces; the other lanes repeat the last
    boxes: np.ndarray  # (cluster, 6): the centre and the half sizes
    geoms: np.ndarray  # of each cluster
    first_face: np.ndarray  # of each geom, and then the number of all faces
    is_round: np.ndarray  # of each geom; only the box of such a geom is known


def clustered(model: mujoco.MjModel, geoms: np.ndarray) -> Clusters:
    """Returns the clusters of the model's `geoms`, each in its geom's own coordinates."""
    parts, first_face = [], [0]
    for number, geom in enumerate(geoms):
        vertices, faces = _triangles(model, geom)
        vertices = vertices.astype(np.float32, copy=False)
        order = _neighbours_together(vertices.take(faces[:, 0], axis=0))
        order = np.pad(order, (0, -len(order) % CLUSTER_SIZE), "edge").reshape(-1, CLUSTER_SIZE)
        corners = vertices.take(faces.take(order, axis=0), axis=0).transpose(0, 2, 3, 1).copy()
        low, high = corners.min(1).min(2).astype(float), corners.max(1).max(2).astype(float)
        parts.append((
            corners.reshape(len(order), -1, CLUSTER_SIZE),
            (first_face[-1] + order).astype(np.int32),
            np.minimum(len(faces) - np.arange(0, len(faces), CLUSTER_SIZE), CLUSTER_SIZE),
            np.hstack([high + low, high - low]) / 2,
            np.full(len(order), number, np.int32),
        ))  # fmt: skip
        first_face.append(first_face[-1] + len(faces))
    is_round = ~np.isin(model.geom_type[geoms], (MESH, BOX, PLANE))
    joined = map(np.concatenate, zip(*parts, strict=True))
    return Clusters._make([*joined, np.array(first_face), is_round])


def _neighbours_together(points: np.ndarray) -> np.ndarray:
    """Returns the order of points along a curve that fills their bounding cube."""
    axes = points.T.copy()
    axes -= axes.min(1, keepdims=True)
    x, y, z = np.asarray(_SPREAD)[(axes * ((2**_BITS - 1) / max(axes.max(), 1e-9))).astype(int)]
    return np.argsort(x | y << 1 | z << 2)


def _triangles(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, np.ndarray]:
    kind, size = model.geom_type[geom], model.geom_size[geom]
    if kind == MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        return vertices, model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    if kind == PLANE:
        return _CUBE * [*size[:2], 0], _CUBE_FACES[:2]
    if kind == BOX:
        return _CUBE * size, _CUBE_FACES
    # A round shape gets one face, which spans its bounding box.
    return _CUBE * model.geom_aabb[geom, 3:], np.array([[0, 7, 7]])
