"""What the rest of unpatch needs from a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # checking a config imports this module, and should not wait for torch
    from torch import Tensor, nn


@dataclass(frozen=True)
class Observation:
    """A batch of what the robot senses. No row's result may depend on another row."""

    images: Tensor  # (batch, camera, 3, size, size), float in [0, 1], upright
    state: Tensor  # (batch, 8): hand position, rotation vector, two finger positions
    instructions: Sequence[str]
    noise_seeds: Sequence[int]  # where a policy's randomness should come from
    # For a server that keeps state: each row's episode, and how many calls it has made before.
    turns: Sequence[tuple[str, int] | None] = ()


class Hooks:
    """Reads or edits a forward pass. This base class changes nothing."""

    reads_last_layer = False  # no action depends on its output, so it is skipped unless read

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        """The output of the visual encoder's block `layer`: (batch, camera, token, width)."""
        return hidden

    def tokens(self, tokens: Tensor) -> Tensor:
        """The visual encoder's output: (batch, camera, token, width)."""
        return tokens

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        """Prefix block `layer`'s output (batch, token, width). `valid` is False on padding."""
        return hidden


class Policy(Protocol):
    """Only `model` and `act` are required. The rest are for attacks that are optimised."""

    @property
    def model(self) -> nn.Module:
        """All the weights."""

    def act(self, observation: Observation, hooks: Hooks) -> Tensor:
        """The next actions in LIBERO's units: (batch, chunk, 7)."""

    def estimate(self, observation: Observation, hooks: Hooks) -> Tensor:
        """Actions normalised to ±1, cheaply and with gradients to the pixels."""

    @property
    def visual_encoder(self) -> nn.Module:
        """The part of `model` that maps (image, 3, size, size) to (image, token, width)."""

    def embed_words(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Each instruction's own embeddings (batch, word, width), and which are not padding."""
