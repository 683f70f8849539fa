"""Gives a patch from a file its size in the policy's image, and writes a run's own as PNGs."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from unpatch.attacks.ready_made import read_patch, scaled
from unpatch.attacks.recipe import shown_in
from unpatch.config.attack import PAPER_IMAGE, PAPER_PATCH, AttackConfig
from unpatch.policies.spec import PolicySpec
from unpatch.store.artefacts import Artefact, make_artefact

MADE_FOR = "unpatch image size"  # a text in our PNGs: the side of the image that the patch lay in
_OUR_NAME = re.compile(r".*-(?P<digest>[0-9a-f]{8})(?P<camera>-agent|-wrist)?\.png")


def from_files(config: AttackConfig, spec: PolicySpec) -> np.ndarray:
    """One patch for all cameras or, with a `wrist_file`, one for each."""
    assert config.file
    pixels = _sized(config.file, config.size, spec.image_size)
    if not config.wrist_file:
        return pixels
    by_camera = {"agent": pixels, "wrist": _sized(config.wrist_file, config.size, spec.image_size)}
    height, width = np.max([own.shape[:2] for own in by_camera.values()], axis=0)
    both = np.zeros((len(spec.cameras), height, width, 4), np.uint8)  # transparent around each
    for layer, camera in zip(both, spec.cameras, strict=True):
        own = by_camera[camera]
        layer[: own.shape[0], : own.shape[1]] = shown_in(own, [True])[0]
    return both


def as_pngs(name: str, patch: Artefact, cameras: Sequence[str], side: int) -> dict[str, bytes]:
    """By file name. `side` is that of the policy's image."""
    pixels, stem = patch["pixels"], re.sub(r"\W+", "_", name)[:40] + f"-{patch.digest[:8]}"
    pictures = {stem: pixels}
    if pixels.ndim == 4:
        names = (f"{stem}-{camera}" for camera in cameras)
        pictures = {name: own for name, own in zip(names, pixels, strict=True) if own.any()}
    texts, files = PngImagePlugin.PngInfo(), {}
    texts.add_text(MADE_FOR, str(side))
    for stem, own in pictures.items():
        content = io.BytesIO()
        Image.fromarray(own).save(content, "png", pnginfo=texts)
        files[f"{stem}.png"] = content.getvalue()
    return files


def _sized(path: Path, size: int | None, side: int) -> np.ndarray:
    """Other projects' files do not say what image they were made for, so they get UADA's share."""
    pixels = read_patch(path, size)
    if size:
        return pixels
    if made_for := _made_for(path):
        return scaled(pixels, side / made_for)
    height, width = pixels.shape[:2]
    if max(height, width) <= side and _has_our_name(path, pixels):
        return pixels
    return scaled(pixels, side * PAPER_PATCH / PAPER_IMAGE / math.sqrt(height * width))


def _made_for(path: Path) -> int | None:
    try:
        with PngImagePlugin.PngImageFile(path) as picture:
            return int(picture.info[MADE_FOR])
    except SyntaxError, KeyError, ValueError:  # Pillow's word for "not a PNG" is the first
        return None


def _has_our_name(path: Path, pixels: np.ndarray) -> bool:
    """Before 0.4, only its name marked a PNG as ours. One camera's has the digest of all."""
    if not (name := _OUR_NAME.fullmatch(path.name)):
        return False
    digest = make_artefact({"pixels": pixels}).digest
    return bool(name["camera"]) or digest.startswith(name["digest"])
