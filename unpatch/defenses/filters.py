"""Defenses that treat every frame alike: JPEG and blur."""

import io
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from unpatch.defenses.base import PixelDefense
from unpatch.fields import Count, Positive

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class _Filter(PixelDefense):
    """Sends each camera's frame through Pillow."""

    def filtered(self, picture: Image) -> Image:
        raise NotImplementedError

    def apply(self, images: Tensor) -> Tensor:
        import numpy as np
        import torch
        from PIL.Image import fromarray

        from unpatch.kernels.patch import to_pixels

        frames = (255 * images.flatten(0, 1)).round().byte().movedim(1, -1).numpy(force=True)
        frames = np.stack([np.asarray(self.filtered(fromarray(frame))) for frame in frames])
        return to_pixels(torch.from_numpy(frames).to(images.device)).reshape(images.shape)

    def _identity(self, setting: float) -> dict[str, Any]:
        return {"method": "filter", "mode": self.kind, "strength": setting, "threshold": None}


class Jpeg(_Filter):
    """Compresses each frame as a JPEG."""

    kind = "jpeg"

    quality: Annotated[Count, Field(le=100)] = 50
    """From 1 to 100."""

    def filtered(self, picture: Image) -> Image:
        import PIL.Image

        file = io.BytesIO()
        picture.save(file, "jpeg", quality=self.quality)
        return PIL.Image.open(file)

    def stored_identity(self) -> dict[str, Any]:
        return self._identity(float(self.quality))


class Blur(_Filter):
    """Blurs each frame with a Gaussian."""

    kind = "blur"

    sigma: Annotated[Positive, Field(le=100)] = 1.0
    """The standard deviation, in pixels of the policy's image."""

    def filtered(self, picture: Image) -> Image:
        from PIL.ImageFilter import GaussianBlur

        return picture.filter(GaussianBlur(self.sigma))

    def stored_identity(self) -> dict[str, Any]:
        return self._identity(self.sigma)
