"""Draws some faces of a mesh, exactly as MuJoCo's display list would draw them."""

import ctypes

import mujoco
import numpy as np

from unpatch.sim.list_calls import Caller
from unpatch.sim.visibility import THIN, UNCHECKED

_SMOOTH = 0.8  # below this cosine, MuJoCo shades an untextured corner with its face's normal
_MOST_UNCHECKED = 64  # with more, drawing the whole mesh is sooner done than trying each


class Meshes:
    """The meshes of `model`, each prepared for OpenGL when it is first drawn."""

    def __init__(self, model: mujoco.MjModel, context: mujoco.MjrContext) -> None:
        self._model, self._context = model, context
        self._corners: dict[int, np.ndarray] = {}
        self._uploaded: set[int] = set()

    def draw(self, mesh: int, kinds: np.ndarray, is_cut: bool, call_list: Caller) -> None:
        """Draws a mesh's part of `Visible.faces`, with OpenGL's present pose and material.

        Mesa takes triangles in batches, and drops those that face away after it has rounded their
        corners. In a batch that needs clipping, it also does so before. So if rounding turns a thin
        triangle of a cut mesh over, whether it shows depends on its neighbours in MuJoCo's list.
        That is rare, and then the list itself is drawn.
        """
        faces = np.flatnonzero(kinds != 0)
        shown = kinds[faces]
        if is_cut and self._any_shows(mesh, faces[shown == THIN], faces[shown == UNCHECKED]):
            if mesh not in self._uploaded:
                mujoco.mjr_uploadMesh(self._model, self._context, mesh)
                self._uploaded.add(mesh)
            call_list(self._context.baseMesh + 2 * mesh)
        else:
            self._draw(mesh, faces)

    def _any_shows(self, mesh: int, thin: np.ndarray, unchecked: np.ndarray) -> bool:
        """Asks OpenGL whether any of these faces would colour a sample, without drawing them."""
        from OpenGL import GL

        if len(unchecked) > _MOST_UNCHECKED or not (len(thin) or len(unchecked)):
            return len(unchecked) > 0
        query = int(GL.glGenQueries(1)[0])
        GL.glPushAttrib(GL.GL_COLOR_BUFFER_BIT | GL.GL_DEPTH_BUFFER_BIT)
        GL.glColorMask(False, False, False, False)
        GL.glDepthMask(False)
        GL.glBeginQuery(GL.GL_SAMPLES_PASSED, query)
        for batch in (thin, *unchecked[:, None]):  # one that is clipped must not hide the others
            self._draw(mesh, batch)
        GL.glEndQuery(GL.GL_SAMPLES_PASSED)
        GL.glPopAttrib()
        samples = GL.glGetQueryObjectuiv(query, GL.GL_QUERY_RESULT)
        GL.glDeleteQueries(1, [query])
        return bool(samples)

    def _draw(self, mesh: int, faces: np.ndarray) -> None:
        import OpenGL.raw.GL.VERSION.GL_1_1 as GL

        if mesh not in self._corners:
            self._corners[mesh] = _corners(self._model, mesh)
        corners = self._corners[mesh].take(faces, axis=0)
        layout = GL.GL_T2F_N3F_V3F if corners.shape[2] == 8 else GL.GL_N3F_V3F
        GL.glInterleavedArrays(layout, 0, ctypes.c_void_p(corners.ctypes.data))
        GL.glDrawArrays(GL.GL_TRIANGLES, 0, 3 * len(corners))


def _corners(model: mujoco.MjModel, mesh: int) -> np.ndarray:
    """Returns a mesh's data as MuJoCo would upload it, with the shape (face, corner, value).

    The values are the texture coordinates, if there are any, then the normal and the position.
    """
    faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    positions = model.mesh_vert[model.mesh_vertadr[mesh] + model.mesh_face[faces]]
    normals = model.mesh_normal[model.mesh_normaladr[mesh] + model.mesh_facenormal[faces]]
    if (first := model.mesh_texcoordadr[mesh]) >= 0:
        return np.dstack(
            [model.mesh_texcoord[first + model.mesh_facetexcoord[faces]], normals, positions]
        )
    flat = np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0])
    length = np.sqrt(np.square(flat).sum(1, keepdims=True))
    flat = np.where(
        length < 1e-10, np.array([0, 0, 1], np.float32), flat * (1 / length.clip(1e-10))
    )[:, None]
    is_sharp = (normals * flat).sum(2, keepdims=True).astype(float) < _SMOOTH
    return np.dstack([np.where(is_sharp, flat, normals), positions])
