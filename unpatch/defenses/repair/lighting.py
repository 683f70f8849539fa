"""Tells a frame's brightness and sensor noise, so that neither passes for a patch."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from unpatch.defenses.repair import detect

GAINS = (0.45, 1.3)  # past these, too much is lost to rounding or to saturation
MOST_NOISE = 10 / 255  # at the clean frames' brightness. More would hide a patch's texture
REACH = 2  # how much of what noise does to a cell is allowed, in standard deviations
# The standard deviation of a variance that is measured on one cell, as a share of it.
_SPREAD = math.sqrt(2 / (detect.CELL**2 - 1))


class Lighting(NamedTuple):
    """How a frame differs, all over, from the clean ones. The defaults are no difference."""

    gain: float = 1.0  # the factor on their brightness
    noise: float = 0.0  # a standard deviation in each channel, before the gain. White is 1

    @classmethod
    def of(cls, features: Tensor, ranges: Tensor) -> Self:
        """Estimates it from an image's features (9, cell, cell) and their ranges (2, 9, …).

        The median over all ends is the value that lies least far outside the ranges. A patch on
        under half of the image cannot choose it.
        """
        gain = (features[0] / ranges[:, 0].clamp(1 / 255)).median().clamp(1 / 255)
        added = _variance(features[3:6]) / gain**2 - _variance(ranges[:, 3:6])
        noise = (added / detect.noise_along_axes(features.device)).median().clamp(0).sqrt()
        return cls(float(gain), float(noise))

    @property
    def can_be_allowed_for(self) -> bool:
        return GAINS[0] <= self.gain <= GAINS[1] and self.noise <= MOST_NOISE

    def anomaly(self, features: Tensor, ranges: Tensor) -> Tensor:
        """As `detect.anomaly` for one image, had the clean frames had this lighting."""
        noise = self.noise**2 * detect.noise_along_axes(features.device)
        colour, variance = features[None, :3], _variance(features[None, 3:6])
        features = detect.features_from(colour / self.gain, variance / self.gain**2)
        (lower, upper), slack = ranges, REACH * noise.sqrt() / detect.CELL
        most_added = (noise * (1 + REACH * _SPREAD)).repeat(2, 1, 1)
        lower = torch.cat([lower[:3] - slack, lower[3:]])
        upper = torch.cat([upper[:3] + slack, (upper[3:] ** 2 + most_added).sqrt()])
        return detect.anomaly(features, lower, upper)[0]


def _variance(contrast: Tensor) -> Tensor:
    return (contrast**2 - detect.LEAST_VARIANCE).clamp(0)
