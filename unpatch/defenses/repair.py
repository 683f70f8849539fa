"""Repair: find what clean frames never looked like, and fill it in before the policy looks."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from unpatch.attacks.recipe import Frames, State
from unpatch.defenses.protocol import Guard, Rows, Verdict
from unpatch.kernels import scenery
from unpatch.kernels.album import Album, album_of
from unpatch.kernels.lighting import Lighting
from unpatch.kernels.patch import to_pixels
from unpatch.kernels.seeds import derive_seed

FOLDS = 5
# The shares of clean frames that may pass the threshold to be repaired at all, and the lower one
# that then says which cells are filled. A moving camera needs the two far apart.
FALSE_ALARMS = (0.02, 0.2)
LEAST_THRESHOLD = 0.02
STEEPNESS = 4  # a cell without any strangeness has a logit of −4
UNCHANGED = 0.01  # in a cell's colour and contrast
MOST_STRANGE_SHARE = 0.4  # of the image: past it, this is another scene and not a patch
# Other lighting is believed only if it explains this share of the image, so that no smaller patch
# can pass for it.
LEAST_EXPLAINED = 0.1
FAINT = -3  # the logit from which a cell needs explaining
# Nor may it put more than this share outside the ranges, by even a trace. Where a moving camera
# has wide ranges, a large patch could otherwise choose the lighting.
MOST_UPSET, TRACE = 0.02, LEAST_THRESHOLD / 4
BLANK = 0.05  # a dead or covered camera: no two of its cells differ by more in brightness

type Place = tuple[int, int]  # a scene, and one of its hand positions


class Caught(NamedTuple):
    """An episode's memory of one camera. A cell stays marked for as long as it looks the same."""

    cells: np.ndarray
    looks: np.ndarray  # of those cells


def fit(policy: Any, device: str, frames: Frames) -> State:
    """Needs only clean frames: no attack, no gradient and nothing of the policy."""
    # A scene is a task's. In LIBERO-90, tasks in different rooms may have one instruction.
    rows_by_scene = defaultdict(list)
    for row, (text, task) in enumerate(itertools.zip_longest(frames.instructions, frames.tasks)):
        rows_by_scene[_number_of(text), task].append(row)
    scenes, fitted, thresholds = sorted(rows_by_scene), [], []
    for scene in scenes:
        rows = rows_by_scene[scene]
        seen = torch.stack([scenery.looks(to_pixels(torch.tensor(frames.images[n]))) for n in rows])
        hands = torch.tensor(frames.states[rows, :3])
        fitted.append(scenery.ranges_by_pose(seen, hands))
        thresholds.append(_thresholds(seen, hands))
    poses, ranges = (torch.stack(part).numpy() for part in zip(*fitted, strict=True))
    return {
        "scenes": np.array([number for number, _ in scenes]),  # by their instructions
        "poses": poses,
        "ranges": ranges,
        # The median, since one episode that went astray would blind it in every scene.
        "thresholds": np.median(thresholds, axis=0),
        "album": album_of(frames.images),
    }


def _thresholds(seen: Tensor, hands: Tensor) -> np.ndarray:
    """(2, camera), by cross-validation. Frames are in order, so a fold has its own episodes."""
    if len(seen) < FOLDS:
        return np.full((2, seen.shape[1]), LEAST_THRESHOLD, np.float32)
    peaks, folds = [], FOLDS * torch.arange(len(seen)) // len(seen)
    for held_out in folds == torch.arange(FOLDS)[:, None]:
        poses, ranges = scenery.ranges_by_pose(seen[~held_out], hands[~held_out])
        nearest = scenery.distances(hands[held_out], poses).argmin(1)
        for cameras, pose in zip(seen[held_out], nearest, strict=True):
            peaks.append(scenery.strangeness(cameras, *ranges[pose].float()).flatten(1).amax(1))
    levels = 1 - torch.tensor(FALSE_ALARMS)
    return torch.stack(peaks).quantile(levels, dim=0).clamp(LEAST_THRESHOLD).numpy()


