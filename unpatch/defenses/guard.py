"""A defense during one forward pass of the policy, and what it is told about that pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from unpatch.policies.protocol import Hooks

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class CallState:
    """One policy call, as the hooks of a `Defense` see it. They read the first three attributes,
    and may set the others.

    Attributes:
        instruction: The task in words.
        state: The robot's state (8,): hand position, rotation vector and two finger positions.
        seed: A number that is the same for all arms at this step of this start.
        memory: What the hooks left here at the episode's last call. It is None at the first.
        acted: Whether the defense acted. If it stays None, it is whether a hook changed anything.
        score: How suspicious the call looks, for the column `scores`.
        unjudged: Set it if the defense could not judge the call.
        evidence: A tensor with gradients that is above zero where the defense detects a patch.
            An adaptive attack with a weight on evasion tries to keep it below zero.
    """

    instruction: str
    state: Tensor
    seed: int
    memory: Any = None
    acted: bool | None = None
    score: float | None = None
    unjudged: bool = False
    evidence: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """What a `Guard` knows about each row of a batch, which may mix episodes of many defenses."""

    mine: Sequence[bool]  # whether the row is under this defense
    memories: Sequence[Any]  # its episode's last `Verdict.memory`, which is None at first
    instructions: Sequence[str]
    states: Tensor
    seeds: Sequence[int]
    # The truth, for oracles only: whether the patch shows, and a row's mask
    # (camera, 1, size, size).
    patched: Tensor
    covered: Callable[[int], Tensor] | None = None

    @property
    def rows(self) -> list[int]:
        """The rows that are under this defense."""
        return [row for row, is_mine in enumerate(self.mine) if is_mine]


class Verdict(NamedTuple):
    """A call is clean, or the defense acted on it, or the defense could not judge it."""

    gate: bool = False  # whether the defense acted
    score: float | None = None
    memory: Any = None  # it travels with the episode, so it must pickle
    unjudged: bool = False  # even of one camera, though the defense may have acted on the other


class Guard(Hooks):
    """A defense's hooks for a whole batch. This base class changes nothing.

    Only the defense's own rows keep its edits. No row's result may depend on another row, since
    which episodes share a batch is a matter of timing.
    """

    evidence: Tensor | None = None
    """For an adaptive attack: (batch, any), with gradients, and above zero where it detects."""

    def inspect(self, images: Tensor) -> None:
        """Sets `evidence`, if the pixels alone decide it."""

    def pixels(self, images: Tensor) -> Tensor:
        """Edits the frames (batch, camera, 3, size, size) before the policy sees them."""
        return images

    def verdict(self, row: int) -> Verdict:
        return Verdict()
