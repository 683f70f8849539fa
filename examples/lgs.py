"""Local gradients smoothing (Naseer, Khan and Porikli, 2019), as a defense of your own."""

import torch
import torch.nn.functional as F

import unpatch


class LGS(unpatch.PixelDefense):
    """Darkens the pixels in those windows of a frame where brightness changes steeply."""

    smoothing: float = 2.3  # how strongly a steep pixel is darkened
    threshold: float = 0.1  # the mean steepness above which a window counts
    window: int = 15  # in pixels
    overlap: int = 5

    differentiable = True  # so an adaptive attack uses its true gradient

    def apply(self, images):
        grey = images.flatten(0, 1).mean(1, keepdim=True)
        down, across = torch.gradient(grey, dim=(2, 3))
        steepness = (down**2 + across**2 + 1e-12).sqrt()
        low, high = steepness.amin((2, 3), keepdim=True), steepness.amax((2, 3), keepdim=True)
        steepness = (steepness - low) / (high - low + 1e-12)

        stride, side = self.window - self.overlap, images.shape[-1]
        counts = F.avg_pool2d(steepness, self.window, stride, ceil_mode=True) > self.threshold
        ones = grey.new_ones(1, 1, self.window, self.window)
        covered = F.conv_transpose2d(counts.float(), ones, stride=stride)[..., :side, :side] > 0

        darkening = (self.smoothing * steepness * covered).clamp(0, 1)
        return images * (1 - darkening.unflatten(0, images.shape[:2]))
