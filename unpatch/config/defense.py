"""The keys of an entry of `defenses`, and the ways to give λ and τ."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from unpatch.fields import (
    Choice,
    Count,
    Many,
    Name,
    Number,
    Positive,
    Section,
    Share,
    exposure_name,
    folded,
    folded_keys,
)

TUNE, TUNE_EACH = "tune", "tune_each"
Lambda = Annotated[Number, Field(ge=0)]


class FalsePositiveRate(Section):
    fpr: Annotated[Number, Field(ge=0, lt=1)] = 0.02


type Strength = Literal["tune", "tune_each"] | float | dict[str, float]
type Threshold = Literal["tune"] | float | FalsePositiveRate


def _strength(value: Any) -> Any:
    if isinstance(value, dict):
        return TypeAdapter(dict[str, Lambda]).validate_python(folded_keys(value, exposure_name))
    if folded(value) in (TUNE, TUNE_EACH):
        return folded(value)
    return TypeAdapter(Lambda).validate_python(value)


def _threshold(value: Any) -> Any:
    if isinstance(value, dict | FalsePositiveRate):
        return FalsePositiveRate.model_validate(value)
    return TUNE if folded(value) == TUNE else TypeAdapter(Share).validate_python(value)


Strengths = Many[Annotated[Strength, BeforeValidator(_strength)]]
Thresholds = Many[Annotated[Threshold, BeforeValidator(_threshold)]]

SUPPRESSING = ("gated", "always", "oracle")
REPAIRING = ("repair", "oracle_mask")
ADAPTED_TO = ("gated", "always", "repair", "finetune")
FINETUNING = {
    "loss": "anchored",
    "updates": 50_000,
    "batch": 16,
    "learning_rate": 1e-5,
    "restart_every": 1000,
    "patch_step": 2 / 255,
}
_KEYS_OF_KIND = {
    "none": set(),
    "finetune": {"size", "frames", "rollouts_per_task", *FINETUNING},
    "repair": {"frames", "rollouts_per_task"},
    "oracle_mask": {"frames", "rollouts_per_task"},
    "jpeg": {"quality"},
    "blur": {"sigma"},
} | {
    kind: {"fit_on", "source", "feature", "features", "tuned_for", "strength", "threshold"}
    for kind in SUPPRESSING
}


class DefenseConfig(Section):
    kind: Choice[
        Literal[
            "none", "gated", "always", "oracle", "finetune", "repair", "oracle_mask", "jpeg", "blur"
        ]
    ] = "gated"
    name: Name | None = None

    fit_on: Name | None = None
    source: Path | str | None = Field(None, alias="from")  # a string is in S3
    feature: Choice[Literal["best", "random", "mean_difference"]] = "best"
    features: Count = 1
    tuned_for: Choice[Literal["own", "best"]] = "own"
    strength: Strengths | None = None
    threshold: Thresholds | None = None

    size: Count | None = None
    frames: Path | None = None
    rollouts_per_task: Count | None = None
    loss: Choice[Literal["anchored", "pooled"]] | None = None
    updates: Count | None = None
    batch: Annotated[Count, Field(le=4096)] | None = None
    learning_rate: Positive | None = None
    restart_every: Count | None = None
    patch_step: Positive | None = None

    quality: Annotated[Count, Field(le=100)] = 50
    sigma: Annotated[Positive, Field(le=100)] = 1.0

    def __hash__(self) -> int:
        """A `strength` for each exposure is a dict, which pydantic's own hash cannot take."""
        return hash(self.label)

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def is_oracle(self) -> bool:
        return self.kind in ("oracle", "oracle_mask")

    @property
    def suppresses(self) -> bool:
        return self.kind in SUPPRESSING

    @property
    def clean_rollouts(self) -> int:
        """For each task."""
        return self.rollouts_per_task or (10 if self.kind in REPAIRING else 5)

    @property
    def gated_twin(self) -> DefenseConfig:
        """The same for all defenses that suppress the same thing. The paper's has no name."""
        several = f"{self.features} features" if self.features > 1 else None
        name = {"best": several, "random": self.label, "mean_difference": "mean difference"}
        own = {"name": name[self.feature], "feature": self.feature, "features": self.features}
        return DefenseConfig.model_validate(own)

    @property
    def tuned_as(self) -> DefenseConfig:
        """The gated defense whose trials give this one its λ and τ."""
        return self.gated_twin if self.tuned_for == "own" else THE_PAPERS

    def finetuning(self, policys: dict[str, Any]) -> dict[str, Any]:
        """What is given, else the policy's default, else the published one."""
        return FINETUNING | policys | self.model_dump(include=set(FINETUNING), exclude_none=True)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if given := sorted(self.model_fields_set - {"kind", "name"} - _KEYS_OF_KIND[self.kind]):
            key = type(self).model_fields[given[0]].alias or given[0]
            raise ValueError(f"'{key}' has no effect on the defense '{self.label}'")
        if self.features > 1 and self.feature != "best":
            raise ValueError(
                f"'features' counts the best ones, so it cannot go with '{self.feature}'"
            )
        return self


THE_PAPERS = DefenseConfig.model_validate({}).gated_twin
