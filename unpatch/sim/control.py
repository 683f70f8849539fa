"""One control step, compiled: robosuite's operational-space controller around MuJoCo's substeps.

The controller and the loop share a file because numba's cache does not notice when a function
in another file changes.
"""

from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding
import mujoco
import numba
import numpy as np
from numba import types

SUBSTEPS = 25  # 20 Hz control over 2 ms physics steps
OBSERVED_SUBSTEP = 24  # robosuite samples its sensors after this one, not after the last
JOINTS = 7
MAX_TRANSLATION, MAX_ROTATION = 0.05, 0.5  # metres and radians that an action of 1 asks for
KP, KP_POSTURE = 150.0, 10.0
GRIPPER_SPEED = 0.01  # per substep

llvmlite.binding.load_library_permanently(
    str(next(Path(mujoco.__file__).parent.glob("libmujoco.so*")))
)
_address = types.uintp
_mj_step1: Any = types.ExternalFunction("mj_step1", types.void(_address, _address))
_mj_step2: Any = types.ExternalFunction("mj_step2", types.void(_address, _address))
_mj_jac_site: Any = types.ExternalFunction("mj_jacSite", types.void(*[_address] * 4, types.intc))

compiled = numba.njit(cache=True, error_model="numpy")


class Robot(NamedTuple):
    """A scene's constants. Joints and actuators start with the arm's seven, then two fingers."""

    model: int
    grip_site: int
    hand_body: int
    mass_rows: np.ndarray
    control_range: np.ndarray


class Physics(NamedTuple):
    """Views into one episode's `MjData`."""

    data: int
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    sparse_mass: np.ndarray
    bias_force: np.ndarray
    site_position: np.ndarray
    site_rotation: np.ndarray
    body_quaternion: np.ndarray


class Controller(NamedTuple):
    """What the controller remembers between substeps."""

    goal_position: np.ndarray
    goal_rotation: np.ndarray
    rest_posture: np.ndarray
    fingers: np.ndarray
    # The arm as last sensed.
    position: np.ndarray
    rotation: np.ndarray
    joints: np.ndarray
    joint_speeds: np.ndarray
    jacobian: np.ndarray
    mass: np.ndarray


class Sensed(NamedTuple):
    """What the policy's sensors last sampled."""

    qpos: np.ndarray
    grip_position: np.ndarray
    hand_quaternion: np.ndarray
    fingers: np.ndarray


@compiled
def control_step(
    robot: Robot, physics: Physics, arm: Controller, sensed: Sensed, action: np.ndarray, first: bool
) -> None:
    for substep in range(1, SUBSTEPS + 1):
        _mj_step1(robot.model, physics.data)
        # Stock's controller starts an episode believing the pose it saw before the start was set.
        if not (first and substep == 1):
            sense_arm(robot, physics, arm)
        if substep == 1:
            _set_goal(arm, action)
        torques = _torques(arm)
        for joint in range(JOINTS):
            low, high = robot.control_range[joint]
            physics.ctrl[joint] = min(max(torques[joint] + physics.bias_force[joint], low), high)
        for finger in range(2):
            change = (2 * finger - 1) * GRIPPER_SPEED * np.sign(action[6])
            arm.fingers[finger] = min(max(arm.fingers[finger] + change, -1.0), 1.0)
            low, high = robot.control_range[JOINTS + finger]
            middle, reach = 0.5 * (high + low), 0.5 * (high - low)
            physics.ctrl[JOINTS + finger] = middle + reach * arm.fingers[finger]
        if substep == OBSERVED_SUBSTEP:
            sample_sensors(robot, physics, sensed)
        _mj_step2(robot.model, physics.data)
        # Poses date from before a substep's integration, but joint readings from after it.
        if substep == OBSERVED_SUBSTEP:
            _copy(sensed.fingers, physics.qpos[JOINTS:])


@compiled
def sample_sensors(robot: Robot, physics: Physics, sensed: Sensed) -> None:
    _copy(sensed.qpos, physics.qpos)
    _copy(sensed.grip_position, physics.site_position[robot.grip_site])
    _copy(sensed.hand_quaternion, physics.body_quaternion[robot.hand_body])
    _copy(sensed.fingers, physics.qpos[JOINTS:])


@compiled
def sense_arm(robot: Robot, physics: Physics, arm: Controller) -> None:
    _copy(arm.position, physics.site_position[robot.grip_site])
    _copy(arm.rotation.reshape(9), physics.site_rotation[robot.grip_site])
    _copy(arm.joints, physics.qpos)
    _copy(arm.joint_speeds, physics.qvel)
    full = np.empty((6, len(physics.qvel)))
    _mj_jac_site(robot.model, physics.data, full.ctypes.data, full[3:].ctypes.data, robot.grip_site)
    for axis in range(6):
        _copy(arm.jacobian[axis], full[axis])
    # MuJoCo stores each row of the mass matrix from the diagonal back through the parents.
    for row in range(JOINTS):
        for column in range(row + 1):
            entry = physics.sparse_mass[robot.mass_rows[row] + row - column]
            arm.mass[row, column] = arm.mass[column, row] = entry


