"""Draws a scene's cameras from a snapshot, upright, as policies expect them."""

import contextlib
import copy
from collections.abc import Iterator

import mujoco
import numpy as np

from unpatch.sim import gl
from unpatch.sim.culling import Culler, can_cull
from unpatch.sim.draft import simplify
from unpatch.sim.libero import logged_warnings
from unpatch.sim.scene import Scene
from unpatch.sim.textures import SharedTextures
from unpatch.sim.view import CAMERAS, upright


class Renderer:
    """Draws a scene's cameras, with the same pixels as stock LIBERO unless it is a draft.

    Args:
        scene: The scene to draw.
        size: The side of the square frames, in pixels.
        draft: Whether to draw simplified meshes and textures, which is much faster.
        plain: Whether to turn culling off and give OpenGL every triangle. On a GPU it is always
            off.
    """

    @logged_warnings()
    def __init__(self, scene: Scene, size: int, draft: bool = False, plain: bool = False) -> None:
        self._scene, self._size = scene, size
        self._data = mujoco.MjData(scene.model)
        self._viewport = mujoco.MjrRect(0, 0, size, size)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # collision shapes
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._geoms = mujoco.MjvScene(scene.model, maxgeom=1000)

        # The GL context takes its own copy of meshes and textures, so a draft's model is not kept.
        uploaded = copy.copy(scene.model) if draft else scene.model
        uploaded.vis.global_.offwidth = uploaded.vis.global_.offheight = size
        if draft:
            simplify(uploaded)
            self._geoms.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = 0
            self._geoms.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = 0
        if not scene.model.light_castshadow.any():
            uploaded.vis.quality.shadowsize = 0
        gl.make_current()
        shown = _shown_textures(uploaded, self._options)
        with _without_unneeded_data(uploaded, shown):
            self._context = mujoco.MjrContext(uploaded, mujoco.mjtFontScale.mjFONTSCALE_150)
        files = {texture: file for texture, file in scene.texture_files.items() if shown[texture]}
        self._textures = SharedTextures(self._context, files, draft)
        self._culls = (
            not (draft or plain) and gl.is_software() and can_cull(uploaded, self._context)
        )
        self._culler: Culler | None = None
        if not self._culls:
            for mesh in range(uploaded.nmesh):
                mujoco.mjr_uploadMesh(uploaded, self._context, mesh)
        gl.check()

    def render(self, snapshot: np.ndarray, camera: str = "agent") -> np.ndarray:
        """Draws a `World.snapshot` as a uint8 frame of the shape (size, size, 3)."""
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
            mujoco.mjr_render(self._viewport, self._geoms, self._context)
            return upright(self._read())
        self._culler = self._culler or Culler(model, self._geoms, self._context, self._size)
        return upright(self._culler.draw(self._data, self._camera.fixedcamid, self._read))

    def _read(self) -> np.ndarray:
        frame = np.empty((self._size, self._size, 3), np.uint8)
        mujoco.mjr_readPixels(frame, None, self._viewport, self._context)
        gl.check()
        return frame

    def close(self) -> None:
        gl.make_current()
        self._textures.release()
        self._context.free()


def _shown_textures(model: mujoco.MjModel, options: mujoco.MjvOption) -> np.ndarray:
    """Returns whether each texture is the sky's, or belongs to something that is drawn."""
    shown = options.geomgroup[model.geom_group] > 0
    materials = np.concatenate([model.geom_matid[shown], model.site_matid])
    used = np.isin(np.arange(model.ntex), model.mat_texid[materials[materials >= 0]])
    return used | (model.tex_type == int(mujoco.mjtTexture.mjTEXTURE_SKYBOX))


@contextlib.contextmanager
def _without_unneeded_data(model: mujoco.MjModel, shown: np.ndarray) -> Iterator[None]:
    """Hides the meshes' faces, which are uploaded later, and the textures that nothing shows."""
    sizes = (model.mesh_facenum, model.tex_width, model.tex_height)
    whole = [size.copy() for size in sizes]
    model.mesh_facenum[:] = 0
    model.tex_width[~shown] = model.tex_height[~shown] = 1
    try:
        yield
    finally:
        for size, original in zip(sizes, whole, strict=True):
            size[:] = original
