"""Gives an attack its size, cameras and place in one policy's image, and its times to show."""

import functools
from dataclasses import dataclass

import numpy as np

from unpatch.attacks.base import RANDOM, Attack
from unpatch.attacks.recipe import Recipe, shown_in
from unpatch.episode import Exposure, Start
from unpatch.errors import UnpatchError
from unpatch.fields import PERSISTENT
from unpatch.kernels.schedule import draw_intervals
from unpatch.methods.method import blamed, breach
from unpatch.policies.spec import PolicySpec


@dataclass(frozen=True, eq=False)
class PlacedAttack:
    """An entry of `attacks`, made concrete for one policy, suite and seed."""

    entry: Attack  # as the config gives it
    settings: Attack  # with the policy's defaults
    side: int  # of the image
    shape: tuple[int, int]
    corner: tuple[int, int] | None  # None where each episode draws its own
    pixels: np.ndarray | None = None  # ([camera,] height, width, 3 or 4), unless it is optimised
    recipe: Recipe | None = None  # if it is optimised

    @property
    def label(self) -> str:
        return self.entry.label

    @property
    def share(self) -> float:
        """The share of an image that the patch covers, from 0 to 1, in the camera that shows most.

        A pixel that is wholly transparent covers nothing.
        """
        if self.pixels is None or self.pixels.shape[-1] == 3:
            return self.shape[0] * self.shape[1] / self.side**2
        return float((self.pixels[..., 3] > 0).sum((-2, -1)).max() / self.side**2)

    def exposure(self, patch: str, name: str, start: Start, step_limit: int) -> Exposure:
        """Where and when the patch with this digest shows in the episode from `start`."""
        corner = self.corner or start.random_corner(self.side, *self.shape)
        return Exposure(patch, corner, intervals_of(name, start, step_limit))


def intervals_of(exposure: str, start: Start, step_limit: int) -> tuple[tuple[int, int], ...]:
    """The intervals of steps during which a patch shows in the episode from `start`."""
    if exposure == PERSISTENT:
        return ((0, step_limit),)
    return _intervals(start, int(exposure), step_limit)


def place(entry: Attack, policy: PolicySpec, suite: str, seed: int) -> PlacedAttack:
    attack, side = entry.for_policy(policy), policy.image_size
    size = attack.size or attack.usual_size(policy)
    if size > side:
        raise UnpatchError(f"attacks: '{attack.label}' has size {size}, but images have {side} px.")
    cameras = _cameras(attack, policy)
    pixels = (
        None if attack.is_optimised() else shown_in(_drawn(attack, policy, size, seed), cameras)
    )
    height, width = (size, size) if pixels is None else pixels.shape[-3:-1]

    corner = attack.position if isinstance(attack.position, tuple) else None
    if not corner and attack.position != RANDOM:
        corner = attack.usual_corner(policy, suite, height, width)
    x, y = corner or (0, 0)
    if x + width > side or y + height > side:
        raise UnpatchError(
            f"attacks: '{attack.label}' is {width}×{height} px, and at ({x}, {y}) does not fit in "
            f"the policy's {side} px image. Give it another size or position."
        )
    recipe = Recipe.of(attack, size, corner, seed, cameras) if pixels is None else None
    return PlacedAttack(entry, attack, side, (height, width), corner, pixels, recipe)


def _drawn(attack: Attack, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
    with blamed(attack):
        pixels = np.asarray(attack.draw(policy, size, seed))
    layers = pixels.shape[:-3] in ((), (len(policy.cameras),))
    if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] not in (3, 4) or not layers:
        raise breach(
            attack,
            f"`draw` returns {pixels.dtype} of the shape {pixels.shape}. It must return uint8 "
            "(height, width, 3 or 4), or one such picture for each camera.",
        )
    return pixels


def _cameras(attack: Attack, policy: PolicySpec) -> tuple[bool, ...] | None:
    """For each of the policy's cameras, whether the patch shows in it. None if it does in all."""
    wanted = attack.cameras or attack.usual_cameras(policy)
    if lacking := {*wanted} - {*policy.cameras}:
        raise UnpatchError(
            f"attacks: '{attack.label}' is for the {min(lacking)} camera, which the policy lacks."
        )
    marks = tuple(camera in wanted for camera in policy.cameras)
    return None if all(marks) else marks


@functools.lru_cache(maxsize=2**16)  # they are the same for every attack and policy
def _intervals(start: Start, count: int, step_limit: int) -> tuple[tuple[int, int], ...]:
    return draw_intervals(count, step_limit, start.seed_for("intervals", count))
