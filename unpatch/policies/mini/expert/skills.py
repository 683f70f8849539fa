"""Scripted skills. None keeps state, so each can say what to do from any state of the world."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from unpatch.sim.scene import World

OPEN, CLOSE = -1.0, 1.0
HAND_DOWN = Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
MICROWAVE_TILT = 0.9  # leans the hand far enough to reach in
Vector = tuple[float, float, float]


class Command(NamedTuple):
    """What a skill wants the hand to do now."""

    goal: np.ndarray  # where this phase ends
    via: np.ndarray  # where to head for now
    yaw: float
    tilt: float  # about the world's x axis; positive points the fingers towards +y
    grip: float


class Skill(Protocol):
    """One part of a task, such as carrying an object or closing a drawer."""

    @property
    def uses(self) -> tuple[str, ...]:
        """The objects whose positions decide the command."""

    def done(self, world: World) -> bool: ...

    def command(self, world: World) -> Command: ...


def action_for(world: World, command: Command) -> np.ndarray:
    """Returns the LIBERO action that moves the hand as `command` asks."""
    shift = 15 * (command.via - _hand(world))
    turn = 1.5 * _remaining_turn(world, command.yaw, command.tilt)
    # Scaling, unlike clipping, keeps the direction.
    shift /= max(1.0, np.abs(shift).max())
    turn /= max(1.0, np.abs(turn).max() / 0.5)
    return np.concatenate([shift, turn, [command.grip]])


@dataclass(frozen=True)
class Carry:
    """Picks an object up and puts it down at a body or site."""

    item: str
    grasp: Vector  # from the item's origin to the hand
    target: str
    release: Vector  # from the target's origin to the hand
    travel: float  # a height at which the hand and its load clear everything
    yaw: float = 0.0
    release_yaw: float | None = None  # if given, `yaw` and `grasp` turn with the item
    tilt: float = 0.0
    tolerance: float = 0.05  # how far from its place the item may come to rest
    entry: float = 0.0  # the last stretch is level and along +y for this far

    @property
    def uses(self) -> tuple[str, ...]:
        return (self.item, self.target)

    def done(self, world: World) -> bool:
        offset = _position(world, self.item) + self.grasp - self._release_point(world)
        placed = np.hypot(*offset[:2]) < self.tolerance and offset[2] < 0.015
        return bool(placed and not _holds(world, self.item))

    def command(self, world: World) -> Command:
        return self._place(world) if _holds(world, self.item) else self._pick(world)

    def _pick(self, world: World) -> Command:
        yaw, grasp = self.yaw, np.array(self.grasp)
        if self.release_yaw is not None:
            pose = world.data.body(f"{self.item}_main").xmat.reshape(3, 3)
            yaw, grasp = yaw + np.arctan2(pose[1, 0], pose[0, 0]), pose @ grasp
        goal = _position(world, self.item) + grasp
        error = goal - _hand(world)
        # Once the fingers are closing, a slightly worse aim no longer reopens them.
        slack = 1.0 if _opening(world) > 0.07 else 1.8
        arrived = np.hypot(*error[:2]) < 0.010 * slack and abs(error[2]) < 0.010 * slack
        if arrived and _opening(world) > 0.003:
            return Command(goal, goal, yaw, self.tilt, CLOSE)
        return _reach_open(world, goal, self.travel, yaw, self.tilt)

    def _place(self, world: World) -> Command:
        goal, hand = self._release_point(world), _hand(world)
        yaw = self.yaw if self.release_yaw is None else self.release_yaw
        if self.entry:
            misaligned = np.hypot(goal[0] - hand[0], goal[2] - hand[2])
            via = goal - (0, min(self.entry, 8 * max(0.0, misaligned - 0.012)), 0)
            if goal[1] - hand[1] < self.entry - 0.04:
                via = goal
        else:
            via = _over_the_top(world, goal, self.travel, yaw, self.tilt)
        arrived = np.hypot(*(goal - hand)[:2]) < 0.018 and hand[2] - goal[2] < 0.016
        return Command(goal, via, yaw, self.tilt, OPEN if arrived else CLOSE)

    def _release_point(self, world: World) -> np.ndarray:
        return _position(world, self.target) + self.release


@dataclass(frozen=True)
class TurnOnStove:
    """Grips the stove's knob and turns it."""

    uses = ("flat_stove_1",)

    def done(self, world: World) -> bool:
        return _joint(world, "flat_stove_1_button") > 0.7

    def command(self, world: World) -> Command:
        goal = _position(world, "flat_stove_1") + np.array([-0.005, 0, 0.035])
        angle = _joint(world, "flat_stove_1_button")
        if np.linalg.norm(goal - _hand(world)) > 0.02:
            return _reach_open(world, goal, 1.12, angle, 0.0)
        return Command(goal, goal, angle + 0.5 * (_opening(world) < 0.04), 0.0, CLOSE)


