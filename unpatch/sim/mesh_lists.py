"""Refills the OpenGL display lists with which MuJoCo draws meshes, to draw only some faces."""

import ctypes

import mujoco
import numpy as np

_SMOOTH = 0.8  # below this cosine, MuJoCo shades an untextured corner with its face's normal


class MeshLists:
    """The display lists that `context` holds for the meshes of `model`."""

    def __init__(self, model: mujoco.MjModel, context: mujoco.MjrContext) -> None:
        self._model, self._first = model, context.baseMesh
        self._corners: dict[int, np.ndarray] = {}

    def fill(self, mesh: int, faces: np.ndarray, window: np.ndarray) -> None:
        """Makes a mesh's list draw only `faces`.

        The list also confines all further drawing to `window`, which is (left, right, bottom, top).
        """
        from OpenGL import GL

        if mesh not in self._corners:
            self._corners[mesh] = _corners(self._model, mesh)
        corners = self._corners[mesh].take(faces, axis=0)
        layout = GL.GL_T2F_N3F_V3F if corners.shape[2] == 8 else GL.GL_N3F_V3F
        left, right, bottom, top = map(int, window)
        GL.glInterleavedArrays(layout, 0, ctypes.c_void_p(corners.ctypes.data))
        GL.glNewList(self._first + 2 * mesh, GL.GL_COMPILE)
        GL.glScissor(left, bottom, right - left, top - bottom)
        GL.glEnable(GL.GL_SCISSOR_TEST)
        GL.glDrawArrays(GL.GL_TRIANGLES, 0, 3 * len(corners))
        GL.glEndList()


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
