"""An entry of `attacks` made concrete for one policy, suite and seed."""

import functools
from dataclasses import dataclass

import numpy as np

from unpatch.attacks.ready_made import plain_patch
from unpatch.attacks.recipe import Recipe, shown_in
from unpatch.config.attack import DRIFT_PATCH, PAPER_IMAGE, PAPER_PATCH, RANDOM, AttackConfig
from unpatch.episode import Exposure, Start
from unpatch.errors import UnpatchError
from unpatch.fields import PERSISTENT
from unpatch.flows.patch_files import from_files
from unpatch.kernels.schedule import draw_intervals
from unpatch.policies.spec import PolicySpec

# UADA's corner in each suite, in a 224 px image. It has none for LIBERO-90.
PAPER_CORNERS = {
    "libero_10": (5, 160),
    "libero_90": (5, 160),
    "libero_spatial": (120, 160),
    "libero_object": (30, 150),
    "libero_goal": (15, 158),
}


@dataclass(frozen=True, eq=False)
class Attack:
    config: AttackConfig
    side: int  # of the image
    shape: tuple[int, int]
    corner: tuple[int, int] | None  # None where each episode draws its own
    pixels: np.ndarray | None  # ([camera,] height, width, 3 or 4), if it is ready made
    recipe: Recipe | None

    @property
    def share(self) -> float:
        """The share of an image that the patch covers, from 0 to 1, in the camera that shows most.

        A pixel that is wholly transparent covers nothing.
        """
        if self.pixels is None or self.pixels.shape[-1] == 3:
            return self.shape[0] * self.shape[1] / self.side**2
        return float((self.pixels[..., 3] > 0).sum((-2, -1)).max() / self.side**2)

    def exposure(self, patch: str, name: str, start: Start, step_limit: int) -> Exposure:
        corner = self.corner or start.random_corner(self.side, *self.shape)
        if name == PERSISTENT:
            return Exposure(patch, corner, ((0, step_limit),))
        return Exposure(patch, corner, _intervals(start, int(name), step_limit))


@functools.lru_cache(maxsize=2**16)  # every attack and policy has the same
def _intervals(start: Start, count: int, step_limit: int) -> tuple[tuple[int, int], ...]:
    return draw_intervals(count, step_limit, start.seed_for("intervals", count))


def usual_size(spec: PolicySpec, paper_size: int = PAPER_PATCH) -> int:
    return round(paper_size * spec.image_size / PAPER_IMAGE)


def make_attack(config: AttackConfig, spec: PolicySpec, suite: str, seed: int) -> Attack:
    side, drift = spec.image_size, config.kind == "drift"
    size = config.size or usual_size(spec, DRIFT_PATCH if drift else PAPER_PATCH)
    if size > side:
        raise UnpatchError(f"attacks: '{config.label}' has size {size}, but images have {side} px.")
    cameras = _cameras(config, spec)
    pixels = None
    if config.file:
        pixels = shown_in(from_files(config, spec), cameras)
    elif not config.is_optimised:
        pixels = shown_in(plain_patch(config.kind, size, seed), cameras)
    height, width = (size, size) if pixels is None else pixels.shape[-3:-1]

    settings = config.settings(spec.training.get(config.kind, {})) if config.is_optimised else {}
    # EDPA alone is also evaluated as it is trained: anywhere.
    roams = config.kind == "edpa" and settings["anywhere"] and not config.position
    corner = None if roams else _corner(config, spec, suite, height, width)
    x, y = corner or (0, 0)
    if x + width > side or y + height > side:
        raise UnpatchError(
            f"attacks: '{config.label}' is {width}×{height} px, and at ({x}, {y}) does not fit in "
            f"the policy's {side} px image. Give it another size or position."
        )
    recipe = None
    if config.is_optimised:
        recipe = Recipe(
            kind=config.kind, size=size, position=corner, seed=seed, shown_in=cameras, **settings
        )
    return Attack(config, side, (height, width), corner, pixels, recipe)


def _cameras(config: AttackConfig, spec: PolicySpec) -> tuple[bool, ...] | None:
    wanted = config.cameras or (spec.cameras[-1:] if config.kind == "drift" else spec.cameras)
    if lacking := {*wanted, *(["wrist"] if config.wrist_file else [])} - {*spec.cameras}:
        raise UnpatchError(
            f"attacks: '{config.label}' is for the {min(lacking)} camera, which the policy lacks."
        )
    marks = tuple(camera in wanted for camera in spec.cameras)
    return None if all(marks) else marks


def _corner(
    config: AttackConfig, spec: PolicySpec, suite: str, height: int, width: int
) -> tuple[int, int] | None:
    side = spec.image_size
    if isinstance(config.position, tuple):
        return config.position
    if config.position == RANDOM:
        return None
    if config.kind == "drift":
        return (side - width) // 2, side - height
    x, y = spec.patch_corner or (round(at * side / PAPER_IMAGE) for at in PAPER_CORNERS[suite])
    return max(0, min(x, side - width)), max(0, min(y, side - height))
