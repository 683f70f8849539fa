"""The cameras and image sizes that a policy is shown."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

CAMERAS = {"agent": "agentview", "wrist": "robot0_eye_in_hand"}


@dataclass(frozen=True)
class View:
    """How frames are drawn for a policy.

    Args:
        cameras: Keys of `CAMERAS`, in the order that the policy takes them.
        render_size: The side at which frames are drawn, in pixels.
        image_size: The side to which they are then resized.
        draft: Whether to draw simplified meshes and textures, which is much faster.
    """

    cameras: tuple[str, ...]
    render_size: int
    image_size: int
    draft: bool = False

    def resized(self, frames: list[np.ndarray]) -> np.ndarray:
        """Resizes one frame per camera, and stacks them as uint8 (camera, size, size, 3)."""
        if all(frame.shape[:2] == (self.image_size,) * 2 for frame in frames):
            return np.stack(frames)
        size = (self.image_size, self.image_size)
        pictures = (
            Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames
        )
        return np.stack([np.asarray(picture) for picture in pictures])


def upright(frame: np.ndarray) -> np.ndarray:
    """Turns a frame as LIBERO returns it by 180°. This is the only place that does."""
    # NumPy copies one channel at a time several times faster than whole pixels.
    return np.dstack([channel[::-1, ::-1] for channel in np.moveaxis(frame, 2, 0)])
