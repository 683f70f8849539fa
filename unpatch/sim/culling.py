"""Speeds up software rendering by leaving out all work that cannot change a pixel.

A scene has about 400,000 triangles, and a frame has fewer samples: most triangles are hidden, or
fall between the samples. For a fixed camera, most pixels are also the same as in an earlier frame.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import mujoco
import numpy as np

from unpatch.sim.mesh_lists import MeshLists
from unpatch.sim.visibility import SAMPLES, SETTLED, Screen, Shapes, mark_visible

FRAMES_KEPT = 32  # enough for the episodes that take turns in one scene
CLAIMS_PER_PIXEL = 24  # room in `Screen.claims`; once it is full, all further triangles are kept
_GEOM = mujoco.mjtGeom
_MESH, _BOX, _PLANE = map(int, (_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_BOX, _GEOM.mjGEOM_PLANE))
_CUBE = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SIDES = [[1, 5, 7, 3], [0, 2, 6, 4], [0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6]]
_CUBE_FACES = np.array(_SIDES)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)  # the top comes first
_OPAQUE = 0.995


class _Frame(NamedTuple):
    setting: bytes  # camera, lights and markers
    poses: np.ndarray  # of the geoms, as GL is given them
    windows: np.ndarray  # each geom's bounding rectangle on the screen
    pixels: np.ndarray


class Culler:
    """Draws only the triangles that can be seen, and only the pixels that may have changed.

    The GL context must be current with its framebuffer bound, and `scene` must be up to date.

    Args:
        model: The model to draw.
        scene: MuJoCo's list of the geoms to draw. Hidden ones are switched off in it.
        context: MuJoCo's rendering context, whose meshes are refilled for each frame.
        size: The side of the square frame, in pixels.
    """

    def __init__(
        self, model: mujoco.MjModel, scene: mujoco.MjvScene, context: mujoco.MjrContext, size: int
    ) -> None:
        self._model, self._scene, self._size = model, scene, size
        self._lists = MeshLists(model, context)
        self._earlier: deque[_Frame] = deque(maxlen=FRAMES_KEPT)
        # Geoms come before sites, so their places in the scene never change.
        geoms = scene.geoms[: scene.ngeom]
        self._geoms: list[Any] = [g for g in geoms if g.objtype == mujoco.mjtObj.mjOBJ_GEOM]
        self._ids = np.array([geom.objid for geom in self._geoms])
        self._types = np.array([geom.type for geom in self._geoms])
        self._meshes = np.where(self._types == _MESH, model.geom_dataid[self._ids], -1)
        self._reflects = np.array([_reflects(geom) for geom in self._geoms])

        vertices, faces = zip(*(_triangles(model, geom) for geom in self._ids), strict=True)
        first_vertex, first_face = (np.cumsum([0, *map(len, part)]) for part in (vertices, faces))
        numbered = [part + first for part, first in zip(faces, first_vertex, strict=False)]
        self._shapes = Shapes(
            np.concatenate(vertices, dtype=np.float32),
            np.concatenate(numbered).astype(np.uint32),
            first_vertex,
            first_face,
            np.array([geom.rgba[3] >= _OPAQUE for geom in self._geoms]) & ~self._reflects,
        )
        boxes = np.array([np.where(_CUBE > 0, part.max(0), part.min(0)) for part in vertices])
        self._boxes = np.append(boxes, np.ones((len(boxes), 8, 1)), axis=2).mT

        self._screen = Screen(
            model.stat.extent * model.vis.map.znear,
            model.stat.extent * model.vis.map.zfar,
            np.empty((len(SAMPLES) * size, size), np.float32),
            np.empty((first_vertex[-1], 5)),
            np.empty(first_face[-1], np.uint32),
            np.empty((CLAIMS_PER_PIXEL * size**2, 3), np.uint32),
            np.empty(CLAIMS_PER_PIXEL * size**2, np.float32),
        )

    def draw(
        self, data: mujoco.MjData, camera: int, render: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Returns the frame that `render` would draw without culling, calling it at most once."""
        from OpenGL import GL

        half = self._size / 2
        focal = half / np.tan(np.radians(self._model.cam_fovy[camera]) / 2)
        lens = np.array([[focal, 0, -half, 0], [0, focal, -half, 0], [0, 0, -1, 0]])
        view = lens @ np.linalg.inv(_poses(data.cam_xpos[[camera]], data.cam_xmat[[camera]])[0])
        poses = _poses(data.geom_xpos[self._ids], data.geom_xmat[self._ids])
        windows = self._windows(view @ poses)
        now = _Frame(self._setting(data, view), poses.astype(np.float32), windows, np.empty(0))

        stale, earlier = self._stale_pixels(now)
        if earlier and not stale.any():
            return earlier.pixels
        rows, columns = (np.flatnonzero(stale.any(axis)) for axis in (1, 0))
        window = np.array([columns[0], columns[-1] + 1, rows[0], rows[-1] + 1])
        self._keep_only(self._visible(view, poses, stale, window), window, data.cam_xpos[camera])
        pixels = render()
        GL.glDisable(GL.GL_SCISSOR_TEST)
        if earlier:
            np.copyto(pixels, earlier.pixels, where=~stale[..., None])
        self._earlier.appendleft(now._replace(pixels=pixels))
        return pixels

    def _setting(self, data: mujoco.MjData, view: np.ndarray) -> bytes:
        parts = [view, data.light_xpos, data.light_xdir]
        for site in self._scene.geoms[len(self._geoms) : self._scene.ngeom]:
            if site.rgba[3] > 0:
                parts += [site.pos, site.mat, site.rgba]
            else:
                site.type = _GEOM.mjGEOM_NONE
        return b"".join(part.tobytes() for part in parts)

    def _stale_pixels(self, now: _Frame) -> tuple[np.ndarray, _Frame | None]:
        """Returns which pixels may differ from the most similar earlier frame, and that frame."""
        alike = [frame for frame in self._earlier if frame.setting == now.setting]
        stale = np.full((self._size, self._size), not alike)
        if not alike:
            return stale, None
        moved = [(frame.poses != now.poses).any((1, 2)) for frame in alike]
        best = np.argmin(np.sum(moved, axis=1))
        changed = moved[best] | (self._reflects & moved[best].any())
        for frame in (now, alike[best]):
            for left, right, bottom, top in frame.windows[changed].tolist():
                stale[bottom:top, left:right] = True
        return stale, alike[best]

    def _windows(self, matrices: np.ndarray) -> np.ndarray:
        """Returns each geom's bounding rectangle (left, right, bottom, top), in whole pixels."""
        x, y, w = np.moveaxis(matrices @ self._boxes, 1, 0)
        size, in_front = self._size, (w > 0).all(1, keepdims=True)
        with np.errstate(all="ignore"):
            ends = np.stack([end(at / w, axis=1) for at in (x, y) for end in (np.min, np.max)], 1)
        windows = np.where(in_front, np.floor(ends) + np.array([-1, 2, -1, 2]), [0, size, 0, size])
        beyond = np.array([x < -w, x > (size + 1) * w, y < -w, y > (size + 1) * w, w < 0])
        windows[beyond.all(2).any(0)] = 0
        return windows.clip(0, size).astype(int)

    def _visible(
        self, view: np.ndarray, poses: np.ndarray, stale: np.ndarray, window: np.ndarray
    ) -> np.ndarray:
        visible = np.zeros(len(self._shapes.faces), bool)

        def mark(matrices: np.ndarray, window: np.ndarray, mirrored: bool) -> None:
            covered = self._windows(matrices)
            overlap = np.minimum(covered, window)[:, 1::2] > np.maximum(covered, window)[:, ::2]
            lines = self._screen.nearness.reshape(self._size, len(SAMPLES), self._size)
            lines[:] = np.where(stale, np.float32(0), np.float32(SETTLED))[:, None]
            given = (np.flatnonzero(overlap.all(1)), tuple(map(float, window)), mirrored)
            mark_visible(self._shapes, matrices, *given, self._screen, visible)

        mark(view @ poses, window, False)
        # MuJoCo lets the top of the first reflective geom mirror the scene.
        for mirror in np.flatnonzero(self._reflects)[:1]:
            if visible[self._shapes.first_face[mirror] :][:2].any():
                height = self._geoms[mirror].size[2] * (self._types[mirror] == _BOX)
                flip = np.diag([1.0, 1, -1, 1])
                flip[2, 3] = 2 * height
                reflection = poses[mirror] @ flip @ np.linalg.inv(poses[mirror])
                mark(view @ reflection @ poses, self._windows(view @ poses)[mirror], True)
        return visible

    def _keep_only(self, visible: np.ndarray, window: np.ndarray, eye: np.ndarray) -> None:
        first = self._shapes.first_face
        needed = np.logical_or.reduceat(visible, first[:-1]) | self._reflects
        needed |= ~np.isin(self._types, (_MESH, _BOX, _PLANE))
        needed[0] = True  # so that the window applies from the start
        for plane in np.flatnonzero(self._types == _PLANE):  # from below, it is drawn turned over
            needed[plane] |= (eye - self._geoms[plane].pos) @ self._geoms[plane].mat[:, 2] < 1e-3
        for hidden in np.flatnonzero(~needed):
            self._geoms[hidden].type = _GEOM.mjGEOM_NONE
        for mesh in set(self._meshes[needed].tolist()) - {-1}:
            users = np.flatnonzero(self._meshes == mesh)
            shown = np.logical_or.reduce([visible[first[n] : first[n + 1]] for n in users])
            self._lists.fill(mesh, np.flatnonzero(shown), window)


