"""Patches that need no optimisation: plain ones, and those in files.

All are uint8 (height, width, 3), or (height, width, 4) if any pixel is not opaque.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from unpatch.attacks.patch_formats import read_rgba
from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed

GRIPPER = Path(__file__).with_name("gripper.png")


def plain_patch(kind: str, size: int, seed: int) -> np.ndarray:
    if kind == "gripper":
        return read_patch(GRIPPER, size)
    if kind == "noise":
        random = np.random.RandomState(derive_seed("noise patch", seed) % 2**32)
        return random.randint(256, size=(size, size, 3), dtype=np.uint8)
    return np.full((size, size, 3), {"white": 255, "black": 0}[kind], np.uint8)


def read_patch(path: Path, size: int | None = None) -> np.ndarray:
    """In its own shape, with a longer side of `size` if that is given."""
    rgba = read_rgba(path)
    if not rgba[..., 3].any():
        raise UnpatchError(f"{path} is not a patch: all of it is transparent.")
    pixels = np.ascontiguousarray(rgba[..., :3]) if (rgba[..., 3] == 255).all() else rgba
    return scaled(pixels, size / max(pixels.shape[:2])) if size else pixels


def scaled(pixels: np.ndarray, factor: float) -> np.ndarray:
    height, width = (max(1, round(factor * side)) for side in pixels.shape[:2])
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))
