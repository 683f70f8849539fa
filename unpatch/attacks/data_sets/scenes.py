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
FIRST_FRAMES = 5  # of so many demonstrations, to even out where the objects lie
# As 1 − correlation. A scene's own frames score up to 0.28, even from another version of MuJoCo.
MOST_DIFFERENCE = 0.35
CLEARLY_BETTER = 1.5  # a wrist view can look much like its mirror image
TIE = 1.05  # between two scenes' differences


class Flips(NamedTuple):
    """The axes of a stored frame that must be reversed."""

    rows: bool = False
    columns: bool = False
    channels: bool = False

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.flip(frame, tuple(itertools.compress(range(3), self))))


class Camera(NamedTuple):
    """Where a data set keeps one camera's frames, and how."""

    key: str
    flips: Flips
    difference: float | None = None  # from the rendered frame; None if it is nothing like it


class Openings:
    """The first frames of some demonstrations from one source."""

    def __init__(self, demonstrations: Sequence[Demonstration]) -> None:
        self._shown, first = demonstrations[:FIRST_FRAMES], demonstrations[0]
        self._source, self._keys = first.source, first.keys
        self._usual = Flips(first.upside_down, first.upside_down)
        self._thumbnails: dict[str, np.ndarray] = {}

    def cameras(self, task: Task, names: Sequence[str]) -> list[Camera]:
        """What the frames cannot tell is taken from the keys' names and the format."""
        found = self._found(task, "wrist" in names)
        if lacking := [name for name in names if name not in found]:
            raise UnpatchError(
                f"{self._source} has no {lacking[0]} camera, which the policy needs. Its colour "
                f"images are: {', '.join(self._keys) or 'none'}."
            )
        return [found[name] for name in names]

    def likeliest(self, tasks: Sequence[Task]) -> list[Task]:
        """The task whose scene they show, or all those that the frames cannot tell apart.

        Both cameras are compared, since some scenes differ by little more than one small object.
        """
        found = [self._found(task, with_wrist=True) for task in tasks]
        totals = np.zeros(len(tasks))
        for name in CAMERA_NAMES:
            each = [own[name].difference if name in own else None for own in found]
            if any(difference is not None for difference in each):
                totals += [MOST_DIFFERENCE if own is None else own for own in each]
        return list(itertools.compress(tasks, totals <= TIE * totals.min()))

    def _found(self, task: Task, with_wrist: bool) -> dict[str, Camera]:
        agent, wrist = self._camera(task, "agent", self._keys, self._usual), None
        if with_wrist:
            others = [key for key in self._keys if not agent or key != agent.key]
            wrist = self._camera(task, "wrist", others, agent.flips if agent else self._usual)
        return {name: own for name, own in {"agent": agent, "wrist": wrist}.items() if own}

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
    """Tasks begin alike if they share a suite and, where their names give one, a scene."""
    return f"{task.suite} {task.name[: -len(task.instruction)]}".strip("_ ")


def thumbnail(frames: Sequence[np.ndarray]) -> np.ndarray:
    size = (THUMBNAIL, THUMBNAIL)
    small = [np.asarray(Image.fromarray(f).resize(size, Image.Resampling.BOX)) for f in frames]
    return np.mean(small, axis=0).round().astype(np.uint8)


@functools.cache
def _rendered() -> dict[str, np.ndarray]:
    with np.load(RENDERED) as archive:
        return dict(archive)


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """Blind to brightness and contrast, which differ between renderers."""
    a, b = (image.ravel() - image.mean() for image in (one, other))
    return float(1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
