"""All that is needed to build a VLA, as read from its checkpoint. Plain data, free of torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from unpatch.policies.spec import Use

STATE_SIZE, ACTION_SIZE = 8, 7


class Stack(NamedTuple):
    """A transformer's sizes."""

    depth: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float = 1e-6


class Scale(NamedTuple):
    """A value is `origin + unit * (normalised + offset)`. Quantiles have an offset of 1."""

    origin: tuple[float, ...]
    unit: tuple[float, ...]
    offset: float = 0.0


class Prompt(NamedTuple):
    template: str  # with {task} and {state}
    cleans: bool  # underscores and line breaks become spaces
    most_tokens: int
    tokenizer: str  # as the checkpoint names it
    newline_apart: bool = False  # a line break is encoded on its own, and appended


class Processing(NamedTuple):
    """What comes before and after the model."""

    slots: tuple[str, ...]  # the cameras that it was trained to see, in its order
    state: Scale
    actions: Scale
    action_range: Scale  # from ±1 to the ends of the demonstrated actions
    prompt: Prompt


class Sampling(NamedTuple):
    chunk: int
    steps: int = 10
    min_period: float = 0.004
    max_period: float = 4.0


class Quirks(NamedTuple):
    """What a model's training code did beyond its settings, and the model has learnt to need."""

    padded_state: bool = False  # lerobot 0.4 writes 32 values into the prompt, 24 of them zero
    rounded_rope: bool = False  # a model cast to bfloat16 takes RoPE's frequencies with it
    shifted_positions: bool = False  # transformers 4.55 to 4.57 count image rows 0, 0, 1, 2, …
    adds_state: bool = False  # openpi's extra_delta_transform: it predicts action minus pose


class Reading(NamedTuple):
    """What a checkpoint's format says about it."""

    processing: Processing
    sampling: Sampling
    quirks: Quirks
    notes: tuple[str, ...]


class Architecture(NamedTuple):
    vision: Stack
    backbone: Stack
    expert: Stack
    resolution: int
    shuffle: int = 1  # so many vision tokens squared become one
    cross_attends: tuple[int, ...] = ()  # backbone layers at which the expert does not see itself

    @property
    def read_layers(self) -> range:
        """The backbone's layers whose keys and values the expert reads."""
        return range(0, self.backbone.depth, self.backbone.depth // self.expert.depth)


class Adapter(NamedTuple):
    """LoRA weights, to be merged."""

    file: Path
    alpha: float
    rank_stabilised: bool


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    kind: str
    weights: tuple[Path, ...]
    adapter: Adapter | None
    tokenizer: Path  # a folder of transformers', or a SentencePiece file
    architecture: Architecture
    processing: Processing
    sampling: Sampling
    quirks: Quirks
    cameras: tuple[str, ...]  # that are rendered. The model's other slots are black.
    precision: str | None
    trained_in_bfloat16: bool
    use: Use
