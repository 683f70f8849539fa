"""The kinds of policy. What a run needs to know of one is found without loading it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from unpatch.errors import UnpatchError
from unpatch.policies.mini import shape

if TYPE_CHECKING:
    from unpatch.policies.protocol import Policy


@dataclass(frozen=True)
class PolicySpec:
    kind: str
    checkpoint: Path
    weights: str  # a hash of the checkpoint's bytes
    cameras: tuple[str, ...]
    image_size: int
    chunk: int
    width: int
    editable_layers: int  # prefix blocks whose output still reaches the actions
    # Defaults, where a config is silent.
    probe_layer: int
    sae_k: int
    batch_size: int
    draft: bool = False
    trained_on: dict[str, tuple[int, ...]] = field(default_factory=dict)
    patch_corner: tuple[int, int] | None = None
    uada: dict[str, Any] = field(default_factory=dict)


def describe(kind: str, checkpoint: Path | None) -> PolicySpec:
    path = checkpoint or shape.BUNDLED_WEIGHTS
    try:
        with safe_open(path, "numpy") as file:
            json.loads((file.metadata() or {})["mini"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        problem = "is not a checkpoint of mini" if path.exists() else "does not exist"
        raise UnpatchError(f"policy.checkpoint: {path} {problem}.") from error
    return PolicySpec(
        kind=kind,
        checkpoint=path,
        weights=hashlib.sha256(path.read_bytes()).hexdigest(),
        cameras=("agent",),
        image_size=shape.IMAGE_SIZE,
        chunk=shape.CHUNK,
        width=shape.WIDTH,
        editable_layers=shape.LAYERS - 1,
        probe_layer=0,
        sae_k=6,
        batch_size=4,
        draft=True,
        trained_on={"libero_10": tuple(range(10))},
        uada=shape.UADA,
    )


def load(spec: PolicySpec, device: str) -> "Policy":
    from unpatch.policies.mini.policy import MiniPolicy

    return MiniPolicy(spec.checkpoint, device)
