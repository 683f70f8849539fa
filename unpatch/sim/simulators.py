"""The fast simulator and its plain reference, stock LIBERO, behind one interface."""

import gc
from typing import Any

import mujoco
import numpy as np

from unpatch.sim import gl
from unpatch.sim.libero import fixtures_and_markers, logged_warnings, make_env, seed_layout
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene, World, has_diverged, proprioception
from unpatch.sim.tasks import Task
from unpatch.sim.view import CAMERAS, View, upright


class FastSimulator:
    """Runs any number of a task's episodes in one compiled scene.

    Args:
        task: The LIBERO task.
        view: The cameras to draw, and their sizes.
    """

    def __init__(self, task: Task, view: View) -> None:
        self.scene, self._view = Scene(task), view
        self._renderer = Renderer(self.scene, view.render_size, view.draft)

    def reset(self, layout_seed: int, init_state: int | None) -> World:
        """Starts an episode. See `Scene.reset`."""
        return self.scene.reset(layout_seed, init_state)

    def frames(self, world: World) -> np.ndarray:
        """Draws an episode's cameras as uint8 (camera, size, size, 3)."""
        view = self._view
        return view.resized([self._renderer.render(world.snapshot, name) for name in view.cameras])

    def close(self) -> None:
        self._renderer.close()
        self.scene.close()


class StockSimulator:
    """Runs LIBERO's own environment, with our corrections, as the fast simulator's reference.

    It runs one episode at a time, so `reset` returns the simulator itself in place of a `World`.

    Args:
        task: The LIBERO task.
        view: The cameras to draw, and their sizes. With None, nothing is drawn.
    """

    def __init__(self, task: Task, view: View | None) -> None:
        self._task, self._view = task, view
        self.env = make_env(task, view.render_size if view else None)
        self._joint_samplers = list(self.env.env.object_property_initializers)

    def reset(self, layout_seed: int, init_state: int | None) -> StockSimulator:
        # Each hard reset appends to this list, and so shifts the random numbers that place the
        # fixtures. Cutting it back makes every reset the first of a new environment.
        self.env.env.object_property_initializers = list(self._joint_samplers)
        seed_layout(layout_seed, self.env.env.reset)
        gc.collect()  # an old GL context that is finalised later would unbind the new one
        self._bind_context()
        start = self.env.get_sim_state() if init_state is None else self._task.starts[init_state]
        self._seen = self.env.set_init_state(start)
        return self

    @logged_warnings()
    def step(self, action: Any) -> bool:
        self._bind_context()
        self._seen, _, success, _ = self.env.step(np.asarray(action, np.float64))
        return bool(success)

    @property
    def data(self) -> mujoco.MjData:
        return self.env.sim.data._data

    @property
    def diverged(self) -> bool:
        return has_diverged(self.data)

    @property
    def proprio(self) -> np.ndarray:
        seen = self._seen
        wxyz = np.roll(seen["robot0_eef_quat"], 1)
        return proprioception(seen["robot0_eef_pos"], wxyz, seen["robot0_gripper_qpos"])

    @property
    def snapshot(self) -> np.ndarray:
        """The same values as `World.snapshot`, but taken two substeps later, at the step's end."""
        fixtures, markers = fixtures_and_markers(self.env.env)
        model = self.env.sim.model
        poses = np.hstack([model.body_pos[fixtures], model.body_quat[fixtures]])
        return np.concatenate([self.env.sim.data.qpos, model.site_rgba[markers, 3], poses.ravel()])

    def frames(self, world: Any) -> np.ndarray:
        assert self._view
        gl.check()
        names = (f"{CAMERAS[camera]}_image" for camera in self._view.cameras)
        return self._view.resized([upright(self._seen[name]) for name in names])

    def close(self) -> None:
        self._bind_context()
        self.env.close()
        gc.collect()

    def _bind_context(self) -> None:
        if self._view:
            self.env.sim._render_context_offscreen.gl_ctx.make_current()


Simulator = FastSimulator | StockSimulator
SIMULATORS: dict[str, type[Simulator]] = {"fast": FastSimulator, "stock": StockSimulator}
