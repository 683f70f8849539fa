"""Reads a patch's pixels from a picture or an array. Pickled code is never run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unpatch.attacks.paths import check_exists, why_unreadable
from unpatch.errors import UnpatchError

LARGEST_FILE, LONGEST_SIDE = 2**26, 4096


class _NotAPatch(Exception):
    pass


def read_rgba(path: Path) -> np.ndarray:
    """Reads a patch from a file, as uint8 (height, width, 4)."""
    check_exists(path)
    if not path.is_file():
        raise UnpatchError(f"{path} is a folder or a device, not a patch. Name the patch's file.")
    try:
        pixels = _as_levels(_channels_last(_read_array(path)))
    except (_NotAPatch, Image.DecompressionBombError) as error:
        raise UnpatchError(f"{path} is not a patch: {error}.") from error
    except Exception as error:  # each reader has its own kinds of error for a foreign file
        raise UnpatchError(
            why_unreadable(path)
            or f"{path} is not a patch: it cannot be read as a picture, or as a .pt, .npy, .npz or "
            ".safetensors file that holds one plain array. Save it as a PNG or as such an array."
        ) from error
    return np.array(Image.fromarray(pixels).convert("RGBA"))


def _read_array(path: Path) -> np.ndarray:
    if path.stat().st_size > LARGEST_FILE:
        raise _NotAPatch("it is larger than 64 MiB, the limit")
    match path.suffix.lower():
        case ".npy":
            return np.load(path, allow_pickle=False)
        case ".npz":
            with np.load(path, allow_pickle=False) as archive:
                if sum(member.file_size for member in archive.zip.infolist()) > LARGEST_FILE:
                    raise _NotAPatch("it unpacks to more than 64 MiB, the limit")
                return _only_array(archive)
        case ".pt" | ".pth":
            import torch

            return _from_tensor(torch.load(path, map_location="cpu", weights_only=True))
        case ".safetensors":
            import safetensors.torch

            return _from_tensor(_only_array(safetensors.torch.load_file(path)))
    return _from_picture(path)


def _only_array(arrays: Mapping[str, Any]) -> Any:
    if len(arrays) != 1:
        raise _NotAPatch(_several(arrays))
    return next(iter(arrays.values()))


def _several(entries: Mapping[str, Any]) -> str:
    names = ", ".join(map(str, list(entries)[:5]))
    return f"it holds named entries ({names}), not one plain array. Save the patch by itself"


def _from_tensor(tensor: Any) -> np.ndarray:
    if isinstance(tensor, Mapping):
        raise _NotAPatch(_several(tensor))
    _check_sides(tensor.shape)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _from_picture(path: Path) -> np.ndarray:
    with Image.open(path) as file:
        _check_sides(file.size)
        # A camera's JPEG (MPO) carries previews after the photograph itself.
        if (pages := getattr(file, "n_frames", 1)) > 1 and file.format != "MPO":
            raise _NotAPatch(f"it holds {pages} pictures, not one")
        picture = ImageOps.exif_transpose(file)
    # `convert` would clip grey of 16 or 32 bits to white, and floats to black.
    if picture.mode.startswith("I;16"):
        return np.asarray(picture) / 65535
    return np.asarray(picture if picture.mode in ("I", "F") else picture.convert("RGBA"))


def _check_sides(sides: tuple[int, ...]) -> None:
    if max(sides, default=0) > LONGEST_SIDE:
        raise _NotAPatch(f"it has a side of {max(sides)} px, and the limit is {LONGEST_SIDE}")


def _channels_last(array: np.ndarray) -> np.ndarray:
    _check_sides(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and array.size:
        return array[..., None].repeat(3, axis=2)
    first, last = (array.ndim == 3 and array.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if not (first or last) or not array.size:
        raise _NotAPatch(
            f"its shape is {array.shape}, not (3, height, width) or (height, width, 3)"
        )
    # Where both fit, floats are channels first, as torch has them, and bytes channels last.
    if not last or (first and array.dtype.kind == "f"):
        array = array.transpose(1, 2, 0)
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array


def _as_levels(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise _NotAPatch(f"its values are of the type {array.dtype}, not floats or whole numbers")
    # Rounded before they are checked, since an optimiser leaves values such as 1.0000001.
    levels = (array * 255).round() if array.dtype.kind == "f" else array
    if not ((levels >= 0) & (levels <= 255)).all():
        raise _NotAPatch(
            f"its values run from {array.min():g} to {array.max():g}. Save it as floats from 0 to "
            "1, without a model's normalisation, or as whole numbers from 0 to 255"
        )
    return levels.astype(np.uint8)
