"""LIBERO's convention for actions, and help with checkpoints and servers that use another.

An action is three displacements and three turns of the hand, each within ±1, and then the gripper.
"""

from typing import NamedTuple

import numpy as np

from unpatch.errors import UnpatchError

GRIPPER = 6  # the gripper's index in an action
# The absolute pose of a hand that points down has a turn near π. A relative turn is at most √3.
_LARGEST_TURN = 2.5


class Gripper(NamedTuple):
    """A policy's convention for the gripper. The defaults are LIBERO's.

    Args:
        open: The action that opens the gripper.
        closed: The action that closes it.
    """

    open: float = -1.0
    closed: float = 1.0

    def to_libero(self, actions: np.ndarray) -> np.ndarray:
        """Returns a copy of `actions` (..., 7), with the gripper in LIBERO's convention."""
        converted = actions.copy()
        middle, half = (self.open + self.closed) / 2, (self.closed - self.open) / 2
        converted[..., GRIPPER] = (actions[..., GRIPPER] - middle) / half
        return converted


def are_poses(actions: np.ndarray) -> bool:
    """Whether any of `actions` (..., 7) has a turn so large that it must be an absolute pose."""
    return bool((np.linalg.norm(actions[..., 3:GRIPPER], axis=-1) > _LARGEST_TURN).any())


def absolute_poses(who: str, evidence: str) -> UnpatchError:
    """Builds the error for a policy whose actions are absolute poses."""
    return UnpatchError(
        f"{who} gives absolute poses of the hand as its actions: {evidence}. unpatch runs LIBERO "
        "with relative control only, where an action is a displacement within ±1. Use a policy "
        "that was trained on LIBERO's own actions."
    )


def unknown_gripper(who: str, evidence: str) -> UnpatchError:
    """Builds the error for a policy that seems to have another convention for the gripper."""
    return UnpatchError(
        f"{who} does not use LIBERO's gripper actions, where -1 opens and 1 closes: {evidence}. "
        "Say what it uses in policy.gripper. Data sets from OpenVLA's RLDS files or from "
        "any4lerobot need `gripper: {open: 1, closed: 0}`."
    )
