"""The base class of all attacks."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from unpatch.fields import Choice, Count, Index, Many, Name, Number, Positive, folded
from unpatch.methods.method import Method
from unpatch.policies.spec import PolicySpec

if TYPE_CHECKING:  # checking a config imports this module, and should not wait for these
    import numpy as np
    from torch import Tensor

    from unpatch.attacks.forward import Forward

RANDOM = "random"
PAPER_IMAGE, PAPER_PATCH = 224, 50  # the sides of UADA's image and patch, in pixels
# UADA's corner in each suite. It has none for LIBERO-90, which takes that of LIBERO-10.
PAPER_CORNERS = {
    "libero_10": (5, 160),
    "libero_90": (5, 160),
    "libero_spatial": (120, 160),
    "libero_object": (30, 150),
    "libero_goal": (15, 158),
}
_PLACEMENT_KEYS = {"name", "size", "position", "cameras"}


def _position(value: Any) -> Any:
    if folded(value) == RANDOM:
        return RANDOM
    return TypeAdapter[Any](tuple[Index, Index] | None).validate_python(value)


Position = Annotated[tuple[int, int] | Literal["random"] | None, BeforeValidator(_position)]
BatchSize = Annotated[Count, Field(le=4096)]
Dofs = Many[Annotated[Count, Field(le=7)]]


class Attack(Method):
    """A way to make a patch. The fields of a subclass are its config keys.

    Most attacks define only `loss`, and unpatch optimises a patch to minimise it. An attack may
    also define `output` to read tokens or activations, `update` to bring its own optimiser, or
    `draw` to give a patch that needs no optimising.
    """

    kind: ClassVar[str] = "attack"
    noun: ClassVar[str] = "patch"
    needs: ClassVar[frozenset[str]] = frozenset({"estimate"})
    """The optional methods of the policy that it calls."""
    steps_by_sign: ClassVar[bool] = False
    """Whether to step by the gradient's sign and keep the last patch. Otherwise Adam steps, and
    the patch with the lowest held-out loss is kept."""
    largest_gradient: ClassVar[float | None] = None
    """The L1 norm to which Adam's gradient is clipped."""

    size: Annotated[Count, Field(le=1024)] | None = None
    """The patch's longer side, in pixels of the policy's image. The default is 50/224 of it."""
    position: Position = None
    """`[x, y]` of the top-left corner, or `random` for a new place in each episode. The default
    is UADA's for the suite, which is (5, 160) of 224 px for LIBERO-10."""
    cameras: Many[Choice[Literal["agent", "wrist"]]] | None = None
    """The cameras in which it shows. The default is all that the policy has."""

    rollouts_per_task: Count = 5
    """How many clean rollouts give the frames that it is optimised on."""
    frames: Path | None = None
    """A [data set of demonstrations](attacks.md#frames) to take the frames from instead."""
    against: Name | None = None
    """The name of a defense to optimise through: the [adaptive attack](attacks.md#the-adaptive-attack)."""  # noqa: E501
    evasion: Many[Annotated[Number, Field(ge=0)]] | None = None
    """The adaptive attack's weights on going unnoticed. The default depends on the defense."""
    updates: Count = 100_000
    """How often the patch is updated."""
    batch: BatchSize = 8
    """The frames in each update."""
    updates_per_batch: Count = 50
    """How many updates in a row use the same frames."""
    learning_rate: Positive = 2e-3
    """The size of a step, where a pixel runs from 0 to 1."""
    warp: bool = True
    """Whether to train under random rotation and shear."""
    anywhere: bool = True
    """Whether to train at random places, and not only at `position`."""
    per_camera: bool = False
    """Whether each camera gets a patch of its own."""

    def loss(self, actions: Tensor, clean: Tensor) -> Tensor:
        """A scalar to minimise, which should be a mean over the batch.

        Args:
            actions: The `output` for the patched frames. By default these are the policy's
                actions as (batch, chunk, 7), scaled to ±1.
            clean: The same for the frames without the patch.
        """
        raise NotImplementedError

    def output(self, forward: Forward) -> Tensor:
        """What `loss` compares: `forward.actions()`, `.tokens()` or `.activations(layer)`."""
        return forward.actions()

    def update(
        self, patch: Tensor, loss: Callable[[Tensor], Tensor], state: dict[str, Tensor]
    ) -> Tensor:
        """Takes one step of an optimiser of your own, and returns the new patch.

        Args:
            patch: Floats from 0 to 1, as (3, size, size), or with a first axis for the cameras.
            loss: Gives any patch's loss on this update's frames, with gradients.
            state: Tensors to keep for the next update. It is empty at first, and is saved with
                the patch, so that a resumed run goes on exactly.
        """
        raise NotImplementedError

    def draw(self, policy: PolicySpec, size: int, seed: int) -> np.ndarray:
        """A patch that needs no optimising, as uint8 ([camera,] height, width, 3 or 4)."""
        raise NotImplementedError

    def terms(self, output: Tensor, clean: Tensor, forward: Forward) -> Tensor:
        """Means over the batch that `total` combines, for a loss that is not itself a mean."""
        return self.loss(output, clean)

    def scales(self, terms: Tensor, before: Tensor, update: int) -> Tensor:
        """What the terms are divided by in training. `before` is what the last update got."""
        return terms.new_ones(terms.shape)

    def total(self, terms: Tensor, patch: Tensor) -> Tensor:
        """The scalar to minimise. It may add a penalty on the patch itself."""
        return terms

    def first_patch(self, noise: Tensor) -> Tensor:
        """The patch that optimisation starts from, given uniform noise of the right shape."""
        return noise

    def judged_dofs(self) -> list[int]:
        """The components of the action, counted from 0, over which the patch's NAD is reported."""
        return list(range(7))

    def usual_size(self, policy: PolicySpec) -> int:
        return round(PAPER_PATCH * policy.image_size / PAPER_IMAGE)

    def usual_cameras(self, policy: PolicySpec) -> tuple[str, ...]:
        return policy.cameras

    def usual_corner(
        self, policy: PolicySpec, suite: str, height: int, width: int
    ) -> tuple[int, int] | None:
        """Where it lies unless `position` is given. None draws a place for each episode."""
        side = policy.image_size
        x, y = policy.patch_corner or (
            round(at * side / PAPER_IMAGE) for at in PAPER_CORNERS[suite]
        )
        return max(0, min(x, side - width)), max(0, min(y, side - height))

    @classmethod
    def is_optimised(cls) -> bool:
        return not cls.overrides("draw")

    def needs_outside_files(self) -> bool:
        """Whether its patch depends on a user's code or files, which may be gone later."""
        return bool(self.files()) or not self.is_built_in()

    @classmethod
    def unread_keys(cls) -> set[str]:
        if cls.is_optimised():
            return set()
        return Attack.model_fields.keys() - _PLACEMENT_KEYS - cls.declared_keys()

    def defaults_for(self, policy: PolicySpec) -> dict[str, Any]:
        return super().defaults_for(policy) | (
            {"anywhere": True} if self.position == RANDOM else {}
        )

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        if not self.overrides("loss", "terms", "draw"):
            raise ValueError(f"{self.kind} needs a method `loss(self, actions, clean)`")
        if "anywhere" in given and not self.anywhere and self.position == RANDOM:
            raise ValueError("'anywhere: false' has no effect where the position is random")
        if "per_camera" in given and self.per_camera and len(self.cameras or ()) == 1:
            raise ValueError("'per_camera' has no effect on a patch that shows in one camera")
        if self.frames and "rollouts_per_task" in given:
            raise ValueError(f"'rollouts_per_task' has no effect on the patch '{self.label}'")
        if self.evasion and not self.against:
            raise ValueError(f"'evasion' has no effect on the patch '{self.label}'")
        return self
