"""Speeds up software rendering by leaving out all work that cannot change a pixel.

A scene has about 400,000 triangles, and a frame has fewer samples: most triangles are hidden, or
fall between the samples. For a fixed camera, most pixels are also the same as in an earlier frame.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from unpatch.sim import gl, list_calls
from unpatch.sim.clusters import BOX, CLUSTER_SIZE, MESH, PLANE, clustered
from unpatch.sim.meshes import Meshes
from unpatch.sim.visibility import (
    CLAIM,
    SAMPLES,
    SEAM,
    SEAMS_KEPT,
    SETTLED,
    Bounds,
    Screen,
    Visible,
    bound_clusters,
    cover,
    mark_visible,
)

FRAMES_KEPT = 32  # enough for the episodes that take turns in one scene
CLAIMS_PER_PIXEL = 6  # room in `Screen.claims`; once it is full, all further triangles are kept
_GEOM = mujoco.mjtGeom
_OPAQUE = 0.995
_SKY = 0.6  # the skybox is farther from the eye than this share of the far plane's depth
_BOX_LIST = 6  # among MuJoCo's built-in shapes
_FIRST_LIST = 2**24  # beyond all of MuJoCo's display lists


class _Frame(NamedTuple):
    setting: bytes  # camera, lights and markers
    poses: np.ndarray  # of the geoms, as GL is given them
    matrices: list[np.ndarray]  # which project each geom to the screen, and then its reflection
    pixels: np.ndarray


class _Pass(NamedTuple):
    visible: Visible
    is_cut: np.ndarray  # whether a clipping plane may cross each geom


class Culler:
    """Draws only the triangles that can be seen, and only the pixels that may have changed.

    The GL context must be current with its framebuffer bound, and `scene` must be up to date.

    Args:
        model: The model to draw.
        scene: MuJoCo's list of the geoms to draw. It is changed for each frame.
        context: MuJoCo's rendering context, which needs no meshes.
        size: The side of the square frame, in pixels.
    """

    def __init__(
        self, model: mujoco.MjModel, scene: mujoco.MjvScene, context: mujoco.MjrContext, size: int
    ) -> None:
        self._model, self._scene, self._size = model, scene, size
        self._viewport = mujoco.MjrRect(0, 0, size, size)
        # A corner of the frame is this much less deep than distant.
        self._cosine = 1 / np.hypot(1, 2**0.5 * np.tan(np.radians(model.cam_fovy.max()) / 2))
        self._context, self._meshes = context, Meshes(model, context)
        self._earlier: deque[_Frame] = deque(maxlen=FRAMES_KEPT)
        # Geoms come before sites, so their places in the scene never change.
        geoms = scene.geoms[: scene.ngeom]
        self._geoms: list[Any] = [g for g in geoms if g.objtype == mujoco.mjtObj.mjOBJ_GEOM]
        self._ids = np.array([geom.objid for geom in self._geoms])
        self._types = np.array([geom.type for geom in self._geoms])
        reflects = np.array([_reflects(geom) for geom in self._geoms])
        # MuJoCo lets the top of the first reflective geom mirror the scene.
        self._mirror = int(reflects.argmax()) if reflects.any() else None
        is_solid = np.array([geom.rgba[3] >= _OPAQUE for geom in self._geoms])
        self._clusters = clustered(model, self._ids)
        self._is_opaque = is_solid & ~reflects
        self._whole = np.array([0, size, 0, size], np.int32)
        self._boxes = [
            int(box)
            for box in np.flatnonzero(is_solid & (self._types == BOX))
            if box != self._mirror
        ]
        self._screen = Screen(
            model.stat.extent * model.vis.map.znear,
            model.stat.extent * model.vis.map.zfar,
            np.empty((len(SAMPLES) * size, size), np.float32),
            np.empty(CLUSTER_SIZE, np.int32),
            np.empty(CLAIMS_PER_PIXEL * size**2, CLAIM),
            np.empty(SEAMS_KEPT, SEAM),
        )

    def draw(self, data: mujoco.MjData, camera: int, read: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the frame that MuJoCo would draw. `read` returns the framebuffer's pixels."""
        half = self._size / 2
        focal = half / np.tan(np.radians(self._model.cam_fovy[camera]) / 2)
        lens = np.array([[focal, 0, -half, 0], [0, focal, -half, 0], [0, 0, -1, 0], [0, 0, 0, 1]])
        view = lens @ np.linalg.inv(_poses(data.cam_xpos[[camera]], data.cam_xmat[[camera]])[0])
        poses = _poses(data.geom_xpos[self._ids], data.geom_xmat[self._ids])
        matrices = [view @ poses]
        if self._mirror is not None:
            top = poses[self._mirror].copy()
            if self._types[self._mirror] == BOX:
                top[:, 3] += self._geoms[self._mirror].size[2] * top[:, 2]
            on_top = np.linalg.inv(top) @ poses
            matrices.append(view @ top @ np.diag([1, 1, -1, 1]) @ on_top)
            matrices[1][:, 3] = on_top[:, 2]
        now = _Frame(self._setting(data, view), poses.astype(np.float32), matrices, np.empty(0))

        stale, earlier = self._stale_pixels(now)
        if earlier and not stale.any():
            return earlier.pixels
        rows, columns = (np.flatnonzero(stale.any(axis)) for axis in (1, 0))
        window = np.array([columns[0], columns[-1] + 1, rows[0], rows[-1] + 1], np.int32)
        with self._only(self._passes(matrices, stale, window), window, data.cam_xpos[camera]):
            mujoco.mjr_render(self._viewport, self._scene, self._context)
        pixels = read()
        if earlier:
            np.copyto(pixels, earlier.pixels, where=(~stale).repeat(3).reshape(pixels.shape))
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
        chosen = np.flatnonzero(moved[best][self._clusters.geoms])
        for direct, *reflected in (now.matrices, alike[best].matrices):
            cover(self._bounds(chosen, direct, self._whole).windows, stale)
            for matrices in reflected:
                within = self._mirror_window(direct, self._whole)
                cover(self._bounds(chosen, matrices, within).windows, stale)
        return stale, alike[best]

    def _bounds(self, chosen: np.ndarray, matrices: np.ndarray, within: np.ndarray) -> Bounds:
        windows, nearness = np.zeros((len(chosen), 4), np.int32), np.zeros(len(chosen))
        bounds = Bounds(windows, nearness, np.zeros(len(self._geoms), bool))
        bound_clusters(self._clusters, chosen, matrices, self._screen, within, bounds)
        return bounds

    def _mirror_window(self, direct: np.ndarray, within: np.ndarray) -> np.ndarray:
        cluster = np.flatnonzero(self._clusters.geoms == self._mirror)  # a box's faces fit in one
        return self._bounds(cluster, direct, within).windows[0]

    def _passes(
        self, matrices: list[np.ndarray], stale: np.ndarray, window: np.ndarray
    ) -> list[_Pass]:
        """Returns what may show in the `stale` pixels directly, and then in the mirror."""
        passes = [self._pass(matrices[0], False, stale, window)]
        # llvmpipe would shade the sky even where it is hidden.
        shows = self._screen.nearness.min() < 1 / (_SKY * self._screen.far * self._cosine)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = shows
        if self._mirror is not None:
            shows = passes[0].visible.faces[self._clusters.first_face[self._mirror] :][:2].any()
            within = self._mirror_window(matrices[0], window) if shows else 0 * window
            passes.append(self._pass(matrices[1], True, stale, within))
        return passes

    def _pass(
        self, matrices: np.ndarray, mirrored: bool, stale: np.ndarray, within: np.ndarray
    ) -> _Pass:
        clusters, screen, size = self._clusters, self._screen, self._size
        nowhere = np.tile(np.array([size, 0, size, 0], np.int32), (len(self._geoms), 1))
        visible = Visible(np.zeros(clusters.first_face[-1], np.uint8), nowhere)
        bounds = self._bounds(np.arange(len(clusters.geoms) * within.any()), matrices, within)
        if len(shown := np.flatnonzero(bounds.nearness > 0)) or not mirrored:
            order = shown[np.argsort(-bounds.nearness[shown])]
            screen.nearness.reshape(size, -1, size)[:] = ~stale[:, None] * np.float32(SETTLED)
            is_opaque = self._is_opaque & ~(mirrored & (self._types == PLANE))
            mark_visible(clusters, order, bounds, is_opaque, matrices, mirrored, screen, visible)
        return _Pass(visible, bounds.is_cut)

    @contextlib.contextmanager
    def _only(self, passes: list[_Pass], window: np.ndarray, eye: np.ndarray) -> Iterator[None]:
        """Makes MuJoCo draw only what is visible, and each geom only where it may show."""
        from OpenGL import GL

        context, first_face = self._context, self._clusters.first_face
        windows = np.array([each.visible.windows for each in passes])
        for plane in np.flatnonzero(self._types == PLANE):  # from below, it is drawn turned over
            if (eye - self._geoms[plane].pos) @ self._geoms[plane].mat[:, 2] < 1e-3:
                windows[:, plane] = window
        needed = windows[..., 1].any(0)
        if self._mirror is not None:
            needed[self._mirror] = True  # or else the next reflective geom would be the mirror

        # A list's number tells its geom, except that all boxes share one. Those come in a known
        # order: first a mirror, then the other solid geoms, and then any that are see-through.
        owners = {}
        for number, (geom, kind) in enumerate(zip(self._geoms, self._types.tolist(), strict=True)):
            if not needed[number]:
                geom.type = _GEOM.mjGEOM_NONE
            elif kind == MESH:
                geom.dataid = _FIRST_LIST + number
                owners[context.baseMesh + geom.dataid] = number
            elif kind == PLANE and number != self._mirror:
                owners[context.basePlane + geom.dataid + 1] = number
        solid = [box for box in self._boxes if needed[box]]
        is_box = self._mirror is not None and self._types[self._mirror] == BOX
        boxes: list[deque[Any]] = [deque([self._mirror] * int(is_box) + solid), deque(solid)]

        def draw(number: int, call_list: list_calls.Caller) -> None:
            mirrored, geom = int(GL.glIsEnabled(GL.GL_STENCIL_TEST)), owners.get(number)
            if number == context.baseBuiltin + _BOX_LIST and boxes[mirrored]:
                geom = boxes[mirrored].popleft()
            left, right, bottom, top = (
                window if geom is None else windows[mirrored, geom]
            ).tolist()
            if left >= right:
                return
            GL.glEnable(GL.GL_SCISSOR_TEST)
            GL.glScissor(left, bottom, right - left, top - bottom)
            if geom is None or self._types[geom] != MESH:
                call_list(number)
            else:
                visible, is_cut = passes[mirrored]
                kinds = visible.faces[first_face[geom] : first_face[geom + 1]]
                mesh = int(self._model.geom_dataid[self._ids[geom]])
                self._meshes.draw(mesh, kinds, is_cut[geom], call_list)

        try:
            with list_calls.redirected(draw):
                yield
        finally:
            GL.glDisable(GL.GL_SCISSOR_TEST)
        if boxes[False]:
            raise gl.RenderError("MuJoCo did not draw its geoms as expected.")


def can_cull(model: mujoco.MjModel, context: mujoco.MjrContext) -> bool:
    """Whether culling gives exact pixels for this model and context.

    It does not with shadows, which hidden triangles cast too, with an endless plane, which has no
    corners, or where GL samples a pixel at other places than `SAMPLES`. It also needs libglvnd.
    """
    from OpenGL import GL

    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    places = [GL.glGetMultisamplefv(GL.GL_SAMPLE_POSITION, n) for n in range(context.offSamples)]
    endless = (model.geom_type == PLANE) & ~model.geom_size[:, :2].all(1)
    is_exact = np.array_equal(places, SAMPLES) and not (
        model.light_castshadow.any() or endless.any()
    )
    return is_exact and list_calls.can_redirect()


def _reflects(geom: Any) -> bool:
    return geom.reflectance > 0 and geom.type in (BOX, PLANE) and geom.rgba[3] >= _OPAQUE


def _poses(positions: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations.reshape(-1, 3, 3), positions
    return poses
