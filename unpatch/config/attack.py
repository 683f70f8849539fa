"""The keys of an entry of `attacks`, and each attack's published settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from unpatch.fields import (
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
    folded_keys,
)

RANDOM = "random"
FILE = "file"  # the kind of a patch that is read from one
LARGEST_PATCH = 1024
PAPER_IMAGE, PAPER_PATCH, DRIFT_PATCH = 224, 50, 64  # UADA's image and patch, and DRIFT's, in px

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
        Literal["uada", "upa", "tma", "edpa", "drift", "gripper", "noise", "white", "black", "file"]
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
        return self.kind in PUBLISHED

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def settings(self, policys: dict[str, Any]) -> dict[str, Any]:
        """For the optimiser: what is given, else the policy's default, else the published one."""
        defaults = PUBLISHED[self.kind] | (POOLED_EDPA if self.form == "pooled" else {}) | policys
        anywhere = {"anywhere": True} if self.position == RANDOM else {}
        chosen = defaults | anywhere | self.given
        return {key: chosen[key] for key in PUBLISHED[self.kind]}

    @model_validator(mode="before")
    @classmethod
    def _a_file_is_its_own_kind(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values := folded_keys(values)).get("file") is not None:
            return {"kind": FILE} | values
        return values

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.kind == FILE and not self.file:
            raise ValueError("a patch of the kind 'file' needs the key 'file', with its path")
        if self.file and self.kind != FILE:
            raise ValueError(f"'kind' has no effect on the patch '{self.label}', which is a file")
        one_camera = len(self.cameras or ()) == 1
        if self.wrist_file and (one_camera or not self.file):
            raise ValueError(
                "'wrist_file' has no effect unless 'file' shows in the agent view beside it. "
                "For the wrist alone, give the patch as 'file', with 'cameras: wrist'"
            )
        if self.anywhere is False and self.position == RANDOM:
            raise ValueError("'anywhere: false' has no effect where the position is random")
        if self.per_camera and one_camera:
            raise ValueError("'per_camera' has no effect on a patch that shows in one camera")
        idle = set(_OPTIMISED_ONLY)
        if self.is_optimised:
            idle -= {"frames", "against", *PUBLISHED[self.kind]}
            idle -= set() if self.frames else {"rollouts_per_task"}
            idle -= {"evasion"} if self.against else set()
        if given := sorted(self.given.keys() & idle):
            raise ValueError(f"'{given[0]}' has no effect on the patch '{self.label}'")
        return self
