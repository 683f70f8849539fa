"""Reads, scales and writes patches as pictures.

A patch is uint8 (height, width, 3), or (height, width, 4) if any pixel is not opaque.
"""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from unpatch.artefact import Artefact
from unpatch.attacks.patch_formats import read_rgba
from unpatch.errors import UnpatchError

MADE_FOR = "unpatch image size"  # a text in our PNGs: the side of the image that the patch lay in


def read_patch(path: Path, size: int | None = None) -> np.ndarray:
    """Reads a patch in its own shape, and scales its longer side to `size` if that is given."""
    rgba = read_rgba(path)
    if not rgba[..., 3].any():
        raise UnpatchError(f"{path} is not a patch: all of it is transparent.")
    pixels = np.ascontiguousarray(rgba[..., :3]) if (rgba[..., 3] == 255).all() else rgba
    return scaled(pixels, size / max(pixels.shape[:2])) if size else pixels


def scaled(pixels: np.ndarray, factor: float) -> np.ndarray:
    height, width = (max(1, round(factor * side)) for side in pixels.shape[:2])
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))


def as_pngs(name: str, patch: Artefact, cameras: Sequence[str], side: int) -> dict[str, bytes]:
    """A run's patch as PNG files, by file name. `side` is that of the policy's image."""
    pixels, stem = patch["pixels"], re.sub(r"\W+", "_", name)[:40] + f"-{patch.digest[:8]}"
    pictures = {stem: pixels}
    if pixels.ndim == 4:
        names = (f"{stem}-{camera}" for camera in cameras)
        pictures = {name: layer for name, layer in zip(names, pixels, strict=True) if layer.any()}
    texts, files = PngImagePlugin.PngInfo(), {}
    texts.add_text(MADE_FOR, str(side))
    for stem, picture in pictures.items():
        content = io.BytesIO()
        Image.fromarray(picture).save(content, "png", pnginfo=texts)
        files[f"{stem}.png"] = content.getvalue()
    return files


def made_for(path: Path) -> int | None:
    """The side of the image that a PNG from `as_pngs` was made for. None for any other file."""
    try:
        with PngImagePlugin.PngImageFile(path) as picture:
            return int(picture.info[MADE_FOR])
    except SyntaxError, KeyError, ValueError:  # Pillow raises the first for "not a PNG"
        return None
