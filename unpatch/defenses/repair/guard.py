"""Repairs the frames of one batch."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from unpatch.defenses.guard import Batch, Guard, Verdict
from unpatch.defenses.repair import detect
from unpatch.defenses.repair.lighting import Lighting
from unpatch.defenses.repair.scenes import STEEPNESS, Scenes

UNCHANGED = 0.01  # in a cell's colour and contrast
MOST_ANOMALOUS_SHARE = 0.4  # of the image: past it, this is another scene and not a patch
BLANK = 0.05  # a dead or covered camera: no two of its cells differ by more in brightness


class Caught(NamedTuple):
    """An episode's memory of one camera. A cell stays marked for as long as it looks the same."""

    cells: np.ndarray
    features: np.ndarray  # of those cells


class Repairing(Guard):
    def __init__(self, scenes: Scenes, batch: Batch, is_told: bool) -> None:
        """If it `is_told`, it takes the true mask from the simulator."""
        self._scenes, self._batch, self._is_told = scenes, batch, is_told
        self._verdicts: dict[int, Verdict] = {}
        self._viewpoints = scenes.viewpoints(batch.instructions, batch.states)
        self._gains: dict[tuple[int, int], float] = {}  # by row and camera

    def inspect(self, images: Tensor) -> None:
        features = detect.cell_features(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        logits = self._scenes.evidence(features, self._viewpoints)
        self.evidence = logits.flatten(1)
        self._features, self._logits = features.detach(), logits.numpy(force=True)

    def pixels(self, images: Tensor) -> Tensor:
        self.inspect(images)
        repaired, size = images, images.shape[-1]
        for row in self._batch.rows:
            masks = self._true_masks(row) if self._is_told else self._masks(row, size)
            for camera, mask in masks.items():
                repaired = images.clone() if repaired is images else repaired
                fill, gain = (
                    self._scenes.inpainters[camera].filled,
                    self._gains.get((row, camera), 1),
                )
                repaired[row, camera] = fill(images[row, camera], mask.to(images.device), gain)
        return repaired

    def verdict(self, row: int) -> Verdict:
        return self._verdicts[row]

    def _true_masks(self, row: int) -> dict[int, Tensor]:
        assert self._batch.covered
        masks = {camera: mask for camera, mask in enumerate(self._batch.covered(row)) if mask.any()}
        self._verdicts[row] = Verdict(bool(masks))
        return masks

    def _judged(self, row: int, camera: int) -> tuple[Lighting, np.ndarray] | None:
        """One image's lighting and logits, or None if it is too unusual to judge."""
        features, lighting, logits = (
            self._features[row, camera],
            Lighting(),
            self._logits[row, camera],
        )
        if features[0].max() - features[0].min() < BLANK:
            return None
        if logits.max() > 0:
            lighting, logits = self._scenes.relit(features, camera, self._viewpoints[row], logits)
        is_known = lighting.can_be_allowed_for and (logits > 0).mean() <= MOST_ANOMALOUS_SHARE
        return (lighting, logits) if is_known else None

    def _masks(self, row: int, size: int) -> dict[int, Tensor]:
        masks, memory, scores = {}, {}, []
        before: dict[int, Caught] = self._batch.memories[row] or {}
        for camera in range(len(self._logits[row])):
            if not (judged := self._judged(row, camera)):
                continue
            lighting, logits = judged
            self._gains[row, camera], peak = lighting.gain, logits.max()
            scores.append(float(expit(peak)))
            if peak > 0 or camera in before:
                features = self._features[row, camera].numpy(force=True)
                widening = self._scenes.widenings[camera] if peak > 0 else 1
                widened = (torch.from_numpy(logits) + STEEPNESS) * widening - STEEPNESS
                cells = detect.marked(widened)[0].numpy()
                if caught := before.get(camera):
                    change = np.abs(features[:6, caught.cells] - caught.features).max(0)
                    cells[caught.cells] |= change < UNCHANGED + lighting.gain * lighting.noise
                if cells.any():
                    memory[camera] = Caught(cells, features[:6, cells])
                    masks[camera] = detect.mask_from(torch.from_numpy(cells[None]), size)
        score, unjudged = max(scores, default=None), len(scores) < len(self._logits[row])
        self._verdicts[row] = Verdict(bool(masks), score, memory or None, unjudged)
        return masks
