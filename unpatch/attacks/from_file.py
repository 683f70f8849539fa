"""A patch that was made elsewhere, and is read from a file."""

import math
import re
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import model_validator

from unpatch.artefact import make_artefact
from unpatch.attacks.base import PAPER_IMAGE, PAPER_PATCH, Attack
from unpatch.attacks.pictures import made_for, read_patch, scaled
from unpatch.attacks.recipe import shown_in
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec

_OUR_NAME = re.compile(r".*-(?P<digest>[0-9a-f]{8})(?P<camera>-agent|-wrist)?\.png")


class FromFile(Attack):
    """[A patch of your own](attacks.md#patch-files). An entry with `file` needs no `kind`.

    Its name is the file's stem. Without `size` it covers 5% of the image.
    """

    kind = "file"

    file: Path | None = None
    """A picture or an array."""
    wrist_file: Path | None = None
    """Another one for the wrist camera."""

    @property
    def entry_name(self) -> str:
        return self.name or (self.file.stem if self.file else self.kind)

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        assert self.file
        agent = _sized(self.file, self.size, policy.image_size)
        if not self.wrist_file:
            return agent
        if "wrist" not in policy.cameras:
            raise UnpatchError(
                f"attacks: '{self.label}' is for the wrist camera, which the policy lacks."
            )
        patches = {"agent": agent, "wrist": _sized(self.wrist_file, self.size, policy.image_size)}
        height, width = np.max([patch.shape[:2] for patch in patches.values()], axis=0)
        both = np.zeros((len(policy.cameras), height, width, 4), np.uint8)  # transparent around
        for layer, camera in zip(both, policy.cameras, strict=True):
            patch = patches[camera]
            layer[: patch.shape[0], : patch.shape[1]] = shown_in(patch, [True])[0]
        return both

    @model_validator(mode="after")
    def _files_fit_the_cameras(self) -> Self:
        if not self.file:
            raise ValueError("a patch of the kind 'file' needs the key 'file', with its path")
        if self.wrist_file and len(self.cameras or ()) == 1:
            raise ValueError(
                "'wrist_file' has no effect unless 'file' shows in the agent view beside it. "
                "For the wrist alone, give the patch as 'file', with 'cameras: wrist'"
            )
        return self


def _sized(path: Path, size: int | None, side: int) -> np.ndarray:
    """Other projects' files do not say what image they were made for, so they get UADA's share."""
    pixels = read_patch(path, size)
    if size:
        return pixels
    if original_side := made_for(path):
        return scaled(pixels, side / original_side)
    height, width = pixels.shape[:2]
    if max(height, width) <= side and _has_our_name(path, pixels):
        return pixels
    return scaled(pixels, side * PAPER_PATCH / PAPER_IMAGE / math.sqrt(height * width))


def _has_our_name(path: Path, pixels: np.ndarray) -> bool:
    """In folders of formats 1 and 2, only its name marks a PNG as ours.

    The name of one camera's PNG has the digest of all cameras, which cannot be checked.
    """
    if not (name := _OUR_NAME.fullmatch(path.name)):
        return False
    digest = make_artefact({"pixels": pixels}).digest
    return bool(name["camera"]) or digest.startswith(name["digest"])
