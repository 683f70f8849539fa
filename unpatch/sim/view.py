"""What a policy is shown."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

CAMERAS = {"agent": "agentview", "wrist": "robot0_eye_in_hand"}


@dataclass(frozen=True)
class View:
    cameras: tuple[str, ...]
    render_size: int
    image_size: int
    draft: bool = False

    def resized(self, frames: list[np.ndarray]) -> np.ndarray:
        """One frame per camera to uint8 (camera, image_size, image_size, 3)."""
        size = (self.image_size, self.image_size)
        pictures = (
            Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames
        )
        return np.stack([np.asarray(picture) for picture in pictures])


def upright(frame: np.ndarray) -> np.ndarray:
    """Turns a frame as LIBERO returns it by 180°. This is the only place that does."""
    return np.ascontiguousarray(frame[::-1, ::-1])
