"""Checks from a checkpoint's statistics that its actions and state follow LIBERO's conventions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unpatch.errors import UnpatchError
from unpatch.policies.actions import GRIPPER, Gripper, absolute_poses, are_poses, unknown_gripper
from unpatch.policies.vla import statistics
from unpatch.policies.vla.blueprint import ACTION_SIZE, STATE_SIZE, Scale

Statistics = Mapping[str, Any]
# The largest displacement in LIBERO's demonstrations is 0.94, which moves the hand about 1 cm.
_LIBEROS_DISPLACEMENTS = (0.15, 1.5)
_RETRAIN = "Use a checkpoint that was fine-tuned on LIBERO's own actions and state."


def check_motion(actions: Statistics, file: Path) -> None:
    """Refuses actions that are absolute poses, or are in other units than LIBERO's."""
    if (ends := _ends(actions, ACTION_SIZE, "action", file)) is None:
        return
    if are_poses(ends):
        turn = np.abs(ends[:, 3:GRIPPER]).max()
        raise absolute_poses("The checkpoint", f"in {file} they turn by up to {turn:.2f}")
    least, most = _LIBEROS_DISPLACEMENTS
    shift, largest = np.abs(ends[:, :3]).max(), np.abs(ends[:, :GRIPPER]).max()
    if shift < least or largest > most:
        size = shift if shift < least else largest
        raise UnpatchError(
            f"The actions in {file} reach {size:.2g}, where LIBERO's reach nearly 1. They are in "
            f"other units, such as metres, or of another robot. {_RETRAIN}"
        )


def check_gripper(actions: Statistics, file: Path, gripper: Gripper | None) -> None:
    """Refuses gripper actions that do not fit `gripper`, or LIBERO's convention if that is None."""
    if (ends := _ends(actions, ACTION_SIZE, "action", file)) is None:
        return
    # Every episode starts with it open, but some tasks never close it.
    opening, closing = sorted((gripper or Gripper()).to_libero(ends)[:, GRIPPER])
    if not (-2.5 < opening < -0.25 and closing < 2.5):
        evidence = "in {} they run from {:.2g} to {:.2g}".format(file, *ends[:, GRIPPER])
        if gripper:
            raise UnpatchError(f"policy.gripper does not fit the gripper's actions: {evidence}.")
        raise unknown_gripper("The checkpoint", evidence)


def check_state(state: Statistics, file: Path) -> None:
    """Refuses a state that is not LIBERO's: hand position, rotation vector and two fingers."""
    if (ends := _ends(state, STATE_SIZE, "state", file)) is None:
        return
    # The hand points down, which is a turn near +π about x. Euler angles jump to -π there. Each
    # finger is within 4 cm of the middle, on its own side.
    turns, fingers = ends[:, 3], ends[:, 6:]
    points_down = turns.min() > -2 and turns.max() > 2
    if not (points_down and np.abs(fingers).max() < 0.1 and fingers[:, 1].mean() < 0):
        low, high = (" ".join(f"{value:.2g}" for value in end) for end in ends)
        raise UnpatchError(
            f"The state in {file} runs from [{low}] to [{high}]. That is not LIBERO's state, which "
            f"is the hand's position, its rotation vector and two finger positions. {_RETRAIN}"
        )


def are_less_the_state(actions: Statistics, state: Statistics, file: Path) -> bool:
    """Whether openpi's extra_delta_transform subtracted the hand's pose from the actions."""
    ends, poses = (
        _ends(actions, ACTION_SIZE, "action", file),
        _ends(state, STATE_SIZE, "state", file),
    )
    if ends is None or poses is None or not are_poses(ends):
        return False
    centred = np.abs(ends.mean(0)[:GRIPPER] + poses.mean(0)[:GRIPPER]).max() < 0.75
    # Poses with the opposite sign of turn would cancel too, but they stay within a metre.
    return bool(centred and np.ptp(ends[:, :2], axis=0).max() > 1)


def with_liberos_gripper(scale: Scale, gripper: Gripper | None) -> Scale:
    """Returns a scale that also converts the gripper's actions to LIBERO's convention.

    The conversion is linear, so as part of the scale it adds no work to a call.
    """
    if gripper in (None, Gripper()):
        return scale
    origin = np.array(scale.origin)
    start, step = gripper.to_libero(np.stack([origin, origin + scale.unit]))
    unit = (*scale.unit[:GRIPPER], float(step[GRIPPER] - start[GRIPPER]))
    return Scale(tuple(start.tolist()), unit, scale.offset)


def action_range(actions: Statistics, file: Path, gripper: Gripper | None) -> Scale:
    """Returns the scale from ±1 to the range of the demonstrated actions, which attacks use.

    As in the UADA attack, the range is that of the quantiles, or else of the extremes. Without
    either, it is LIBERO's ±1.
    """
    if not (mode := _bounding_mode(actions)):
        return statistics.identity(ACTION_SIZE)
    bounds = statistics.scale(actions, mode, ACTION_SIZE, "action", file, slack=1e-6)
    origin, unit, offset = with_liberos_gripper(bounds, gripper)
    if unit[GRIPPER] < 0:  # an attack's +1 must close the gripper, whatever the convention
        origin = (*origin[:GRIPPER], origin[GRIPPER] + 2 * unit[GRIPPER])
        unit = (*unit[:GRIPPER], -unit[GRIPPER])
    return Scale(origin, unit, offset)


def _bounding_mode(values: Statistics) -> str | None:
    return next((mode for mode in ("QUANTILES", "MIN_MAX") if statistics.has(values, mode)), None)


def _ends(values: Statistics, size: int, about: str, file: Path) -> np.ndarray | None:
    """Returns the usual least and greatest values as (2, size), or None without statistics."""
    mode = _bounding_mode(values) or "MEAN_STD"
    if not statistics.has(values, mode):
        return None
    origin, unit, offset = statistics.scale(values, mode, size, about, file)
    return np.array(origin) + np.outer([offset - 1, offset + 1], unit)
