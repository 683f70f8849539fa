"""Tells what a data set's frames show, by comparing them with frames that unpatch has rendered.

Converters turn frames, mirror them, swap their colours and mix up cameras, and no format records
it. The rendered frames are bundled, since the machine that reads a data set may have no OpenGL.
"""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from unpatch.attacks.data_sets.demonstration import Demonstration
from unpatch.errors import UnpatchError
from unpatch.policies.vla.lerobot_format import CAMERA_NAMES
from unpatch.sim.tasks import Task

RENDERED = Path(__file__).with_name("scenes.npz")  # made by scripts/render-scenes
THUMBNAIL = 32
FIRST_FRAMES = 5  # demonstrations whose first frames are averaged, to even out the layouts
# A difference is 1 − correlation. Frames of the same scene differ by up to 0.28, even if another
# version of MuJoCo drew them.
MOST_DIFFERENCE = 0.35
# Unusual flips must fit this many times better, since a wrist view can resemble its mirror image.
CLEARLY_BETTER = 1.5
TIE = 1.05  # two scenes are tied if their differences are within this ratio


class Flips(NamedTuple):
    """The axes of a stored frame that must be reversed."""

    rows: bool = False
    columns: bool = False
    channels: bool = False

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.flip(frame, tuple(itertools.compress(range(3), self))))


class Camera(NamedTuple):
    """Where a data set keeps one camera's frames, and how.

    Args:
        key: The data set's name for the camera.
        flips: The axes to reverse.
        difference: How much its frames differ from the rendered one, or None if they do not match.
    """

    key: str
    flips: Flips
    difference: float | None = None


class FirstFrames:
    """Compares the first frames of `demonstrations`, all from one source, with rendered ones."""

    def __init__(self, demonstrations: Sequence[Demonstration]) -> None:
        self._shown, first = demonstrations[:FIRST_FRAMES], demonstrations[0]
        self._source, self._keys = first.source, first.keys
        self._usual = Flips(first.upside_down, first.upside_down)
        self._thumbnails: dict[str, np.ndarray] = {}

    def cameras(self, task: Task, names: Sequence[str]) -> list[Camera]:
        """Finds the data set's camera for each of `names`.

        Where the frames match no rendered one, the keys' names and the format decide.
        """
        found = self._found(task, "wrist" in names)
        if lacking := [name for name in names if name not in found]:
            raise UnpatchError(
                f"{self._source} has no {lacking[0]} camera, which the policy needs. Its colour "
                f"images are: {', '.join(self._keys) or 'none'}."
            )
        return [found[name] for name in names]

    def likeliest(self, tasks: Sequence[Task]) -> list[Task]:
        """Returns the task whose scene the frames show, or all that they cannot tell apart.

        Both cameras are compared, since some scenes differ by little more than one small object.
        """
        found = [self._found(task, with_wrist=True) for task in tasks]
        totals = np.zeros(len(tasks))
        for name in CAMERA_NAMES:
            each = [cameras[name].difference if name in cameras else None for cameras in found]
            if any(difference is not None for difference in each):
                totals += [MOST_DIFFERENCE if value is None else value for value in each]
        return list(itertools.compress(tasks, totals <= TIE * totals.min()))

    def _found(self, task: Task, with_wrist: bool) -> dict[str, Camera]:
        agent, wrist = self._camera(task, "agent", self._keys, self._usual), None
        if with_wrist:
            others = [key for key in self._keys if not agent or key != agent.key]
            wrist = self._camera(task, "wrist", others, agent.flips if agent else self._usual)
        return {name: camera for name, camera in {"agent": agent, "wrist": wrist}.items() if camera}

    def _camera(self, task: Task, name: str, keys: Sequence[str], usual: Flips) -> Camera | None:
        rendered = _rendered()[f"{scene_of(task)} {name}"]
        named = [key for key in keys if key.rpartition(".")[2] in CAMERA_NAMES[name]]
        for key in dict.fromkeys([*named, *keys]):
            differences = {
                flips: _difference(flips(self._thumbnail(key)), rendered)
                for flips in itertools.starmap(Flips, itertools.product((False, True), repeat=3))
            }
            least, best = min((difference, flips) for flips, difference in differences.items())
            if least < MOST_DIFFERENCE:
                clear = CLEARLY_BETTER * least < differences[usual]
                return Camera(key, best if clear else usual, least)
        return Camera(named[0], usual) if named else None

    def _thumbnail(self, key: str) -> np.ndarray:
        if key not in self._thumbnails:
            frames = [shown.frame(key, 0) for shown in self._shown]
            for frame in frames:
                if frame.dtype != np.uint8:
                    raise UnpatchError(
                        f"{self._source} holds {key} as {frame.dtype}. Store its frames as uint8."
                    )
            self._thumbnails[key] = thumbnail(frames)
        return self._thumbnails[key]


def scene_of(task: Task) -> str:
    """Names a task's scene: its suite and, where the task's name gives one, its room."""
    return f"{task.suite} {task.name[: -len(task.instruction)]}".strip("_ ")


def thumbnail(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Shrinks the frames and averages them."""
    size = (THUMBNAIL, THUMBNAIL)
    small = [np.asarray(Image.fromarray(f).resize(size, Image.Resampling.BOX)) for f in frames]
    return np.mean(small, axis=0).round().astype(np.uint8)


@functools.cache
def _rendered() -> dict[str, np.ndarray]:
    with np.load(RENDERED) as archive:
        return dict(archive)


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """Returns 1 − correlation, which ignores the renderer's brightness and contrast."""
    a, b = (image.ravel() - image.mean() for image in (one, other))
    return float(1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
