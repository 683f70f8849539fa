"""Defenses that treat every frame alike: JPEG and blur."""

import io
from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from unpatch.defenses.protocol import Guard, Rows, Verdict
from unpatch.kernels.patch import to_pixels


def _jpeg(picture: Image.Image, quality: float) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=round(quality))
    return Image.open(file)


def _blur(picture: Image.Image, sigma: float) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(sigma))


# By a `Protection`'s mode. Its strength is their setting.
FILTERS: dict[str, Callable[[Image.Image, float], Image.Image]] = {"jpeg": _jpeg, "blur": _blur}


class Filter:
    weights: Mapping[str, Tensor] = MappingProxyType({})

    def guard(self, rows: Rows) -> Guard:
        return _Filtering(rows)


class _Filtering(Guard):
    def __init__(self, rows: Rows) -> None:
        self._settings = rows.settings

    def pixels(self, images: Tensor) -> Tensor:
        frames = (255 * images).round().byte().movedim(2, -1).numpy(force=True)
        for cameras, own in zip(frames, self._settings, strict=True):
            if own:
                pictures = (FILTERS[own.mode](Image.fromarray(f), own.strength) for f in cameras)
                cameras[:] = [np.asarray(picture) for picture in pictures]
        return to_pixels(torch.from_numpy(frames).to(images.device))

    def verdict(self, row: int) -> Verdict:
        return Verdict(gate=True)
