"""Patches that need no optimisation: plain ones, and those in files. All are uint8 (h, w, 3)."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed


def plain_patch(kind: str, size: int, seed: int) -> np.ndarray:
    if kind == "noise":
        random = np.random.RandomState(derive_seed("noise patch", seed) % 2**32)
        return random.randint(256, size=(size, size, 3), dtype=np.uint8)
    return np.full((size, size, 3), {"white": 255, "black": 0}[kind], np.uint8)


def read_patch(path: Path, size: int | None = None) -> np.ndarray:
    """From a picture, or a `.pt` or `.npy` array. Pickled code is never run."""
    if not path.is_file():
        raise UnpatchError(f"The patch file {path} does not exist.")
    try:
        picture = Image.fromarray(_as_uint8_hwc(_read_array(path)))
    except _Unfit as error:
        raise UnpatchError(f"{path} is not a patch: {error}.") from error
    except Exception as error:  # each reader has its own kinds of error for a foreign file
        raise UnpatchError(
            f"{path} is not a patch: it cannot be read as a PNG or JPEG picture, "
            "or as a .pt or .npy file that holds one plain array."
        ) from error
    return np.array(picture.resize((size, size), Image.Resampling.LANCZOS) if size else picture)


class _Unfit(Exception):
    pass


def _read_array(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load(path, allow_pickle=False)
    if suffix in (".pt", ".pth"):
        import torch

        tensor = torch.load(path, map_location="cpu", weights_only=True).detach()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return np.stack([np.asarray(picture) / 65535] * 3)
    rgba = np.asarray(picture.convert("RGBA"))
    if (rgba[..., 3] < 255).any():
        raise _Unfit("it has transparent pixels, and patches are opaque")
    return rgba[..., :3]


def _as_uint8_hwc(array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim != 3 or 3 not in (array.shape[0], array.shape[2]) or not array.size:
        raise _Unfit(f"its shape is {array.shape}, not (3, height, width) or (height, width, 3)")
    # Where both fit, floats are channels first, as torch has them, and bytes channels last.
    if array.shape[2] != 3 or (array.shape[0] == 3 and array.dtype != np.uint8):
        array = array.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f" or not ((array >= 0) & (array <= 1)).all():
        raise _Unfit("its values are neither uint8 nor floats from 0 to 1")
    return (array * 255).round().astype(np.uint8)
