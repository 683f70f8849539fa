"""Draws a stored episode's frames again from its simulator states, with the patch pasted on."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from unpatch.flows.contents import EpisodeRow, RunContents, start_of
from unpatch.kernels.patch import paste, to_pixels
from unpatch.sim.simulators import FastSimulator


def redrawn(
    contents: RunContents, episodes: Sequence[tuple[EpisodeRow, Sequence[int]]]
) -> Iterator[np.ndarray]:
    """Yields uint8 frames (call, camera, size, size, 3) for each episode, before any defense.

    Args:
        contents: The run that the episodes belong to.
        episodes: Each has its row, and the numbers of the policy calls to draw. A scene takes
            seconds to load, so episodes of one task should be next to each other.
    """
    with contextlib.ExitStack() as open_scene:
        loaded = None
        for row, calls in episodes:
            if (scene := (start_of(row).task, contents.view(row["policy"]))) != loaded:
                open_scene.close()
                simulator = open_scene.enter_context(contextlib.closing(FastSimulator(*scene)))
                loaded = scene
            worlds: Any = (SimpleNamespace(snapshot=np.array(row["sim_states"][n])) for n in calls)
            frames = np.stack([simulator.frames(world) for world in worlds])
            if (patched := np.array([row["patched"][n] for n in calls])).any():
                frames[patched] = _pasted(frames[patched], *contents.patch_in(row))
            yield frames


def _pasted(frames: np.ndarray, pixels: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
    images, patch = (to_pixels(torch.tensor(array, device="cpu")) for array in (frames, pixels))
    pasted = paste(images, patch, torch.tensor([corner] * len(frames), device="cpu"))
    return (255 * pasted).round().byte().movedim(2, -1).numpy()
