"""Describes how to build a VLA, as read from its checkpoint. It is plain data, without torch."""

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
    """How values are normalised: a value is `origin + unit * (normalised + offset)`.

    Normalising by quantiles has an offset of 1.
    """

    origin: tuple[float, ...]
    unit: tuple[float, ...]
    offset: float = 0.0


class Prompt(NamedTuple):
    """How an instruction and the robot's state become the model's text input."""

    template: str  # with {task} and {state}
    cleans: bool  # whether underscores and line breaks become spaces
    most_tokens: int
    tokenizer: str  # as the checkpoint names it
    newline_apart: bool = False  # whether a line break is encoded on its own and appended


class Processing(NamedTuple):
    """How a model's inputs are prepared, and its outputs converted to actions."""

    slots: tuple[str, ...]  # the cameras that it was trained to see, in its order
    state: Scale
    actions: Scale
    action_range: Scale  # from ±1 to the ends of the demonstrated actions
    prompt: Prompt


class Sampling(NamedTuple):
    """How actions are denoised.

    Args:
        chunk: The number of actions that one call predicts.
        steps: The number of denoising steps.
        min_period: The shortest period in the sinusoidal embedding of the step's time.
        max_period: The longest one.
    """

    chunk: int
    steps: int = 10
    min_period: float = 0.004
    max_period: float = 4.0


class Quirks(NamedTuple):
    """Side effects of a model's training code, which it has learnt and so needs at inference."""

    padded_state: bool = False  # lerobot 0.4 writes 32 values into the prompt, 24 of them zero
    rounded_rope: bool = False  # casting a model to bfloat16 also rounds RoPE's frequencies
    shifted_positions: bool = False  # transformers 4.55 to 4.57 count image rows 0, 0, 1, 2, …
    adds_state: bool = False  # openpi's extra_delta_transform: it predicts action minus pose


class Reading(NamedTuple):
    """The settings that were read from a checkpoint, and notes on them for the report."""

    processing: Processing
    sampling: Sampling
    quirks: Quirks
    notes: tuple[str, ...]


class Architecture(NamedTuple):
    """The sizes of a model's three transformers, and the side of its input images."""

    vision: Stack
    backbone: Stack
    expert: Stack
    resolution: int
    shuffle: int = 1  # each square of shuffle × shuffle vision tokens becomes one token
    cross_attends: tuple[int, ...] = ()  # backbone layers at which the expert does not see itself

    @property
    def read_layers(self) -> range:
        """The backbone's layers whose keys and values the expert reads."""
        return range(0, self.backbone.depth, self.backbone.depth // self.expert.depth)


class Adapter(NamedTuple):
    """A file of LoRA weights, and the settings with which they are merged into the base model."""

    file: Path
    alpha: float
    rank_stabilised: bool


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """Everything that `FlowPolicy` needs to build a model and run it as it was trained."""

    kind: str
    weights: tuple[Path, ...]
    adapter: Adapter | None
    tokenizer: Path  # a folder of transformers', or a SentencePiece file
    architecture: Architecture
    processing: Processing
    sampling: Sampling
    quirks: Quirks
    cameras: tuple[str, ...]  # the rendered cameras; the model's other slots get black images
    precision: str | None
    trained_in_bfloat16: bool
    use: Use
