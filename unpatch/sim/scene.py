"""The fast simulator: a task compiled once, and any number of episodes running in it."""

import copy
import math
from typing import Any

import mujoco
import numpy as np

from unpatch.sim import control
from unpatch.sim.corrections import contacts_in
from unpatch.sim.libero import (
    fixtures_and_markers,
    logged_warnings,
    make_env,
    make_env_without_textures,
    seed_layout,
)
from unpatch.sim.tasks import Task

_DIVERGENCE_WARNINGS = [
    int(mujoco.mjtWarning.mjWARN_BADQPOS),
    int(mujoco.mjtWarning.mjWARN_BADQVEL),
    int(mujoco.mjtWarning.mjWARN_BADQACC),
]


class Scene:
    """The MuJoCo model of `task`, which all its episodes share.

    LIBERO's own placement samplers and success checks run on it unchanged.

    Args:
        task: The LIBERO task.
        plain: Whether MuJoCo loads the textures into the model, as in stock LIBERO. Otherwise they
            are blank there, and a `Renderer` loads them from `texture_files`.
    """

    def __init__(self, task: Task, plain: bool = False) -> None:
        self.task = task
        stock, self.texture_files = (
            (make_env(task), {}) if plain else make_env_without_textures(task)
        )
        self.env: Any = stock.env
        self.env.hard_reset = False
        seed_layout(0, self.env.reset)
        # A hard reset lists these samplers a second time, and both copies draw random numbers
        # before the fixtures do. Doing the same gives the layouts of a new stock environment.
        self.env.object_property_initializers *= 2
        self.model: mujoco.MjModel = self.env.sim.model._model
        # Nothing reads the force sensors, and they do not act on the physics.
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        self.fixtures, self.markers = fixtures_and_markers(self.env)
        self._marker_alphas = self.model.site_rgba[self.markers, 3]
        # A hard reset compiles fixtures at the origin. The samplers count on that: they add a
        # fixture's new place to where its shelves and drawers are.
        self._built_poses = np.tile([0.0, 0, 0, 1, 0, 0, 0], (len(self.fixtures), 1))
        arm = self.env.robots[0]
        self.robot = control.Robot(
            model=self.model._address,
            grip_site=arm.eef_site_id,
            hand_body=self.model.body(arm.robot_model.eef_name).id,
            mass_rows=self.model.M_rowadr,
            control_range=self.model.actuator_ctrlrange,
        )

    def reset(self, layout_seed: int, init_state: int | None = None) -> World:
        """Starts an episode.

        Args:
            layout_seed: The seed with which LIBERO's samplers place fixtures and objects.
            init_state: The number of an official start, which replaces the sampled state of the
                robot and the objects. With None, the sampled state stays.
        """
        return World(self, layout_seed, init_state)

    def close(self) -> None:
        """Lets the model go with the scene, though robosuite's objects refer to it in cycles."""
        vars(self.env.sim).clear()

    def fixture_poses(self) -> np.ndarray:
        """Returns each fixture's position and quaternion, as (fixture, 7)."""
        return np.hstack([self.model.body_pos[self.fixtures], self.model.body_quat[self.fixtures]])

    def place_fixtures(self, poses: np.ndarray) -> None:
        self.model.body_pos[self.fixtures] = poses[:, :3]
        self.model.body_quat[self.fixtures] = poses[:, 3:]

    def pose(self, data: mujoco.MjData, snapshot: np.ndarray) -> None:
        """Arranges the model and `data` as in a `World.snapshot`, ready to be drawn."""
        ends = [self.model.nq, len(snapshot) - self._built_poses.size]
        qpos, alphas, poses = np.split(snapshot, ends)
        data.qpos[:] = qpos
        # Rows that `simulator: stock` wrote before 0.4 repeat the alphas once for each reset.
        self.model.site_rgba[self.markers, 3] = alphas[: len(self.markers)]
        self.place_fixtures(poses.reshape(-1, 7))
        mujoco.mj_kinematics(self.model, data)
        mujoco.mj_comPos(self.model, data)
        mujoco.mj_camlight(self.model, data)