class Repair:
    """In the mode `oracle_mask` it is told where the patch is."""

    weights: Mapping[str, Tensor] = MappingProxyType({})

    def __init__(self, fitted: Mapping[str, Tensor]) -> None:
        self.albums = [Album(frames) for frames in fitted["album"].unbind(1)]
        self._scenes_by_instruction: dict[int, list[int]] = {}
        for scene, number in enumerate(fitted["scenes"].tolist()):
            self._scenes_by_instruction.setdefault(number, []).append(scene)
        self._poses, self._ranges = fitted["poses"].numpy(force=True), fitted["ranges"]
        to_act, to_fill = fitted["thresholds"]
        self._steepness = STEEPNESS / to_act[:, None, None, None]
        self.widenings: list[float] = (to_act / to_fill).tolist()

    def guard(self, rows: Rows) -> Guard:
        return _Repairing(self, rows)

    def places(self, instructions: Sequence[str], states: Tensor) -> list[list[Place]]:
        """Where each row may be. An unknown instruction may belong to any scene."""
        hands = states.numpy(force=True)[:, None, :3]
        nearest = scenery.distances(hands, self._poses).argmin(-1).tolist()
        known, anywhere = self._scenes_by_instruction, range(len(self._poses))
        return [
            [(scene, poses[scene]) for scene in known.get(_number_of(instruction), anywhere)]
            for instruction, poses in zip(instructions, nearest, strict=True)
        ]

    def evidence(self, seen: Tensor, places: Sequence[Sequence[Place]]) -> Tensor:
        """A logit for each cell, (batch, camera, 1, cell, cell): above zero, it is a patch's."""
        return self._logits(seen, list(map(self._best_fit, seen, places, strict=True)))

    def relit(
        self, seen: Tensor, camera: int, places: Sequence[Place], logits: np.ndarray
    ) -> tuple[Lighting, np.ndarray]:
        """One image's lighting, and its logits under it. Mostly, these are the `logits` given."""
        found, most = (Lighting(), logits), (logits > FAINT).mean() - LEAST_EXPLAINED
        for place in places if most >= 0 else ():
            ranges = self._ranges[place][:, camera].float()
            lighting = Lighting.of(seen, ranges)
            strange = lighting.strangeness(seen, ranges)
            fitted = Lighting().strangeness(seen, ranges) <= TRACE
            if (fitted & (strange > TRACE)).float().mean() > MOST_UPSET:
                continue
            relit = (strange * self._steepness[camera] - STEEPNESS).numpy(force=True)
            if (left := (relit > FAINT).mean()) <= most:
                found, most = (lighting, relit), left
        return found

    def _best_fit(self, cameras: Tensor, places: Sequence[Place]) -> Place:
        """By the frame, since a robot is told its instruction but not its room."""
        if len(places) == 1:
            return places[0]
        each = self._logits(cameras.expand(len(places), *cameras.shape), places)
        return places[int(each.sigmoid().flatten(1).sum(1).argmin())]

    def _logits(self, seen: Tensor, places: Sequence[Place]) -> Tensor:
        lower, upper = torch.cat([self._ranges[place] for place in places], dim=1).float()
        strange = scenery.strangeness(seen.flatten(0, 1), lower, upper)
        return strange.unflatten(0, seen.shape[:2]) * self._steepness - STEEPNESS


class _Repairing(Guard):
    def __init__(self, defense: Repair, rows: Rows) -> None:
        self._defense, self._rows = defense, rows
        self._verdicts: dict[int, Verdict] = {}
        self._places = defense.places(rows.instructions, rows.states)
        self._gains: dict[tuple[int, int], float] = {}  # by row and camera

    def inspect(self, images: Tensor) -> None:
        seen = scenery.looks(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        logits = self._defense.evidence(seen, self._places)
        self.evidence = logits.flatten(1)
        self._seen, self._logits = seen.detach(), logits.numpy(force=True)

    def pixels(self, images: Tensor) -> Tensor:
        self.inspect(images)
        defense, rows, repaired = self._defense, self._rows, images
        for row, settings in enumerate(rows.settings):
            if settings:
                told = settings.mode == "oracle_mask"
                masks = self._true_masks(row) if told else self._masks(row, images.shape[-1])
                for camera, mask in masks.items():
                    repaired = images.clone() if repaired is images else repaired
                    fill, gain = defense.albums[camera].filled, self._gains.get((row, camera), 1)
                    repaired[row, camera] = fill(images[row, camera], mask.to(images.device), gain)
        return repaired

    def verdict(self, row: int) -> Verdict:
        return self._verdicts[row]

    def _true_masks(self, row: int) -> dict[int, Tensor]:
        assert self._rows.covered
        masks = {camera: mask for camera, mask in enumerate(self._rows.covered(row)) if mask.any()}
        self._verdicts[row] = Verdict(bool(masks))
        return masks

    def _judged(self, row: int, camera: int) -> tuple[Lighting, np.ndarray] | None:
        seen, lighting, logits = self._seen[row, camera], Lighting(), self._logits[row, camera]
        if seen[0].max() - seen[0].min() < BLANK:
            return None
        if logits.max() > 0:
            lighting, logits = self._defense.relit(seen, camera, self._places[row], logits)
        is_known = lighting.can_be_allowed_for and (logits > 0).mean() <= MOST_STRANGE_SHARE
        return (lighting, logits) if is_known else None

    def _masks(self, row: int, size: int) -> dict[int, Tensor]:
        masks, memory, scores = {}, {}, []
        before: dict[int, Caught] = self._rows.memories[row] or {}
        for camera in range(len(self._logits[row])):
            if not (judged := self._judged(row, camera)):
                continue
            lighting, logits = judged
            self._gains[row, camera], peak = lighting.gain, logits.max()
            scores.append(float(expit(peak)))
            if peak > 0 or camera in before:
                seen = self._seen[row, camera].numpy(force=True)
                widening = self._defense.widenings[camera] if peak > 0 else 1
                widened = (torch.from_numpy(logits) + STEEPNESS) * widening - STEEPNESS
                cells = scenery.marked(widened)[0].numpy()
                if caught := before.get(camera):
                    change = np.abs(seen[:6, caught.cells] - caught.looks).max(0)
                    cells[caught.cells] |= change < UNCHANGED + lighting.gain * lighting.noise
                if cells.any():
                    memory[camera] = Caught(cells, seen[:6, cells])
                    masks[camera] = scenery.mask_from(torch.from_numpy(cells[None]), size)
        score, unjudged = max(scores, default=None), len(scores) < len(self._logits[row])
        self._verdicts[row] = Verdict(bool(masks), score, memory or None, unjudged)
        return masks


@functools.lru_cache
def _number_of(instruction: str) -> int:
    return derive_seed(instruction.lower().split())
