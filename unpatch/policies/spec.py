"""What a run needs to know of a policy before loading it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Traits:
    cameras: tuple[str, ...]  # "agent", "wrist"
    image_size: int
    chunk: int
    width: int = 0  # of the residual stream
    editable_layers: int = 0  # prefix blocks whose output still reaches the actions
    # Defaults, where a config is silent.
    probe_layer: int = 0
    sae_k: int = 6
    batch_size: int = 4
    draft: bool = False
    trained_on: dict[str, tuple[int, ...]] = field(default_factory=dict)
    patch_corner: tuple[int, int] | None = None
    uada: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PolicySpec(Traits):
    kind: str
    checkpoint: Path | None
    weights: str  # a hash of the checkpoint's bytes and, for a user's class, of its code