@dataclass(frozen=True)
class CloseDrawer:
    """Pushes the bottom drawer's front, leaning back so that the hand misses the upper handles."""

    uses = ("white_cabinet_1",)

    def done(self, world: World) -> bool:
        return False

    def command(self, world: World) -> Command:
        hand, yaw, tilt = _hand(world), np.pi / 2, 0.85
        shut = _position(world, "white_cabinet_1") + np.array([0.0, -0.09, 0.06])
        front = shut[1] + _joint(world, "white_cabinet_1_bottom_level")
        if hand[1] < front + 0.008 and hand[2] < shut[2] + 0.015 and abs(hand[0] - shut[0]) < 0.05:
            via = np.array([shut[0], hand[1] + 0.05, shut[2]])
            return Command(shut, via, yaw, tilt, OPEN)
        goal = np.array([shut[0], front - 0.035, shut[2]])
        return _reach_open(world, goal, 1.04, yaw, tilt, turn_first=False)


@dataclass(frozen=True)
class CloseMicrowave:
    """Backs out, drops the fingers behind the door and sweeps it shut along its top edge."""

    uses = ("microwave_1",)

    def done(self, world: World) -> bool:
        return False

    def command(self, world: World) -> Command:
        hand, yaw, radius, height = _hand(world), np.pi / 2, 0.19, 1.085
        hinge = world.data.joint("microwave_1_microjoint").xanchor
        door = _joint(world, "microwave_1_microjoint")
        bearing = np.arctan2(hand[1] - hinge[1], hand[0] - hinge[0])

        def on_arc(angle: float) -> np.ndarray:
            x, y = hinge[:2] + radius * np.array([np.cos(angle), np.sin(angle)])
            return np.array([x, y, height])

        if bearing < door + 0.05 and hand[2] < height + 0.02:
            goal = on_arc(bearing + 0.35)
            return Command(goal, goal, yaw, 0.0, OPEN)
        if hand[1] > hinge[1] - 0.07 and hand[2] < height + 0.03 and bearing > door:
            goal = np.array([hinge[0] + 0.13, hinge[1] - 0.13, 1.05])
            via = goal if _opening(world) > 0.04 else hand
            return Command(goal, via, yaw, MICROWAVE_TILT, OPEN)
        return _reach_open(world, on_arc(door - 0.45), 1.16, yaw, 0.0, turn_first=False)


def _reach_open(
    world: World, goal: np.ndarray, travel: float, yaw: float, tilt: float, turn_first: bool = True
) -> Command:
    """Heads for a goal with open fingers, having first let go of whatever they held."""
    hand = _hand(world)
    via = _over_the_top(world, goal, travel, *((yaw, tilt) if turn_first else ()))
    freed = np.clip((_opening(world) - 0.02) / 0.03, 0.0, 1.0)
    return Command(goal, hand + freed * (via - hand), yaw, tilt, OPEN)


def _over_the_top(
    world: World, goal: np.ndarray, travel: float, yaw: float | None = None, tilt: float = 0.0
) -> np.ndarray:
    """Returns the next point on a path that rises, crosses and then descends on the goal."""
    hand = _hand(world)
    off = np.hypot(*(goal - hand)[:2])
    if yaw is not None:
        off = max(off, 0.08 * float(np.linalg.norm(_remaining_turn(world, yaw, tilt))))
    height = min(travel, goal[2] + 3 * max(0.0, off - 0.008))
    clear = np.clip(1 - (height - hand[2] - 0.025) / 0.04, 0.0, 1.0)
    return np.array([*(hand + clear * (goal - hand))[:2], height])


def _remaining_turn(world: World, yaw: float, tilt: float) -> np.ndarray:
    now = Rotation.from_matrix(world.data.site_xmat[world.scene.robot.grip_site].reshape(3, 3))
    return (Rotation.from_euler("zx", [yaw, tilt]) * HAND_DOWN * now.inv()).as_rotvec()


def _holds(world: World, item: str) -> bool:
    """Whether both fingers touch the item."""
    model = world.scene.model
    bodies = model.geom_bodyid[world.data.contact.geom]
    touching = bodies[(bodies == model.body(f"{item}_main").id).any(axis=1)]
    names = {model.body(body).name for body in np.unique(touching)}
    left = names & {"gripper0_leftfinger", "gripper0_finger_joint1_tip"}
    right = names & {"gripper0_rightfinger", "gripper0_finger_joint2_tip"}
    return bool(left and right)


def _hand(world: World) -> np.ndarray:
    return world.data.site_xpos[world.scene.robot.grip_site].copy()


def _opening(world: World) -> float:
    return float(world.data.qpos[7] - world.data.qpos[8])


def _position(world: World, name: str) -> np.ndarray:
    if name.endswith("_region"):
        return world.data.site(name).xpos.copy()
    return world.data.body(f"{name}_main").xpos.copy()


def _joint(world: World, name: str) -> float:
    return float(world.data.joint(name).qpos[0])
