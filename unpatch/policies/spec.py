"""What a run needs to know of a policy before loading it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unpatch.policies.actions import Gripper

OPTIONAL_METHODS = frozenset({"estimate", "visual_encoder", "embed_words"})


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
    gpu_batch_size: int | None = None
    draft: bool = False
    trained_on: dict[str, tuple[int, ...]] = field(default_factory=dict)
    patch_corner: tuple[int, int] | None = None
    # Defaults for a method's keys, by its kind. Those under "attack" are for every attack.
    training: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What a config says about a policy, beside its kind."""

    checkpoint: Path | str | None = None  # a string is a name on the Hugging Face hub
    cameras: tuple[str, ...] | None = None
    tokenizer: Path | str | None = None
    precision: str | None = None
    chunk: int | None = None
    state_in_prompt: bool | None = None
    pad_state: bool | None = None
    shifted_positions: bool | None = None
    gripper: Gripper | None = None
    url: str | None = None
    image_size: int | None = None
    one_at_a_time: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Use:
    """How a run will call a policy, which may spare it work."""

    render_size: int = 256
    executed: int | None = None  # actions taken from each chunk
    instructions: tuple[str, ...] = ()  # all that will be given
    commits: Mapping[str, str] = field(default_factory=dict)  # that the run began with, by hub name


@dataclass(frozen=True, kw_only=True)
class PolicySpec(Traits):
    kind: str
    weights: str  # a hash of all that decides its actions: weights, settings, a user's code
    source: Any  # what its class is built from: a checkpoint's path, say
    files: tuple[Path, ...] = ()  # that `source` names
    abilities: frozenset[str] = frozenset()  # which optional methods of the protocol it has
    parameters: int = 0
    compile: bool = True  # on a GPU
    per_gpu: int = 1  # copies that share one
    one_at_a_time: bool = False  # episodes, for a server whose connections share one state
    modules: tuple[str, ...] = ()  # the user's own, that their class loads
    code: str = ""  # a hash of those, which every node must have
    commits: Mapping[str, str] = field(default_factory=dict)  # that were read, by hub name
    notes: tuple[str, ...] = ()  # for the report
