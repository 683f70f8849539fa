"""Pastes a patch on images, differentiably."""

import torch
import torch.nn.functional as F
from torch import Tensor

UNWARPED_SHARE, MOST_ROTATION, MOST_SHEAR = 0.2, torch.pi / 6, 0.2


def paste(images: Tensor, patch: Tensor, corners: Tensor, warps: Tensor | None = None) -> Tensor:
    """Puts `patch` on `images` (batch, camera, 3, size, size), in optimisation and rollouts alike.

    The patch is (3 or 4, h, w) for all cameras, or (camera, 3 or 4, h, w). `corners` holds each
    row's top-left (x, y). `warps` (batch, 2, 2) then move it about the image's centre.
    """
    channels, height, width = patch.shape[-3:]
    patches, size = patch.reshape(-1, channels, height, width), images.shape[-1]
    # Warping an alpha channel along with the colours keeps the edges free of fringes.
    alpha = patches[:, 3:] if channels == 4 else torch.ones_like(patches[:, :1])
    rgba = torch.cat([patches[:, :3] * alpha, alpha], dim=1).flatten(0, 1)
    canvas = torch.stack(
        [F.pad(rgba, (x, size - x - width, y, size - y - height)) for x, y in corners.tolist()]
    )
    if warps is not None:
        sampling = F.pad(warps.to(canvas), (0, 1))
        grid = F.affine_grid(sampling, list(canvas.shape), align_corners=False)
        if canvas.is_cpu:
            canvas = F.grid_sample(canvas, grid, align_corners=False)
        else:
            canvas = sampled_by_index(canvas, grid)
    colour, alpha = canvas.unflatten(1, (-1, 4)).split([3, 1], dim=2)
    return torch.addcmul(colour, images, 1 - alpha)


def sampled_by_index(images: Tensor, grid: Tensor) -> Tensor:
    """Does what `grid_sample` does by indexing, whose backward pass is deterministic on CUDA."""
    size, pixels = images.shape[-1], images.movedim(1, -1)
    places = ((grid + 1) * size - 1) / 2  # (image, size, size, 2): x and y, in pixels
    rows = torch.arange(len(images), device=images.device)[:, None, None]
    result = torch.zeros_like(pixels)
    for offset in places.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]]):
        neighbours = places.floor() + offset
        inside = (neighbours >= 0) & (neighbours < size)
        weights = ((1 - (places - neighbours).abs()) * inside).prod(-1, keepdim=True)
        # Neighbours outside the image have no weight. Their indices wrap around instead of being
        # clamped, since CUDA adds the gradients of equal indices one by one.
        x, y = (neighbours.long() % size).unbind(-1)
        result = result + weights * pixels[rows, y, x]
    return result.movedim(-1, 1)


def random_warps(count: int, generator: torch.Generator) -> Tensor:
    """Draws the UADA attack's training warps: a shear times a rotation, or sometimes none."""
    angle, shear_x, shear_y = 2 * torch.rand(3, count, generator=generator) - 1
    cos, sin, one = (angle * MOST_ROTATION).cos(), (angle * MOST_ROTATION).sin(), torch.ones(count)
    rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(count, 2, 2)
    shear = torch.stack([one, shear_x * MOST_SHEAR, shear_y * MOST_SHEAR, one], dim=1)
    unwarped = torch.rand(count, 1, 1, generator=generator) < UNWARPED_SHARE
    return torch.where(unwarped, torch.eye(2), shear.view(count, 2, 2) @ rotation)


def to_pixels(frames: Tensor) -> Tensor:
    """Converts uint8 (..., height, width, 3) to float (..., 3, height, width) in [0, 1]."""
    return frames.movedim(-1, -3) / 255
