"""Guesses what lies behind a patch, from the clean frames that agree best with the rest."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MOST_FRAMES, LONGEST_SIDE = 2048, 128
THUMBNAIL, NEIGHBOURS = 32, 16
REACH = 2.0  # a visible pixel's weight is exp(−distance / REACH), in a thumbnail's pixels
TOLERANCE = 0.2  # a frame's weight is exp(−its error / the best frame's error / TOLERANCE)


def clean_frames_of(images: np.ndarray) -> np.ndarray:
    """Picks evenly spaced frames from uint8 (frame, camera, size, size, 3), and shrinks them."""
    picks = np.unique(np.linspace(0, len(images) - 1, MOST_FRAMES).round().astype(int))
    side = min(LONGEST_SIDE, images.shape[2])
    frames = (torch.tensor(images[pick]).movedim(-1, 1) for pick in picks)
    small = [F.interpolate(cameras, side, mode="bilinear", antialias=True) for cameras in frames]
    return torch.stack(small).movedim(2, -1).numpy()


class Inpainter:
    """Fills holes from one camera's clean frames, which are uint8 (frame, side, side, 3)."""

    def __init__(self, frames: Tensor) -> None:
        self._frames = frames.movedim(-1, 1).contiguous()
        parts = (F.adaptive_avg_pool2d(part / 255, THUMBNAIL) for part in self._frames.split(64))
        self._thumbnails = torch.cat(list(parts)).contiguous()
        coarse = F.avg_pool2d(self._thumbnails, 2)  # which is enough for searching
        self._coarse, self._squares = coarse.flatten(1), coarse.square().sum(1).flatten(1)
        places = torch.arange(THUMBNAIL, device=frames.device)
        self._weight = (-(places[:, None] - places).abs() / REACH).exp()

    def filled(self, image: Tensor, mask: Tensor, gain: float = 1) -> Tensor:
        """Replaces the pixels of `image` (3, size, size) under `mask`, without looking at them.

        The image is `gain` times as bright as the clean frames.
        """
        guess = self._guess(image.detach().masked_fill(mask, 0) / gain, mask.float())
        if gain != 1:
            guess = (gain * guess).clamp(max=1)
        return torch.where(mask, F.interpolate(guess, image.shape[1:], mode="bilinear")[0], image)

    def _guess(self, image: Tensor, mask: Tensor) -> Tensor:
        visible = 1 - F.adaptive_max_pool2d(mask, THUMBNAIL)
        ours = visible * F.adaptive_avg_pool2d(image, THUMBNAIL)
        # ‖visible·(theirs − ours)‖², without the term that all frames share.
        clear = -F.max_pool2d(-visible, 2)
        products = self._coarse @ (clear * F.avg_pool2d(ours, 2)).flatten()
        distances = self._squares @ clear.flatten() - 2 * products
        nearest = distances.argsort(stable=True)[:NEIGHBOURS]
        # Objects lie independently, so each part of the hole follows the frames that fit near it.
        misses = (visible * self._thumbnails[nearest] - ours).square().sum(1)
        misses = (
            self._weight @ misses @ self._weight / (self._weight @ visible @ self._weight + 1e-12)
        )
        weights = (-misses / (misses.amin(0) + 1e-6) / TOLERANCE).softmax(0)
        frames = self._frames[nearest].float()
        weights = F.interpolate(weights[:, None], frames.shape[2:])
        return (weights * frames).sum(0, keepdim=True) / 255
