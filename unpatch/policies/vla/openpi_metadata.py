"""Reads the settings that openpi's PyTorch training saves beside its weights, in metadata.pt."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_lfs_pointer


class _Inert:
    """Stands in for every class and function that the file names."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> _Inert:
        return self

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _PlainValues(pickle.Unpickler):
    """Unpickles only plain values. No class that the file names is imported, so no code runs."""

    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, tensor: Any) -> None:
        return None


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Returns the model's and the data's settings by openpi's names, or none without the file."""
    path = folder / "metadata.pt"
    if not path.is_file():
        return {}
    refuse_lfs_pointer(path)
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            config = _PlainValues(archive.open(name)).load().get("config", {})
        return {**config.get("data", {}), **config.get("model", {})}
    except Exception as error:  # a damaged pickle can raise anything
        raise UnpatchError(
            f"{path} cannot be read ({error}). Copy it again. Or remove it, and give what it "
            "records as policy.chunk and policy.state_in_prompt."
        ) from error
