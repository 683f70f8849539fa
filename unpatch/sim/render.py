"""Draws a scene's cameras from a snapshot, upright, as policies expect them."""

import copy

import mujoco
import numpy as np

from unpatch.sim import gl
from unpatch.sim.culling import Culler, can_cull
from unpatch.sim.draft import simplify
from unpatch.sim.scene import Scene
from unpatch.sim.view import CAMERAS, upright


class Renderer:
    """Pixel for pixel stock LIBERO's frames or, as a draft, much cheaper and coarser ones."""

    def __init__(self, scene: Scene, size: int, draft: bool = False, plain: bool = False) -> None:
        """A `plain` one leaves every triangle to GL, as a GPU's always does."""
        self._scene, self._size = scene, size
        self._data = mujoco.MjData(scene.model)
        self._viewport = mujoco.MjrRect(0, 0, size, size)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # collision shapes
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._geoms = mujoco.MjvScene(scene.model, maxgeom=1000)

        # The GL context takes its own copy of meshes and textures, so this model is not kept.
        uploaded = copy.copy(scene.model)
        uploaded.vis.global_.offwidth = uploaded.vis.global_.offheight = size
        if draft:
            simplify(uploaded)
            self._geoms.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = 0
            self._geoms.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = 0
        if not scene.model.light_castshadow.any():
            uploaded.vis.quality.shadowsize = 0
        faces = uploaded.mesh_facenum.copy()
        uploaded.mesh_facenum[:] = 0  # a culler uploads just those that show
        gl.make_current()
        self._context = mujoco.MjrContext(uploaded, mujoco.mjtFontScale.mjFONTSCALE_150)
        self._culls = (
            not (draft or plain) and gl.is_software() and can_cull(uploaded, self._context)
        )
        self._culler: Culler | None = None
        if not self._culls:
            uploaded.mesh_facenum[:] = faces
            for mesh in range(uploaded.nmesh):
                mujoco.mjr_uploadMesh(uploaded, self._context, mesh)

    def render(self, snapshot: np.ndarray, camera: str = "agent") -> np.ndarray:
        """A (size, size, 3) uint8 frame."""
        model = self._scene.model
        self._scene.pose(self._data, snapshot)
        self._camera.fixedcamid = model.camera(CAMERAS[camera]).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            model, self._data, self._options, None, self._camera, everything, self._geoms
        )
        gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        if not self._culls:
            return upright(self._draw())
        self._culler = self._culler or Culler(model, self._geoms, self._context, self._size)
        return upright(self._culler.draw(self._data, self._camera.fixedcamid, self._draw))

    def _draw(self) -> np.ndarray:
        mujoco.mjr_render(self._viewport, self._geoms, self._context)
        frame = np.empty((self._size, self._size, 3), np.uint8)
        mujoco.mjr_readPixels(frame, None, self._viewport, self._context)
        return frame

    def close(self) -> None:
        gl.make_current()
        self._context.free()