class World:
    """One episode's physics. Episodes of a scene may be stepped in any interleaving.

    Fixture poses and marker colours live in the shared model, so each episode keeps its own and
    puts them in place whenever it runs.

    Args:
        scene: The scene that the episode runs in.
        layout_seed: See `Scene.reset`.
        init_state: See `Scene.reset`.
    """

    @logged_warnings()
    def __init__(self, scene: Scene, layout_seed: int, init_state: int | None) -> None:
        self.scene = scene
        self._use(data := mujoco.MjData(scene.model))
        self._sensed = control.Sensed(*(np.empty(size) for size in (scene.model.nq, 3, 4, 2)))
        self._fixture_poses = scene._built_poses
        self._marker_alphas = scene._marker_alphas
        self._first_step = True

        self._activate()
        self._sample_layout(layout_seed)
        self._fixture_poses = scene.fixture_poses()
        self._arm = self._new_controller()
        if init_state is not None:
            start = scene.task.starts[init_state]
            data.time = start[0]
            data.qpos[:], data.qvel[:] = np.split(start[1:], [scene.model.nq])
        mujoco.mj_forward(scene.model, data)
        control.sample_sensors(scene.robot, self._physics, self._sensed)
        self._check_goal()
        self._seen_alphas = self._marker_alphas

    @logged_warnings()
    def step(self, action: Any) -> bool:
        """Runs one 20 Hz control step, and returns whether the task's goal holds at its end."""
        action = np.array(action, np.float64).reshape(7)
        self._activate()
        control.control_step(
            self.scene.robot,
            self._physics,
            self._contacts,
            self._arm,
            self._sensed,
            action,
            self._first_step,
        )
        self._first_step = False
        # Stock draws before it updates the markers, so frames show them one step late.
        self._seen_alphas = self._marker_alphas
        return self._check_goal()

    def fork(self) -> World:
        """Returns a copy that goes on just as this world would, without affecting it."""
        twin = copy.copy(self)
        twin._use(copy.copy(self.data))
        twin._arm, twin._sensed = copy.deepcopy((self._arm, self._sensed))
        return twin

    @property
    def diverged(self) -> bool:
        return has_diverged(self.data)

    @property
    def proprio(self) -> np.ndarray:
        sensed = self._sensed
        return proprioception(sensed.grip_position, sensed.hand_quaternion, sensed.fingers)

    @property
    def snapshot(self) -> np.ndarray:
        """All that the next frames depend on: qpos, marker alphas and fixture poses."""
        return np.concatenate([self._sensed.qpos, self._seen_alphas, self._fixture_poses.ravel()])

    def _use(self, data: mujoco.MjData) -> None:
        self.data = data
        self._physics = control.Physics(
            data._address,
            *(data.qpos, data.qvel, data.ctrl, data.M, data.qfrc_bias),
            *(data.site_xpos, data.site_xmat, data.xquat),
        )
        self._contacts = contacts_in(self.scene.model, data)

    def _activate(self) -> None:
        """Points the shared environment and model at this episode."""
        scene = self.scene
        scene.env.sim.data._data = self.data
        scene.place_fixtures(self._fixture_poses)
        scene.model.site_rgba[scene.markers, 3] = self._marker_alphas

    def _check_goal(self) -> bool:
        """Returns whether the task's goal holds, and updates the markers."""
        scene = self.scene
        success = bool(scene.env._check_success())
        scene.env._post_process()
        self._marker_alphas = scene.model.site_rgba[scene.markers, 3]
        return success

    def _sample_layout(self, layout_seed: int) -> None:
        options = self.scene.model.opt
        flags = options.disableflags
        # Objects overlap until they are placed, and the samplers need no contacts.
        options.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
        try:
            seed_layout(layout_seed, self.scene.env._reset_internal)
        finally:
            options.disableflags = flags

    def _new_controller(self) -> control.Controller:
        """Copies the state of stock's controller after a reset, before a start is set."""
        stock = self.scene.env.robots[0].controller
        fields = (
            *(stock.goal_pos, stock.goal_ori, stock.initial_joint, np.zeros(2)),
            *(stock.ee_pos, stock.ee_ori_mat, stock.joint_pos, stock.joint_vel),
            *(stock.J_full, stock.mass_matrix),
        )
        return control.Controller(*(np.array(field, order="C") for field in fields))


def has_diverged(data: mujoco.MjData) -> bool:
    """Whether MuJoCo met a NaN or a huge value, and so silently reset to its default pose."""
    return bool(data.warning.number[_DIVERGENCE_WARNINGS].any())


def proprioception(position: np.ndarray, wxyz: np.ndarray, fingers: np.ndarray) -> np.ndarray:
    """Returns the 8 values that policies get: hand position, rotation vector and both fingers."""
    w = min(max(wxyz[0], -1.0), 1.0)
    sine = math.sqrt(1 - w * w)
    # The angle runs to 2π, unwrapped, as in the data that policies are trained on.
    rotation = wxyz[1:] * 2 * math.acos(w) / sine if sine else np.zeros(3)
    return np.concatenate([position, rotation, fingers])
