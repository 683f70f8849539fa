"""Every key of a config. Defaults are the paper's; None leaves a value to the policy."""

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
    folded_keys,
    shorthand_for,
)
from unpatch.config.policy import PolicyConfig
from unpatch.sim.tasks import OFFICIAL_STARTS, Suite

BENIGN, PERSISTENT, TUNE = "benign", "persistent", "tune"


def _exposure(value: Any) -> str:
    text = str(value).strip().lower()
    if text in (BENIGN, PERSISTENT):
        return text
    if not text.isdecimal():
        raise ValueError(f"'{value}' is not benign, persistent or a whole number of intervals")
    return str(int(text)) if int(text) else BENIGN


ExposureName = Annotated[str, BeforeValidator(_exposure)]
Lambda = Annotated[Number, Field(ge=0)]


class FalsePositiveRate(Section):
    fpr: Annotated[Number, Field(ge=0, lt=1)] = 0.02


type Strength = Literal["tune"] | float | dict[str, float]
type Threshold = Literal["tune"] | float | FalsePositiveRate


def _strength(value: Any) -> Any:
    if isinstance(value, dict):
        return TypeAdapter(dict[str, Lambda]).validate_python(folded_keys(value, _exposure))
    return TUNE if folded(value) == TUNE else TypeAdapter(Lambda).validate_python(value)


def _threshold(value: Any) -> Any:
    if isinstance(value, dict | FalsePositiveRate):
        return FalsePositiveRate.model_validate(value)
    return TUNE if folded(value) == TUNE else TypeAdapter(Share).validate_python(value)


Strengths = Many[Annotated[Strength, BeforeValidator(_strength)]]
Thresholds = Many[Annotated[Threshold, BeforeValidator(_threshold)]]


class UadaConfig(Section):
    dof: Many[Annotated[Count, Field(le=7)]] = (1,)
    updates: Count = 100_000
    batch: Count = 8
    updates_per_batch: Count = 50
    learning_rate: Positive = 2e-3
    warp: bool = True
    anywhere: bool = True
    rollouts_per_task: Count = 5


class AttackConfig(UadaConfig):
    kind: Choice[Literal["uada", "gripper", "noise", "white", "black"]] = "uada"
    name: Name | None = None
    file: Path | None = None
    size: Count | None = None
    position: tuple[Index, Index] | None = None

    @property
    def label(self) -> str:
        return self.name or (self.file.stem if self.file else self.kind)

    @property
    def is_optimised(self) -> bool:
        return self.kind == "uada" and not self.file

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        idle = set() if self.is_optimised else set(UadaConfig.model_fields)
        if given := sorted(self.model_fields_set & (idle | ({"kind"} if self.file else set()))):
            raise ValueError(f"'{given[0]}' has no effect on the ready-made patch '{self.label}'")
        return self


class DefenseConfig(Section):
    kind: Choice[Literal["none", "gated", "always", "oracle"]] = "gated"
    name: Name | None = None
    fit_on: Name | None = None
    feature: Choice[Literal["best", "random"]] = "best"
    strength: Strengths | None = None
    threshold: Thresholds | None = None

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def is_oracle(self) -> bool:
        return self.kind == "oracle"

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        given = sorted(self.model_fields_set - {"kind", "name"})
        if self.kind == "none" and given:
            raise ValueError(f"'{given[0]}' has no effect on the defense 'none'")
        return self


class SaeConfig(Section):
    layers: Many[Index] | None = None
    k: Count | None = None
    steps: Count = 6677
    batch: Count = 4096
    learning_rate: Positive = 1e-4
    rollouts_per_task: Count = 20


class FeatureConfig(Section):
    rollouts_per_task: Count = 1
    intervals: Count = 10


class ProbeConfig(Section):
    layer: Index | None = None
    pairs_per_task: Annotated[Count, Field(ge=3)] = 10
    intervals: Count = 3
    c: Many[Positive] = (0.01, 0.1, 1.0, 10.0, 100.0)


class TuningConfig(Section):
    method: Choice[Literal["optuna", "grid"]] = "optuna"
    trials: Count = 16
    round_size: Count = 4
    strength_range: tuple[Positive, Positive] = (0.1, 4.0)
    grid: Many[Lambda] = (0.1, 0.2, 0.25, 0.3, 0.5, 1.0, 2.0, 4.0)
    episodes_per_task: Count = 3
    max_benign_loss: Share = 0.02

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.strength_range[0] > self.strength_range[1]:
            raise ValueError("strength_range must give the lower end first")
        return self


class Config(Section):
    policy: Many[Annotated[PolicyConfig, shorthand_for("kind")]] = (PolicyConfig(),)
    suite: Many[Choice[Suite]] = ("libero_10",)
    tasks: Many[Index] | None = None
    episodes_per_task: Annotated[Count, Field(le=OFFICIAL_STARTS)] = OFFICIAL_STARTS
    seed: Many[Index] = (7,)
    protocol: Choice[Literal["openpi", "lerobot"]] = "openpi"
    simulator: Choice[Literal["fast", "stock"]] = "fast"
    attacks: Many[Annotated[AttackConfig, shorthand_for("kind")]] = (AttackConfig(),)
    exposures: Many[ExposureName] = (BENIGN, "3", "10", PERSISTENT)
    defenses: Many[Annotated[DefenseConfig, shorthand_for("kind")]] = tuple(
        DefenseConfig.model_validate({"kind": kind})
        for kind in ("none", "gated", "always", "oracle")
    )
    strength: Strengths = ("tune",)
    threshold: Thresholds = (FalsePositiveRate(),)
    sae: SaeConfig = SaeConfig()
    feature: FeatureConfig = FeatureConfig()
    probe: ProbeConfig = ProbeConfig()
    tuning: TuningConfig = TuningConfig()
    assets: Path | None = None
    workers: Annotated[Count, Field(le=1024)] | None = None

    @property
    def is_defended(self) -> bool:
        return any(defense.kind != "none" for defense in self.defenses)

    @property
    def tuning_exposures(self) -> list[str]:
        """Benign, then the attacked ones; ten intervals stand in if the config has none."""
        return [BENIGN, *(sorted(set(self.exposures) - {BENIGN}) or ["10"])]

    def attack_named(self, name: str) -> AttackConfig:
        for attack in self.attacks:
            if attack.label.casefold() == name.casefold():
                return attack
        raise ValueError(f"fit_on: '{name}' is not the name of an entry in attacks")

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        for key in ("policy", "attacks", "defenses"):
            labels = [entry.label.casefold() for entry in getattr(self, key)]
            if repeated := [label for label in labels if labels.count(label) > 1]:
                raise ValueError(f"{key}: two entries are called '{repeated[0]}'. Give each a name")
        for defense in self.defenses:
            if defense.fit_on:
                self.attack_named(defense.fit_on)
            for strength in defense.strength or self.strength:
                needed = set(self.exposures)
                if TUNE in (defense.threshold or self.threshold):
                    needed.update(self.tuning_exposures)
                if isinstance(strength, dict) and (lacking := needed - set(strength)):
                    raise ValueError(f"strength: no value for the exposure '{min(lacking)}'")
            if self.tuning.method == "grid" and TUNE in (defense.threshold or self.threshold):
                raise ValueError("threshold: tune needs tuning.method: optuna; the grid is for λ")
        return self
