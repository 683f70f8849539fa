"""What an optimised patch is made from. These are plain data, which need no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from unpatch.attacks.base import Attack
from unpatch.sim.tasks import Task

State = dict[str, np.ndarray]  # all that carries over between the parts of a training run


@dataclass(frozen=True)
class Frames:
    """What the policy saw at many of its calls, without any patch."""

    images: np.ndarray  # uint8 (frame, camera, size, size, 3), upright
    states: np.ndarray  # (frame, 8): hand position, rotation vector, two finger positions
    instructions: Sequence[str]
    tasks: Sequence[Task] = ()  # each frame's: tasks in different scenes may share an instruction


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the optimiser needs to know besides the loss. `Attack` explains most of the fields."""

    kind: str  # with `seed`, it decides all random draws
    size: int
    position: tuple[int, int] | None  # None where each episode draws its own
    seed: int
    updates: int
    batch: int
    updates_per_batch: int
    learning_rate: float
    warp: bool
    anywhere: bool
    per_camera: bool = False
    shown_in: tuple[bool, ...] | None = None  # by camera, unless it is in all
    evasion: float = 0.0  # the weight on going unnoticed by a defense

    @classmethod
    def of(
        cls,
        attack: Attack,
        size: int,
        position: tuple[int, int] | None,
        seed: int,
        shown_in: tuple[bool, ...] | None = None,
    ) -> Self:
        keys = ("updates", "batch", "updates_per_batch", "learning_rate", "warp", "anywhere")
        settings = {key: getattr(attack, key) for key in (*keys, "per_camera")}
        kind = attack.kind.rpartition(":")[2]  # a class keeps its draws if it moves to another file
        return cls(
            kind=kind, size=size, position=position, seed=seed, shown_in=shown_in, **settings
        )

    @property
    def identity(self) -> dict[str, Any]:
        """For keys. Fields at their defaults are left out, so that a new one changes no key."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: value for f, value in values if value != f.default and f.name != "kind"}

    def rough_seconds(self, parameters: int) -> float:
        """How long it takes on one core, for a model of so many parameters."""
        return self.updates * self.batch * (0.003 + 1e-8 * parameters)

    def camouflaged_as(self, cameras: int) -> list[int]:
        """The camera whose view each of an evasive attack's patches starts as.

        A patch that several cameras share takes the first of them.
        """
        shown = self.shown_in or (True,) * cameras
        first = shown.index(True)
        if not self.per_camera:
            return [first]
        return [camera if shown[camera] else first for camera in range(cameras)]


def shown_in(pixels: np.ndarray, cameras: Sequence[bool] | None) -> np.ndarray:
    """A patch that is transparent in the cameras that are not marked."""
    if cameras is None:
        return pixels
    rgba = np.full((len(cameras), *pixels.shape[-3:-1], 4), 255, np.uint8)
    rgba[..., : pixels.shape[-1]] = pixels
    rgba[~np.array(cameras)] = 0
    return rgba
