"""Simplifies a model for draft rendering, which is faster and coarser.

Software rendering takes time for each triangle, so this drops detail too small for a small frame.
"""

import mujoco
import numpy as np
from PIL import Image

ROBOT_CELL, ROOM_CELL, OBJECT_CELL = 0.015, 0.02, 0.008  # metres
TEXTURE_SIZE = 128


def simplify(model: mujoco.MjModel) -> None:
    """Coarsens meshes and textures in place. The model is then good for drawing only."""
    model.vis.quality.offsamples = 0
    model.vis.quality.shadowsize = 0
    meshes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)
    for mesh, body in dict(
        zip(model.geom_dataid[meshes], model.geom_bodyid[meshes], strict=True)
    ).items():
        _merge_vertices(model, mesh, _cell(model, body))
    for texture in range(model.ntex):
        _shrink(model, texture)


def _cell(model: mujoco.MjModel, body: int) -> float:
    name = model.body(body).name
    if name.startswith(("robot", "mount")):
        return ROBOT_CELL
    is_room = not name.startswith("gripper") and "_1" not in name and "_2" not in name
    return ROOM_CELL if is_room and model.body_weldid[body] == 0 else OBJECT_CELL


def _merge_vertices(model: mujoco.MjModel, mesh: int, cell: float) -> None:
    """Moves the vertices in each grid cell to their mean, and drops the faces that collapse."""
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    axes = vertices.T.copy()  # NumPy is many times faster along contiguous rows
    grid = np.floor((axes - axes.min(1, keepdims=True)) / cell).astype(np.int64)
    _, cluster = np.unique(np.ravel_multi_index(grid, grid.max(1) + 1), return_inverse=True)
    counts = np.bincount(cluster)
    for axis, values in enumerate(axes):
        vertices[:, axis] = (np.bincount(cluster, values) / counts)[cluster]

    first = model.mesh_faceadr[mesh]
    a, b, c = cluster[model.mesh_face[first:][: model.mesh_facenum[mesh]]].T
    kept = first + np.flatnonzero((a != b) & (b != c) & (a != c))
    for per_face in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
        per_face[first : first + len(kept)] = per_face[kept]
    model.mesh_facenum[mesh] = len(kept)


def shrunk(picture: Image.Image) -> Image.Image:
    """Returns a draft's version of a texture."""
    factor = picture.width // TEXTURE_SIZE
    if factor < 2 or picture.width % factor or picture.height % factor:
        return picture
    return picture.reduce(factor)


def _shrink(model: mujoco.MjModel, texture: int) -> None:
    height, width = model.tex_height[texture], model.tex_width[texture]
    pixels = model.tex_data[model.tex_adr[texture] :][
        : height * width * model.tex_nchannel[texture]
    ]
    small = np.asarray(shrunk(Image.fromarray(pixels.reshape(height, width, -1))))
    pixels[: small.size] = small.ravel()
    model.tex_height[texture], model.tex_width[texture] = small.shape[:2]
