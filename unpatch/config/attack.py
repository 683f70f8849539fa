"""The keys of an entry of `attacks`, and each attack's published settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from unpatch.config.fields import (
    Choice,
    Count,
    Index,
    Many,
    Name,
    Number,
    Positive,
    Section,
    Share,
    folded,
)

RANDOM = "random"
LARGEST_PATCH = 1024

_ADAM = {"updates": 100_000, "batch": 8, "updates_per_batch": 50, "learning_rate": 2e-3}
_ADAM |= {"warp": True, "anywhere": True, "per_camera": False}
_SIGN = {"updates_per_batch": 1, "warp": False}
# An optimised kind takes just the settings that it has here.
PUBLISHED: dict[str, dict[str, Any]] = {
    "uada": _ADAM | {"dof": (1,)},
    "upa": _ADAM,
    "tma": _ADAM | {"dof": (1,), "target": 0.0},
    "edpa": _SIGN
    | {"updates": 50_000, "batch": 16, "learning_rate": 2 / 255, "anywhere": True}
    | {"per_camera": True, "form": "tokens", "alpha": 0.8, "tv": 0.0},
    "drift": _SIGN
    | {"updates": 500, "batch": 8, "learning_rate": 0.01, "anywhere": False, "per_camera": False},
}
# By the kind of defense: an adaptive attack tries each. Repair leaves no gradient to fight it with.
EVASION = {"always": (0.0,), "gated": (0.0, 0.3), "repair": (0.1, 0.3, 1.0)}
EVASIVE_PACE = 0.2  # of the learning rate: a patch in hiding has less room to move
POOLED_EDPA = {"alpha": 0.2, "tv": 0.01}  # its α weighs the other term
_OPTIMISED_ONLY = {"rollouts_per_task", "frames", "against", "evasion"}.union(*PUBLISHED.values())


def _position(value: Any) -> Any:
    if folded(value) == RANDOM:
        return RANDOM
    return TypeAdapter[Any](tuple[Index, Index] | None).validate_python(value)


class AttackConfig(Section):
    kind: Choice[
        Literal["uada", "upa", "tma", "edpa", "drift", "gripper", "noise", "white", "black"]
    ] = "uada"
    name: Name | None = None
    file: Path | None = None
    wrist_file: Path | None = None
    size: Annotated[Count, Field(le=LARGEST_PATCH)] | None = None
    position: Annotated[tuple[int, int] | Literal["random"] | None, BeforeValidator(_position)] = (
        None
    )
    cameras: Many[Choice[Literal["agent", "wrist"]]] | None = None

    rollouts_per_task: Count = 5
    frames: Path | None = None
    against: Name | None = None
    evasion: Many[Annotated[Number, Field(ge=0)]] | None = None
    updates: Count | None = None
    batch: Annotated[Count, Field(le=4096)] | None = None
    updates_per_batch: Count | None = None
    learning_rate: Positive | None = None
    warp: bool | None = None
    anywhere: bool | None = None
    per_camera: bool | None = None
    dof: Many[Annotated[Count, Field(le=7)]] | None = None
    target: Annotated[Number, Field(ge=-1, le=1)] | None = None
    form: Choice[Literal["tokens", "pooled"]] | None = None
    alpha: Share | None = None
    tv: Annotated[Number, Field(ge=0)] | None = None

    @property
    def label(self) -> str:
        return self.name or (self.file.stem if self.file else self.kind)

    @property
    def is_optimised(self) -> bool:
        return self.kind in PUBLISHED and not self.file

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def settings(self, policys: dict[str, Any]) -> dict[str, Any]:
        """For the optimiser: what is given, else the policy's default, else the published one."""
        defaults = PUBLISHED[self.kind] | (POOLED_EDPA if self.form == "pooled" else {}) | policys
        anywhere = {"anywhere": True} if self.position == RANDOM else {}
        chosen = defaults | anywhere | self.given
        return {key: chosen[key] for key in PUBLISHED[self.kind]}

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        idle = _OPTIMISED_ONLY | ({"kind"} if self.file else {"wrist_file"})
        if self.is_optimised:
            idle -= {"frames", "against", *PUBLISHED[self.kind]}
            idle -= set() if self.frames else {"rollouts_per_task"}
            idle -= {"evasion"} if self.against else set()
        if given := sorted(self.given.keys() & idle):
            raise ValueError(f"'{given[0]}' has no effect on the patch '{self.label}'")
        return self
