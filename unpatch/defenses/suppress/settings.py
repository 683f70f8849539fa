"""The config keys of Detect and Suppress. The defaults are the paper's."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from unpatch.defenses.base import Defense
from unpatch.defenses.family import Design, Experiment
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
    exposure_name,
    folded,
    folded_keys,
)
from unpatch.policies.spec import PolicySpec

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


class SaeConfig(Section):
    """The sparse autoencoders (SAEs), of which one is trained for each candidate layer."""

    layers: Many[Index] | None = None
    """Block outputs, from 0. The default runs from the probe's layer to the last that reaches the
    actions."""
    k: Count | None = None
    """How many features are active at once. The default is 12 for π0.5, and otherwise 6."""
    steps: Count = 6677
    """The training steps."""
    batch: Count = 4096
    """The activations in each step."""
    learning_rate: Positive = 1e-4
    """Adam's."""
    rollouts_per_task: Count = 20
    """How many clean rollouts give the activations."""


class FeatureConfig(Section):
    """The rollouts in which the feature that follows the patch is sought."""

    rollouts_per_task: Count = 1
    """How many attacked rollouts there are."""
    intervals: Count = 10
    """For how many 10-step intervals the patch shows in each."""


class ProbeConfig(Section):
    """The linear probe that detects the patch."""

    layer: Index | None = None
    """The block that it reads. The default is 9 for SmolVLA, 5 for π0.5 and 0 for `mini`."""
    pairs_per_task: Annotated[Count, Field(ge=3)] = 10
    """How many pairs of a clean and an attacked rollout it learns from. It needs at least 3."""
    intervals: Count = 3
    """For how many 10-step intervals the patch shows in each attacked rollout."""
    c: Many[Positive] = (0.01, 0.1, 1.0, 10.0, 100.0)
    """The inverse regularisation strengths to choose from."""
    by_layer: bool = False
    """Whether to fit and test a probe at every other layer too."""
    test_on: Many[Name] | None = None
    """The names of attacks to test each probe on."""


class SharedKeys(Section):
    """The keys at the top level of a config that `gated`, `always` and `oracle` share."""

    strength: Strengths = ("tune",)
    """λ, which is how much of the feature is subtracted. It is `tune` for one λ, `tune_each` for
    one per exposure, a number, a list to sweep, or a mapping such as `{benign: 0.25, 10: 0.2}`."""
    threshold: Thresholds = (FalsePositiveRate(),)
    """τ, the probe's score above which the gate opens. It is given
    [by false positive rate](method.md#stages), or as `tune`, a number or a list."""
    sae: SaeConfig = SaeConfig()
    feature: FeatureConfig = FeatureConfig()
    probe: ProbeConfig = ProbeConfig()


class ExperimentKeys(Section):
    strength: Strengths | None = None
    threshold: Thresholds | None = None


class Sites(NamedTuple):
    """The layers and the sparsity that a config comes to for one policy."""

    probe_layer: int
    sae_layers: tuple[int, ...]
    k: int

    @classmethod
    def of(cls, config: Design, policy: PolicySpec) -> Self:
        probe = policy.probe_layer if config.probe.layer is None else config.probe.layer
        layers = tuple(sorted(config.sae.layers or range(probe, policy.editable_layers)))
        return cls(probe, layers, config.sae.k or policy.sae_k)


class FeatureChoice(NamedTuple):
    """What is suppressed. Defenses with the same choice share their stages."""

    feature: str = "best"
    features: int = 1
    name: str | None = None  # the paper's own choice has none


class SuppressionSettings(Defense):
    """The keys of a suppressing defense, and what follows from them without any stage."""

    fits_on_patch = True
    differentiable = True
    uses_probe: ClassVar[bool] = False

    feature: Choice[Literal["best", "random", "mean_difference"]] = "best"
    """What to subtract: the `best` feature; a `random` active one as a control, of which each
    name draws its own; or the `mean_difference` between patched and clean activations."""
    features: Count = 1
    """How many of the best features to suppress at once."""
    tuned_for: Choice[Literal["own", "best"]] = "own"
    """With `best`, it takes the λ and τ that were tuned for the best feature."""
    strength: Strengths | None = None
    """λ, in any of the forms of the top-level key. The default is the experiment's."""
    threshold: Thresholds | None = None
    """τ, likewise."""

    @property
    def choice(self) -> FeatureChoice:
        several = f"{self.features} features" if self.features > 1 else None
        names = {"best": several, "random": self.label, "mean_difference": "mean difference"}
        return FeatureChoice(self.feature, self.features, names[self.feature])

    @property
    def tuned_choice(self) -> FeatureChoice:
        """The choice whose trials give this defense its λ and τ."""
        return self.choice if self.tuned_for == "own" else FeatureChoice()

    @property
    def setting(self) -> tuple[Any, Any]:
        """The one λ and the one τ of a variant."""
        assert self.strength and self.threshold
        return self.strength[0], self.threshold[0]

    def at(self, strength: Strength, threshold: Threshold | None) -> Self:
        return self.model_copy(update={"strength": (strength,), "threshold": (threshold,)})

    def strengths(self, part: Experiment) -> tuple[Strength, ...]:
        return self.strength or part.shared["strength"]

    def thresholds(self, part: Experiment) -> tuple[Threshold, ...]:
        return self.threshold or part.shared["threshold"]

    def tunes_strength(self, part: Experiment) -> bool:
        return any(isinstance(strength, str) for strength in self.strengths(part))

    def needs_probe(self, part: Experiment) -> bool:
        """Tuning runs the gated defense, whichever kind then takes its λ."""
        return self.uses_probe or self.tunes_strength(part)

    def tunes_threshold(self, part: Experiment) -> bool:
        return self.needs_probe(part) and TUNE in self.thresholds(part)

    def tunes(self, part: Experiment) -> bool:
        return self.tunes_strength(part) or self.tunes_threshold(part)

    def variant_count(self, part: Experiment) -> int:
        return len(self.strengths(part)) * len(self.thresholds(part))

    def variants(self, part: Experiment) -> Sequence[Self]:
        settings = itertools.product(self.strengths(part), self.thresholds(part))
        return [self.at(*setting) for setting in settings]

    def setting_at(self, exposure: str) -> str:
        strength, threshold = self.setting
        value = strength.get(exposure) if isinstance(strength, dict) else strength
        if not self.uses_probe and not isinstance(strength, str):
            return repr(value)
        tuned_with = exposure if strength == TUNE_EACH else strength if threshold == TUNE else None
        return repr((value, threshold, tuned_with))

    def columns(self) -> tuple[float, float | None]:
        return self.setting

    def facts(self) -> dict[str, Any]:
        feature = self.feature if self.features == 1 else "several"
        control, detects = self.is_oracle or feature == "random", self.detects and self.setting[0]
        return super().facts() | {"feature": feature, "control": control, "detects": bool(detects)}

    @classmethod
    def edits(cls) -> set[str]:
        return {"residual"}

    @classmethod
    def may_keep_state(cls) -> bool:
        return False

    @model_validator(mode="after")
    def _features_are_the_best(self) -> Self:
        if self.features > 1 and self.feature != "best":
            raise ValueError(
                f"'features' counts the best ones, so it cannot go with '{self.feature}'"
            )
        return self
