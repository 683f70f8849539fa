"""Patches that need no optimisation: plain ones, and those in files.

All are uint8 (height, width, 3), or (height, width, 4) if any pixel is not opaque.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed

GRIPPER = Path(__file__).with_name("gripper.png")
LARGEST_FILE, LONGEST_SIDE = 2**26, 4096


def plain_patch(kind: str, size: int, seed: int) -> np.ndarray:
    if kind == "gripper":
        return read_patch(GRIPPER, size)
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
    except (_Unfit, Image.DecompressionBombError) as error:
        raise UnpatchError(f"{path} is not a patch: {error}.") from error
    except Exception as error:  # each reader has its own kinds of error for a foreign file
        raise UnpatchError(
            f"{path} is not a patch: it cannot be read as a PNG or JPEG picture, "
            "or as a .pt or .npy file that holds one plain array."
        ) from error
    rgba = np.array(picture.convert("RGBA"))
    if not rgba[..., 3].any():
        raise UnpatchError(f"{path} is not a patch: all of it is transparent.")
    pixels = np.ascontiguousarray(rgba[..., :3]) if (rgba[..., 3] == 255).all() else rgba
    return resized(pixels, size, size) if size else pixels


def resized(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))


class _Unfit(Exception):
    pass


def _read_array(path: Path) -> np.ndarray:
    if path.stat().st_size > LARGEST_FILE:
        raise _Unfit("it is larger than 64 MiB, the limit")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load(path, allow_pickle=False)
    if suffix in (".pt", ".pth"):
        import torch

        tensor = torch.load(path, map_location="cpu", weights_only=True).detach()
        _check_sides(tensor.shape)
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    with Image.open(path) as file:
        _check_sides(file.size)
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return np.asarray(picture) / 65535
    return np.asarray(picture.convert("RGBA"))


def _check_sides(sides: tuple[int, ...]) -> None:
    if max(sides, default=0) > LONGEST_SIDE:
        raise _Unfit(f"it has a side of {max(sides)} px, and the limit is {LONGEST_SIDE}")


def _as_uint8_hwc(array: np.ndarray) -> np.ndarray:
    _check_sides(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        array = array[..., None] if array.dtype == np.uint8 else array[None]
    first, last = (array.ndim == 3 and array.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if not (first or last) or not array.size:
        raise _Unfit(f"its shape is {array.shape}, not (3, height, width) or (height, width, 3)")
    # Where both fit, floats are channels first, as torch has them, and bytes channels last.
    if not last or (first and array.dtype != np.uint8):
        array = array.transpose(1, 2, 0)
    if array.shape[2] == 1:
        array = array.repeat(3, axis=2)
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f" or not ((array >= 0) & (array <= 1)).all():
        raise _Unfit("its values are neither uint8 nor floats from 0 to 1")
    return (array * 255).round().astype(np.uint8)
