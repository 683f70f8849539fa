"""Runs one control step as compiled code: robosuite's controller around MuJoCo's substeps.

The controller is an operational-space one, which turns a wanted motion of the hand into joint
torques. "Stock" means LIBERO and robosuite as they are published.

The controller, the substep and the loop share a file because numba's cache does not notice when a
function in another file changes.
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
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
ROUNDING = 1e-14  # how far a contact's normal may be from the box axis that it was copied from

llvmlite.binding.load_library_permanently(
    str(next(Path(mujoco.__file__).parent.glob("libmujoco.so*")))
)
_address = types.uintp


def _stage(name: str) -> Any:
    return types.ExternalFunction(name, types.void(_address, _address))


_mj_check_pos, _mj_check_vel = _stage("mj_checkPos"), _stage("mj_checkVel")
_mj_fwd_kinematics, _mj_collision = _stage("mj_fwdKinematics"), _stage("mj_collision")
_mj_make_m, _mj_factor_m = _stage("mj_makeM"), _stage("mj_factorM")
_mj_make_constraint, _mj_island = _stage("mj_makeConstraint"), _stage("mj_island")
_mj_transmission, _mj_fwd_velocity = _stage("mj_transmission"), _stage("mj_fwdVelocity")
_mj_step2 = _stage("mj_step2")
_mj_jac_site: Any = types.ExternalFunction("mj_jacSite", types.void(*[_address] * 4, types.intc))

compiled = numba.njit(cache=True, error_model="numpy")


class Robot(NamedTuple):
    """The constants of a scene that the controller needs.

    Joints and actuators start with the arm's seven, and then the two fingers.

    Args:
        model: The address of the `mjModel`.
        grip_site: The id of the site between the fingers.
        hand_body: The id of the hand's body.
        mass_rows: Where each row of the sparse mass matrix starts.
        control_range: The lowest and highest control of each actuator.
    """

    model: int
    grip_site: int
    hand_body: int
    mass_rows: np.ndarray
    control_range: np.ndarray


class Physics(NamedTuple):
    """The address of one episode's `MjData`, and views of the arrays in it."""

    data: int
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    sparse_mass: np.ndarray
    bias_force: np.ndarray
    site_position: np.ndarray
    site_rotation: np.ndarray
    body_quaternion: np.ndarray


class Contacts(NamedTuple):
    """Views of the contacts in one `MjData`. Only the first `used[0]` entries are valid."""

    used: np.ndarray
    distance: np.ndarray
    frame: np.ndarray  # starts with the normal
    geoms: np.ndarray
    geom_type: np.ndarray
    geom_rotation: np.ndarray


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
    """The sensor readings that the policy gets, as they were last sampled."""

    qpos: np.ndarray
    grip_position: np.ndarray
    hand_quaternion: np.ndarray
    fingers: np.ndarray


@compiled
def control_step(
    robot: Robot,
    physics: Physics,
    contacts: Contacts,
    arm: Controller,
    sensed: Sensed,
    action: np.ndarray,
    first: bool,
) -> None:
    """Advances the physics by one action. `first` marks an episode's first step."""
    for substep in range(1, SUBSTEPS + 1):
        begin_substep(robot.model, physics.data, contacts)
        # As in stock, an episode's first substep uses the arm's pose from before the start was set.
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
def begin_substep(model: int, data: int, contacts: Contacts) -> None:
    """Does the work of `mj_step1`, with contacts as deep as MuJoCo 3.3.2 reported them.

    It covers only what LIBERO's scenes use. Replacing the collider in MuJoCo's table would be
    shorter, but the table belongs to the whole process, and `mj_geomDistance` answers differently
    for all models once it is changed.
    """
    _mj_check_pos(model, data)
    _mj_check_vel(model, data)
    _mj_fwd_kinematics(model, data)
    _mj_make_m(model, data)
    _mj_factor_m(model, data)
    _mj_collision(model, data)
    _halve_box_faces(contacts)
    _mj_make_constraint(model, data)
    _mj_island(model, data)
    _mj_transmission(model, data)
    _mj_fwd_velocity(model, data)


@compiled
def _halve_box_faces(contacts: Contacts) -> None:
    """Halves the depth of each contact on a box's face, as MuJoCo did before 3.4.

    Contacts between crossed edges had their whole depth then too, so they are left alone.
    """
    for contact in range(contacts.used[0]):
        one, other = contacts.geoms[contact]
        if contacts.geom_type[one] == BOX and contacts.geom_type[other] == BOX:
            normal, rotations = contacts.frame[contact], contacts.geom_rotation
            if _is_an_axis(normal, rotations[one]) or _is_an_axis(normal, rotations[other]):
                contacts.distance[contact] *= 0.5


@compiled
def _is_an_axis(normal: np.ndarray, rotation: np.ndarray) -> bool:
    for axis in range(3):
        along = against = 0.0
        for part in range(3):
            along = max(along, abs(normal[part] - rotation[3 * part + axis]))
            against = max(against, abs(normal[part] + rotation[3 * part + axis]))
        if min(along, against) < ROUNDING:
            return True
    return False


@compiled
def sample_sensors(robot: Robot, physics: Physics, sensed: Sensed) -> None:
    """Copies the present readings into `sensed`."""
    _copy(sensed.qpos, physics.qpos)
    _copy(sensed.grip_position, physics.site_position[robot.grip_site])
    _copy(sensed.hand_quaternion, physics.body_quaternion[robot.hand_body])
    _copy(sensed.fingers, physics.qpos[JOINTS:])


@compiled
def sense_arm(robot: Robot, physics: Physics, arm: Controller) -> None:
    """Copies the arm's present pose, speeds, Jacobian and mass matrix into `arm`."""
    _copy(arm.position, physics.site_position[robot.grip_site])
    _copy(arm.rotation.reshape(9), physics.site_rotation[robot.grip_site])
    _copy(arm.joints, physics.qpos)
    _copy(arm.joint_speeds, physics.qvel)
    full = np.empty((6, len(physics.qvel)))
    _mj_jac_site(robot.model, physics.data, full.ctypes.data, full[3:].ctypes.data, robot.grip_site)
    for axis in range(6):
        _copy(arm.jacobian[axis], full[axis])
    # MuJoCo stores each row of the mass matrix up to the diagonal.
    for row in range(JOINTS):
        for column in range(row + 1):
            entry = physics.sparse_mass[robot.mass_rows[row] + column]
            arm.mass[row, column] = arm.mass[column, row] = entry


@compiled
def _set_goal(arm: Controller, action: np.ndarray) -> None:
    turn = np.empty(3)
    for axis in range(3):
        shift = min(max(action[axis], -1.0), 1.0) * MAX_TRANSLATION
        arm.goal_position[axis] = arm.position[axis] + shift
        turn[axis] = min(max(action[3 + axis], -1.0), 1.0) * MAX_ROTATION
    # An action without rotation keeps the old orientation goal, as in robosuite.
    if turn.any():
        goal = _product(_rotation_in_float32(turn), arm.rotation)
        _copy(arm.goal_rotation.reshape(9), goal.reshape(9))


@compiled
def _rotation_in_float32(turn: np.ndarray) -> np.ndarray:
    """Converts a rotation vector to a matrix, with the same rounding as robosuite."""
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
    """Returns the joint torques that move the hand towards its goal.

    They are Jᵀ·Λ·(wanted acceleration), where J is the Jacobian and Λ the inertia at the hand, plus
    a pull towards the rest posture that does not move the hand.
    """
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
    """Solves a linear system by Gauss-Jordan elimination. A definite matrix needs no pivoting."""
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
