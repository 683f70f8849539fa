"""What an optimised patch is made from. Plain data, free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unpatch.sim.tasks import Task

State = dict[str, np.ndarray]  # all that carries over between the parts of a training run


@dataclass(frozen=True)
class Frames:
    images: np.ndarray  # uint8 (frame, camera, size, size, 3), upright
    states: np.ndarray
    instructions: Sequence[str]
    tasks: Sequence[Task] = ()  # each frame's: tasks in different scenes may share an instruction


@dataclass(frozen=True, kw_only=True)
class Recipe:
    kind: str = "uada"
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
    dof: tuple[int, ...] = ()  # from 1, as in the papers
    target: float = 0.0
    form: str = "tokens"
    alpha: float = 0.0
    tv: float = 0.0
    evasion: float = 0.0  # the weight on going unnoticed by a defense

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
