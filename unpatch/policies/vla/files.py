"""Finds a checkpoint's files, in a folder or on the hub, and reads what is small."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError

CHECKPOINT_FILES = ("*.json", "model*.safetensors", "adapter_*", "policy_*", "tokenizer/*")
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "config.json")


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def locate(name: Path | str, patterns: Sequence[str], what: str, remedy: str = "") -> Path:
    """A path as it is; a hub name, which may end in `@revision`, once downloaded."""
    if isinstance(name, Path):
        if not name.exists():
            raise UnpatchError(f"{what} {name} does not exist. {remedy}".strip())
        return name
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns))
        )
    except GatedRepoError as error:
        raise UnpatchError(
            f"{what} {name} is gated. Accept its terms on the Hugging Face hub, and run "
            f"`hf auth login`. {remedy}".strip()
        ) from error
    except Exception as error:  # the hub's client and its transport have many kinds of error
        cause = str(error).strip().partition("\n")[0]
        raise UnpatchError(
            f"{what} {name} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            f"If it is private or gated, run `hf auth login`. {remedy}".strip()
        ) from error


def named_in(folder: Path, name: str) -> Path | str:
    """What a checkpoint's own files point to: a path, perhaps inside it, or a hub name."""
    for path in (folder / name, Path(name).absolute()):
        if path.exists():
            return path
    return Path(name) if name.startswith(("/", ".")) else name


def required(path: Path, remedy: str = "Download or copy the checkpoint again, whole.") -> Path:
    if not path.is_file():
        raise UnpatchError(f"The checkpoint {path.parent} lacks {path.name}. {remedy}")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(required(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UnpatchError(f"{path} is damaged: it is not a JSON object ({error}).") from error


def weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return (required(single),)
    shards = sorted(set(read_json(index)["weight_map"].values()))
    return tuple(required(folder / name) for name in shards)


def list_tensors(files: Sequence[Path]) -> dict[str, Stored]:
    """By a name that is the same whichever version of lerobot or openpi saved the tensor."""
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
