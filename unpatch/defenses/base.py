"""The base classes of all defenses."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from unpatch.defenses.family import Experiment, Family
from unpatch.defenses.guard import Batch, CallState, Guard
from unpatch.fields import Count, Name
from unpatch.methods.method import Method, breach

if TYPE_CHECKING:  # checking a config imports this module, and should not wait for these
    from torch import Tensor, nn

    from unpatch.artefact import Artefact
    from unpatch.attacks.placement import PlacedAttack
    from unpatch.defenses.context import Context
    from unpatch.defenses.fit_data import FitData

HOOKS = ("pixels", "vision", "tokens", "residual")


class Defense(Method):
    """A way to protect a policy. The fields of a subclass are its config keys.

    A subclass defines any of the hooks `pixels`, `vision`, `tokens` and `residual`, or `weights`,
    and `fit` if it learns from data. Each hook is shown one policy call, as a batch of one, and
    returns a tensor of the shape that it was given. The class is frozen: what it must remember
    within an episode goes in `call.memory`.
    """

    kind: ClassVar[str] = "defense"
    noun: ClassVar[str] = "defense"
    fits_on_patch: ClassVar[bool] = False
    """Whether `fit` asks for patched data. It is then fitted once for each attack."""
    detects: ClassVar[bool] = False
    """Whether it acts only where it sees a patch, so that the report gives its recall and FPR."""
    differentiable: ClassVar[bool] = False
    """Whether its hooks pass useful gradients. If not, the adaptive attack takes the gradient of
    each hook to be the identity (BPDA)."""
    evasion_weights: ClassVar[tuple[float, ...]] = (0.0,)
    """The weights on going unnoticed that an adaptive attack tries. One above zero needs hooks
    that are differentiable and set `call.evidence`."""
    is_oracle: ClassVar[bool] = False
    """Whether the simulator tells it of the patch, so that it cannot be served or adapted to."""
    family: ClassVar[Family | None] = None

    rollouts_per_task: Count = 5
    """How many clean rollouts give the frames that it is fitted on."""
    frames: Path | None = None
    """A [data set of demonstrations](attacks.md#frames) to take the frames from instead."""
    fit_on: Name | None = None
    """The name of the attack to fit on. The default is the attack that it faces."""
    source: Path | str | None = Field(default=None, alias="from")  # a string is in S3
    """Another run folder with the same policy weights, whose fit is taken."""

    _artefacts: Sequence[Mapping[str, Any]] = PrivateAttr(default=())

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_artefacts", "_swept"):
            raise AttributeError(
                "a defense serves many episodes at once, so it cannot be changed. Keep an "
                "episode's state in `call.memory`, and anything else in a cached property"
            )
        super().__setattr__(name, value)

    def pixels(self, images: Tensor, call: CallState) -> Tensor:
        """Edits the frames: floats from 0 to 1, as (1, camera, 3, size, size)."""
        return images

    def vision(self, layer: int, hidden: Tensor, call: CallState) -> Tensor:
        """Edits the output of the visual encoder's block `layer`: (1, camera, token, width)."""
        return hidden

    def tokens(self, tokens: Tensor, call: CallState) -> Tensor:
        """Edits the visual encoder's output: (1, camera, token, width)."""
        return tokens

    def residual(self, layer: int, hidden: Tensor, valid: Tensor, call: CallState) -> Tensor:
        """Edits the residual stream (1, token, width) after block `layer`.

        `valid` (1, token) is False for the tokens that are padding.
        """
        return hidden

    def weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        """New tensors to use in place of some of the model's parameters, by their names."""
        return {}

    def fit(self, data: FitData) -> Mapping[str, Any]:
        """Learns from data, and returns tensors, arrays or numbers by name.

        It runs beside the model, and its result is stored. The hooks find it in `self.fitted`.
        """
        raise NotImplementedError

    @property
    def fitted(self) -> Mapping[str, Tensor]:
        """What `fit` returned, as tensors on the policy's device."""
        if not self._artefacts:
            raise breach(self, "it reads `self.fitted`, which only hooks have, and after a `fit`.")
        return self._artefacts[0]

    # The rest is for defenses that need stages of their own, or hooks for a whole batch.

    def make(self, context: Context, attack: PlacedAttack) -> Sequence[Artefact]:
        """Runs the defense's stages, and returns the artefacts that its hooks need."""
        from unpatch.defenses.fitting import fitted

        if not self.overrides("fit"):
            return ()
        return [fitted(context, self, attack if self.fits_on_patch else None)]

    def examine(self, context: Context, attack: PlacedAttack) -> None:
        """Notes further findings about the fit, on which no episode depends."""

    def guard(self, batch: Batch) -> Guard:
        """The hooks for one batch. By default they call this class's hooks for each row."""
        from unpatch.defenses.each_call import EachCall

        return EachCall(self, batch)

    @property
    def artefacts(self) -> Sequence[Mapping[str, Tensor]]:
        """What `make` returned, as tensors on the policy's device."""
        return self._artefacts

    def with_artefacts(self, artefacts: Sequence[Mapping[str, Tensor]]) -> Self:
        """The copy that runs beside the policy."""
        copy = self.model_copy()
        copy._artefacts = artefacts
        return copy

    def variants(self, part: Experiment) -> Sequence[Self]:
        """The settings at which it is evaluated in an experiment, under one label."""
        return [self]

    def variant_count(self, part: Experiment) -> int:
        """How many `variants` there are. It is asked first, so that a huge sweep is refused."""
        return 1

    def tuned(self, context: Context, attack: PlacedAttack, exposure: str) -> Self:
        """A variant with a number for each setting that the config leaves to be found."""
        return self

    def setting_at(self, exposure: str) -> Any:
        """A hashable value, equal for the variants and exposures that `tuned` treats alike."""
        return None

    def equivalent_at(self, exposure: str) -> Defense | None:
        """The simplest defense that acts just as this one, so that the two share their episodes.

        None means no defense.
        """
        return self

    def columns(self) -> tuple[float, float | None]:
        """What the columns `strength` and `threshold` say of it."""
        return 0.0, None

    def facts(self) -> dict[str, Any]:
        """What `run.json` says of its cells. A control is no defense that anyone could use."""
        return {"kind": self.kind, "control": self.is_oracle, "detects": self.detects}

    def key_for(self, artefacts: Sequence[str]) -> str:
        """The defense's part of an episode's key, given the digests of its artefacts."""
        return json.dumps({"artefacts": artefacts} | self.identity, sort_keys=True)

    def key_as_opponent(self, artefacts: Sequence[str]) -> str:
        """The defense's part of the key of a patch that is made against it."""
        return self.key_for(artefacts)

    @classmethod
    def edits(cls) -> set[str]:
        """The names of the hooks that it uses, with "weights" if it replaces any."""
        return {name for name in (*HOOKS, "weights") if cls.overrides(name)}

    @classmethod
    def needs(cls) -> set[str]:
        """The optional methods of the policy that its stages call."""
        return set()

    @classmethod
    def may_keep_state(cls) -> bool:
        return cls.overrides(*HOOKS, "guard")

    @classmethod
    def unread_keys(cls) -> set[str]:
        unread = set() if cls.overrides("fit") else {"frames", "rollouts_per_task"}
        unread |= set() if cls.fits_on_patch else {"fit_on"}
        unread |= set() if cls.fits_on_patch or cls.overrides("fit") else {"source"}
        return unread - cls.declared_keys()

    @model_validator(mode="after")
    def _it_does_something(self) -> Self:
        if not (self.is_built_in() or self.edits() or self.overrides("guard")):
            raise ValueError(
                f"{self.kind} would leave the policy undefended. Give it one of the methods "
                f"{', '.join(HOOKS)} or weights"
            )
        return self


class PixelDefense(Defense):
    """A defense that edits each frame before the policy sees it. A subclass defines `apply`."""

    def apply(self, images: Tensor) -> Tensor:
        """Takes floats from 0 to 1, as (batch, camera, 3, size, size), and returns the same."""
        raise NotImplementedError

    def pixels(self, images: Tensor, call: CallState) -> Tensor:
        call.acted = None if self.detects else True
        return self.apply(images)

    @classmethod
    def may_keep_state(cls) -> bool:
        overrides_pixels = cls.pixels is not PixelDefense.pixels
        return overrides_pixels or cls.overrides(*HOOKS[1:], "guard")

    @model_validator(mode="after")
    def _it_has_apply(self) -> Self:
        if not self.overrides("apply"):
            raise ValueError(f"{self.kind} needs a method `apply(self, images)`")
        return self


class NoDefense(Defense):
    """The policy as it is."""

    kind = "none"

    def equivalent_at(self, exposure: str) -> None:
        return None
