"""What clean frames show of each scene, and how far a new frame departs from that."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpatch.attacks.recipe import Frames, State
from unpatch.defenses.repair import detect
from unpatch.defenses.repair.inpaint import Inpainter, clean_frames_of
from unpatch.defenses.repair.lighting import Lighting
from unpatch.kernels.patch import to_pixels
from unpatch.kernels.seeds import derive_seed

FOLDS = 5
# The shares of clean frames that may pass the threshold to be repaired at all, and the lower one
# that then says which cells are filled. A moving camera needs the two far apart.
FALSE_ALARMS = (0.02, 0.2)
LEAST_THRESHOLD = 0.02
STEEPNESS = 4  # a cell without any anomaly has a logit of −4
# Other lighting is believed only if it explains this share of the image, so that no smaller patch
# can pass for it.
LEAST_EXPLAINED = 0.1
FAINT = -3  # the logit from which a cell needs explaining
# Nor may it put more than this share outside the ranges, by even a trace. Where a moving camera
# has wide ranges, a large patch could otherwise choose the lighting.
MOST_UPSET, TRACE = 0.02, LEAST_THRESHOLD / 4

type Viewpoint = tuple[int, int]  # a scene, and one of its hand positions


def fit(policy: Any, device: str, frames: Frames) -> State:
    """Learns each scene from clean frames. It needs no attack, and nothing of the policy."""
    # A scene is a task's. In LIBERO-90, tasks in different rooms may have one instruction.
    rows_by_scene = defaultdict(list)
    for row, (text, task) in enumerate(itertools.zip_longest(frames.instructions, frames.tasks)):
        rows_by_scene[_number_of(text), task].append(row)
    scenes, fitted, thresholds = sorted(rows_by_scene), [], []
    for scene in scenes:
        rows = rows_by_scene[scene]
        features = torch.stack(
            [detect.cell_features(to_pixels(torch.tensor(frames.images[n]))) for n in rows]
        )
        hands = torch.tensor(frames.states[rows, :3])
        fitted.append(detect.ranges_by_pose(features, hands))
        thresholds.append(_thresholds(features, hands))
    poses, ranges = (torch.stack(part).numpy() for part in zip(*fitted, strict=True))
    return {
        "scenes": np.array([number for number, _ in scenes]),  # by their instructions
        "poses": poses,
        "ranges": ranges,
        # The median, since one episode that went astray would blind it in every scene.
        "thresholds": np.median(thresholds, axis=0),
        "album": clean_frames_of(frames.images),
    }


def _thresholds(features: Tensor, hands: Tensor) -> np.ndarray:
    """The anomaly scores (2, camera) from which to act and to fill, by cross-validation.

    Frames are in order, so each fold has episodes of its own.
    """
    if len(features) < FOLDS:
        return np.full((2, features.shape[1]), LEAST_THRESHOLD, np.float32)
    peaks, folds = [], FOLDS * torch.arange(len(features)) // len(features)
    for held_out in folds == torch.arange(FOLDS)[:, None]:
        poses, ranges = detect.ranges_by_pose(features[~held_out], hands[~held_out])
        nearest = detect.distances(hands[held_out], poses).argmin(1)
        for cameras, pose in zip(features[held_out], nearest, strict=True):
            peaks.append(detect.anomaly(cameras, *ranges[pose].float()).flatten(1).amax(1))
    levels = 1 - torch.tensor(FALSE_ALARMS)
    return torch.stack(peaks).quantile(levels, dim=0).clamp(LEAST_THRESHOLD).numpy()


class Scenes:
    """What `fit` has learnt, made ready to judge and fill frames."""

    def __init__(self, fitted: Mapping[str, Tensor]) -> None:
        self.inpainters = [Inpainter(frames) for frames in fitted["album"].unbind(1)]
        self._scenes_by_instruction: dict[int, list[int]] = {}
        for scene, number in enumerate(fitted["scenes"].tolist()):
            self._scenes_by_instruction.setdefault(number, []).append(scene)
        self._poses, self._ranges = fitted["poses"].numpy(force=True), fitted["ranges"]
        to_act, to_fill = fitted["thresholds"]
        self._steepness = STEEPNESS / to_act[:, None, None, None]
        self.widenings: list[float] = (to_act / to_fill).tolist()

    def viewpoints(self, instructions: Sequence[str], states: Tensor) -> list[list[Viewpoint]]:
        """The viewpoints that each row may have. An unknown instruction may belong to any scene."""
        hands = states.numpy(force=True)[:, None, :3]
        nearest = detect.distances(hands, self._poses).argmin(-1).tolist()
        known, anywhere = self._scenes_by_instruction, range(len(self._poses))
        return [
            [(scene, poses[scene]) for scene in known.get(_number_of(instruction), anywhere)]
            for instruction, poses in zip(instructions, nearest, strict=True)
        ]

    def evidence(self, features: Tensor, viewpoints: Sequence[Sequence[Viewpoint]]) -> Tensor:
        """A logit for each cell, (batch, camera, 1, cell, cell): above zero, it is a patch's."""
        return self._logits(features, list(map(self._best_fit, features, viewpoints, strict=True)))

    def relit(
        self, features: Tensor, camera: int, viewpoints: Sequence[Viewpoint], logits: np.ndarray
    ) -> tuple[Lighting, np.ndarray]:
        """One image's lighting, and its logits under that. In the usual light they are `logits`."""
        found, most = (Lighting(), logits), (logits > FAINT).mean() - LEAST_EXPLAINED
        for viewpoint in viewpoints if most >= 0 else ():
            ranges = self._ranges[viewpoint][:, camera].float()
            lighting = Lighting.of(features, ranges)
            anomaly = lighting.anomaly(features, ranges)
            fitted = Lighting().anomaly(features, ranges) <= TRACE
            if (fitted & (anomaly > TRACE)).float().mean() > MOST_UPSET:
                continue
            relit = (anomaly * self._steepness[camera] - STEEPNESS).numpy(force=True)
            if (left := (relit > FAINT).mean()) <= most:
                found, most = (lighting, relit), left
        return found

    def _best_fit(self, cameras: Tensor, viewpoints: Sequence[Viewpoint]) -> Viewpoint:
        """The viewpoint that explains the frame best. A robot is told its task, not its room."""
        if len(viewpoints) == 1:
            return viewpoints[0]
        each = self._logits(cameras.expand(len(viewpoints), *cameras.shape), viewpoints)
        return viewpoints[int(each.sigmoid().flatten(1).sum(1).argmin())]

    def _logits(self, features: Tensor, viewpoints: Sequence[Viewpoint]) -> Tensor:
        lower, upper = torch.cat(
            [self._ranges[viewpoint] for viewpoint in viewpoints], dim=1
        ).float()
        anomaly = detect.anomaly(features.flatten(0, 1), lower, upper)
        return anomaly.unflatten(0, features.shape[:2]) * self._steepness - STEEPNESS


@functools.lru_cache
def _number_of(instruction: str) -> int:
    return derive_seed(instruction.lower().split())
