"""Finds the files in a checkpoint's folder, and reads their settings and tensor headers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_lfs_pointer

_PICKLES = ("*.bin", "*.pth", "*.ckpt", "*model*.pt")


class Stored(NamedTuple):
    """Where a tensor is stored, under which name, and with what shape and dtype."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def required(path: Path, remedy: str = "Download or copy the checkpoint again, whole.") -> Path:
    if not path.is_file():
        raise UnpatchError(f"The checkpoint {path.parent} lacks {path.name}. {remedy}")
    refuse_lfs_pointer(path)
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(required(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UnpatchError(f"{path} is damaged: it is not a JSON object ({error}).") from error


def weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    pickled = (path for pattern in _PICKLES for path in folder.glob(pattern))
    if not (single.exists() or index.exists()) and any(pickled):
        raise UnpatchError(
            f"{folder} holds pickled weights, which unpatch does not read. Save them as "
            "model.safetensors."
        )
    if single.exists() or not index.exists():
        return (required(single),)
    shards = sorted(set(read_json(index)["weight_map"].values()))
    return tuple(required(folder / name) for name in shards)


def list_tensors(files: Sequence[Path]) -> dict[str, Stored]:
    """Lists the files' tensors, by names that are the same for all lerobot and openpi versions."""
    tensors = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    stored = Stored(path, name, tuple(part.get_shape()), part.get_dtype())
                    tensors[_common_name(name)] = stored
        except SafetensorError as error:
            raise UnpatchError(
                f"{path} is damaged or cut short ({error}). Download or copy it again."
            ) from error
    return tensors


def find_tensor(tensors: dict[str, Stored], name: str) -> Stored:
    if name not in tensors:
        raise UnpatchError(
            f"The checkpoint lacks the tensor {name}. It is incomplete, or of another model: "
            "check policy.kind, and download or save it again."
        )
    return tensors[name]


def _common_name(name: str) -> str:
    name = name.replace("_orig_mod.", "").removeprefix("base_model.model.").removeprefix("model.")
    return name.replace("vision_tower.vision_model.", "vision_tower.")
