"""The kinds of policy: `mini`, or a user's class named as `package.module:Class`."""

import hashlib
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import digest
from unpatch.policies.mini import shape
from unpatch.policies.spec import PolicySpec, Traits

if TYPE_CHECKING:
    from unpatch.policies.protocol import Policy


def describe(kind: str, checkpoint: Path | None) -> PolicySpec:
    if checkpoint and not checkpoint.exists():
        raise UnpatchError(f"policy.checkpoint: {checkpoint} does not exist.")
    if kind == "mini":
        checkpoint, traits, code = checkpoint or shape.BUNDLED_WEIGHTS, shape.TRAITS, []
        _check_mini(checkpoint)
    else:
        traits, code = _users_class(kind).traits, _code_of(kind)
    files = [checkpoint, *sorted(checkpoint.rglob("*"))] if checkpoint else []
    weights = _hash(path for path in (*code, *files) if path.is_file())
    return PolicySpec(**vars(traits), kind=kind, checkpoint=checkpoint, weights=weights)


def load(spec: PolicySpec, device: str) -> "Policy":
    from unpatch.policies.mini.policy import MiniPolicy

    build: Any = MiniPolicy if spec.kind == "mini" else _users_class(spec.kind)
    return build(spec.checkpoint, device)


def _check_mini(checkpoint: Path) -> None:
    try:
        with safe_open(checkpoint, "numpy") as file:
            (file.metadata() or {})["mini"]
    except (OSError, SafetensorError, KeyError) as error:
        raise UnpatchError(f"policy.checkpoint: {checkpoint} is not one of mini's.") from error


def _users_class(kind: str) -> Any:
    module, _, name = kind.partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:  # the user's module may raise anything
        raise UnpatchError(
            f"policy.kind: cannot import {kind} ({type(error).__name__}: {error}). "
            "It must be installed, or on PYTHONPATH."
        ) from error
    if not isinstance(getattr(found, "traits", None), Traits):
        raise UnpatchError(f"policy.kind: {kind} needs a class attribute `traits = Traits(…)`.")
    return found


def _code_of(kind: str) -> list[Path]:
    """The whole top-level package, since an edit anywhere in it may change the actions."""
    top = sys.modules[kind.partition(":")[0].partition(".")[0]]
    if hasattr(top, "__path__"):
        return sorted(path for folder in top.__path__ for path in Path(folder).rglob("*.py"))
    return [Path(str(top.__file__))]


def _hash(paths: Iterable[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)
