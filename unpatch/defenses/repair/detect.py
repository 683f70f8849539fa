"""How each part of a scene looks in clean frames, and how far a new frame departs from that."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CELL = 4  # pixels along the side of what is judged, and repaired, as one
SLACK = 1 / 32  # of the image's side: how far things may be from wherever they were seen
POSES, POSE_SHARE = 16, 0.1  # hand positions in a scene, and the least of its frames for each
DOUBT = 2.0  # as a logit
LEAST_VARIANCE = 1e-4  # added to a cell's, since a square root has no gradient at zero


def cell_features(images: Tensor) -> Tensor:
    """Each cell's colour, its contrast, and the contrast around it: (image, 9, cell, cell).

    Nothing here is learnt, and no pattern can hide from its own variance.
    """
    count, cells = len(images), -(-images.shape[-1] // CELL)
    if lacking := cells * CELL - images.shape[-1]:
        images = F.pad(images, (0, lacking, 0, lacking), "replicate")
    axes, mean = _along_a_cell(images.device)

    def cell_means(lines: Tensor) -> Tensor:
        columns = lines.view(count, cells, CELL, -1).sum(2).view(count, cells, cells, -1)
        return (columns @ mean).movedim(-1, 1).contiguous()

    colours = images.movedim(1, -1).reshape(-1, 3 * CELL) @ axes
    colour = cell_means(colours)
    return features_from(colour, cell_means(colours * colours) - colour * colour)


def features_from(colour: Tensor, variance: Tensor) -> Tensor:
    """Computes the features from each cell's mean and variance, both (image, 3, cell, cell)."""
    contrast = (variance + LEAST_VARIANCE).sqrt()
    return torch.cat([colour, contrast, _mean_around(contrast)], dim=1)


def noise_along_axes(device: torch.device) -> Tensor:
    """The variance (3, 1, 1) along each colour axis, if each channel has noise of variance 1."""
    axes, _ = _along_a_cell(device)
    return axes[:3, :3].square().sum(0)[:, None, None]


def ranges_by_pose(features: Tensor, hands: Tensor) -> tuple[Tensor, Tensor]:
    """Hand positions that span the frames, and at each the lowest and highest features allowed.

    Over all frames alike, anything would be allowed wherever the arm ever passes.
    """
    poses = hands[:1]
    for _ in range(POSES - 1):
        poses = torch.cat([poses, hands[distances(hands, poses).amin(1).argmax(), None]])
    apart = distances(hands, poses)
    belongs = (apart <= apart.quantile(POSE_SHARE, dim=0)) | (apart == apart.amin(1, keepdim=True))
    reach = round(SLACK * features.shape[-1])

    def ends(frames: Tensor) -> Tensor:
        lower, upper = (F.max_pool2d(x.amax(0), 2 * reach + 1, 1, reach) for x in (-frames, frames))
        return torch.stack([-lower, upper]).half()

    return poses, torch.stack([ends(features[frames]) for frames in belongs.T])


def distances[A: (Tensor, np.ndarray)](hands: A, poses: A) -> A:
    return ((hands[:, None] - poses) ** 2).sum(-1)


def anomaly(features: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """How far each cell's features lie outside their ranges. A lone speck counts for little."""
    excess = (features - features.clamp(lower, upper)).abs()
    # Shrunk by a cell, since the contrast around a cell rises beside a patch too.
    around = -F.max_pool2d(-excess[:, 6:].sum(1, keepdim=True), 3, 1, 1)
    score = excess[:, :6].sum(1, keepdim=True) + around
    return score.minimum(_mean_around(score))


def marked(logits: Tensor) -> Tensor:
    """Marks the cells whose logit is above zero, and their neighbours that come close to it."""
    return _grown(logits > 0) & (logits > -DOUBT)


def mask_from(cells: Tensor, size: int) -> Tensor:
    """Masks the cells' pixels, and those of any gap of up to two cells between them."""
    closed = ~_grown(~_grown(cells))
    return closed.repeat_interleave(CELL, -1).repeat_interleave(CELL, -2)[..., :size, :size]


def _grown(cells: Tensor) -> Tensor:
    return F.max_pool2d(cells.float(), 3, 1, 1) > 0


def _mean_around(cells: Tensor) -> Tensor:
    band = _band(cells.shape[-1], cells.device)
    return band @ cells @ band


# Products with these are several times faster than pooling. They must also serve gradients.
@functools.cache
@torch.inference_mode(False)
def _along_a_cell(device: torch.device) -> tuple[Tensor, Tensor]:
    # Grey, red against green, and blue against both: a grey arm widens only the first's range.
    axes = torch.tensor([[1 / 3, 1, -0.5], [1 / 3, -1, -0.5], [1 / 3, 0, 1]], device=device)
    return torch.block_diag(*[axes] * CELL), torch.eye(3, device=device).repeat(CELL, 1) / CELL**2


@functools.cache
@torch.inference_mode(False)
def _band(cells: int, device: torch.device) -> Tensor:
    return torch.ones(cells, cells, device=device).tril(1).triu(-1) / 3