@compiled
def _set_goal(arm: Controller, action: np.ndarray) -> None:
    turn = np.empty(3)
    for axis in range(3):
        shift = min(max(action[axis], -1.0), 1.0) * MAX_TRANSLATION
        arm.goal_position[axis] = arm.position[axis] + shift
        turn[axis] = min(max(action[3 + axis], -1.0), 1.0) * MAX_ROTATION
    # With no turn asked for, the old goal stands: it is not renewed from the present pose.
    if turn.any():
        goal = _product(_rotation_in_float32(turn), arm.rotation)
        _copy(arm.goal_rotation.reshape(9), goal.reshape(9))


@compiled
def _rotation_in_float32(turn: np.ndarray) -> np.ndarray:
    """The matrix of a rotation vector, with robosuite's rounding."""
    angle = np.sqrt(turn[0] ** 2 + turn[1] ** 2 + turn[2] ** 2)
    q = np.empty(4, np.float32)
    q[0] = np.cos(angle / 2)
    for axis in range(3):
        q[1 + axis] = turn[axis] / angle * np.sin(angle / 2)
    scale = np.sqrt(2.0 / np.dot(q, q))
    for part in range(4):
        q[part] *= scale
    w, x, y, z = q
    return np.array(
        (
            (1.0 - y * y - z * z, np.float64(x * y - z * w), np.float64(x * z + y * w)),
            (np.float64(x * y + z * w), 1.0 - x * x - z * z, np.float64(y * z - x * w)),
            (np.float64(x * z - y * w), np.float64(y * z + x * w), 1.0 - x * x - y * y),
        )
    )


@compiled
def _torques(arm: Controller) -> np.ndarray:
    """Jᵀ·Λ·(wanted acceleration), plus a pull to the rest posture that leaves the hand alone."""
    jacobian = arm.jacobian
    transposed = jacobian.T.copy()
    inverse_inertia = _product(jacobian, _solve(arm.mass, transposed))

    velocity = _product(jacobian, arm.joint_speeds.reshape(JOINTS, 1))
    twist = _product(arm.goal_rotation, arm.rotation.T.copy())
    wanted = np.empty((6, 1))
    for axis in range(3):
        after, last = (axis + 1) % 3, (axis + 2) % 3
        wanted[axis, 0] = KP * (arm.goal_position[axis] - arm.position[axis])
        wanted[3 + axis, 0] = KP * 0.5 * (twist[last, after] - twist[after, last])
    for axis in range(6):
        wanted[axis, 0] -= 2 * np.sqrt(KP) * velocity[axis, 0]

    posture = np.empty((JOINTS, 1))
    for joint in range(JOINTS):
        offset = arm.rest_posture[joint] - arm.joints[joint]
        posture[joint, 0] = KP_POSTURE * offset - 2 * np.sqrt(KP_POSTURE) * arm.joint_speeds[joint]

    # Position and orientation each use their own block of the inertia, uncoupled.
    force = _solve(inverse_inertia[:3, :3].copy(), wanted[:3])
    torque = _solve(inverse_inertia[3:, 3:].copy(), wanted[3:])
    felt_at_hand = _solve(inverse_inertia, _product(jacobian, posture))
    wrench = np.concatenate((force, torque)) - felt_at_hand
    return (_product(transposed, wrench) + _product(arm.mass, posture)).reshape(JOINTS)


# At these sizes plain loops beat BLAS and LAPACK, and they round alike on every processor.


@compiled
def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.zeros((left.shape[0], right.shape[1]))
    for row in range(left.shape[0]):
        for inner in range(left.shape[1]):
            for column in range(right.shape[1]):
                result[row, column] += left[row, inner] * right[inner, column]
    return result


@compiled
def _solve(positive_definite: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""
    matrix, result = positive_definite.copy(), right.copy()
    size = len(matrix)
    for pivot in range(size):
        for row in range(size):
            if row != pivot:
                factor = matrix[row, pivot] / matrix[pivot, pivot]
                for column in range(pivot + 1, size):
                    matrix[row, column] -= factor * matrix[pivot, column]
                for column in range(result.shape[1]):
                    result[row, column] -= factor * result[pivot, column]
    for row in range(size):
        for column in range(result.shape[1]):
            result[row, column] /= matrix[row, row]
    return result


@compiled
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Fills `target` from the head of `source`. Slice assignment takes seconds to compile."""
    for index in range(len(target)):
        target[index] = source[index]