def can_cull(model: mujoco.MjModel, context: mujoco.MjrContext) -> bool:
    """Whether culling gives exact pixels for this model and context.

    It does not with shadows, which hidden triangles cast too, with an endless plane, which has no
    corners, or where GL samples a pixel at other places than `SAMPLES`.
    """
    from OpenGL import GL

    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    places = [GL.glGetMultisamplefv(GL.GL_SAMPLE_POSITION, n) for n in range(context.offSamples)]
    endless = (model.geom_type == _PLANE) & ~model.geom_size[:, :2].all(1)
    return np.array_equal(places, SAMPLES) and not (model.light_castshadow.any() or endless.any())


def _triangles(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, np.ndarray]:
    kind, size = model.geom_type[geom], model.geom_size[geom]
    if kind == _MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        return vertices, model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    if kind == _PLANE:
        return _CUBE * [*size[:2], 0], _CUBE_FACES[:2]
    if kind == _BOX:
        return _CUBE * size, _CUBE_FACES
    # A round shape is always drawn and hides nothing, so it gets a bounding box and an empty face.
    return _CUBE * model.geom_rbound[geom], np.zeros((1, 3), int)


def _reflects(geom: Any) -> bool:
    return geom.reflectance > 0 and geom.type in (_BOX, _PLANE) and geom.rgba[3] >= _OPAQUE


def _poses(positions: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations.reshape(-1, 3, 3), positions
    return poses
