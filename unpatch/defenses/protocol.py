"""What a defense may do: act on pixels, tokens, the residual stream or the weights, with memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from unpatch.episode import Protection
from unpatch.policies.protocol import Hooks


@dataclass(frozen=True)
class Rows:
    """One batch's conditions. A row under another defense, or none, has no settings."""

    settings: Sequence[Protection | None]
    memories: Sequence[Any]  # each episode's last `Verdict.memory`; None at first
    instructions: Sequence[str]
    states: Tensor
    # The ground truth, for oracles only: which rows, and which of a row's pixels (camera, 1, …).
    patched: Tensor
    covered: Callable[[int], Tensor] | None = None


class Verdict(NamedTuple):
    """A call is clean, or the defense acted on it, or the defense could not judge it."""

    gate: bool = False  # whether the defense acted
    score: float | None = None
    memory: Any = None  # travels with the episode, so it must pickle
    unjudged: bool = False  # even of one camera, though it may have acted on the other


class Guard(Hooks):
    """A defense during one forward pass.

    It is shown the whole batch, whose shape never changes. Only its own rows keep its edits.
    """

    # For an adaptive attack: (batch, any), with gradients. It acts where one is above zero.
    evidence: Tensor | None = None

    def inspect(self, images: Tensor) -> None:
        """Sets `evidence`, if the pixels alone decide it."""

    def pixels(self, images: Tensor) -> Tensor:
        return images

    def verdict(self, row: int) -> Verdict:
        return Verdict()


class Defense(Protocol):
    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Tensors that stand in for the policy's own, by name. Often empty."""

    def guard(self, rows: Rows) -> Guard: ...
