"""A whole config, and the experiments that it stands for."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from unpatch.config.attack import EVASION, AttackConfig
from unpatch.config.defense import (
    ADAPTED_TO,
    TUNE,
    TUNE_EACH,
    DefenseConfig,
    FalsePositiveRate,
    Strength,
    Strengths,
    Threshold,
    Thresholds,
)
from unpatch.config.policy import PolicyConfig
from unpatch.config.stages import FeatureConfig, ProbeConfig, SaeConfig, TuningConfig
from unpatch.fields import (
    BENIGN,
    PERSISTENT,
    Choice,
    Count,
    ExposureName,
    Index,
    Many,
    Name,
    Positive,
    Section,
    shorthand_for,
    suggestion,
)
from unpatch.sim.tasks import OFFICIAL_STARTS, Suite

ONLY_EXPERIMENT = "main"
Starts = Annotated[Count, Field(le=OFFICIAL_STARTS)]
Seed = Annotated[Index, Field(lt=2**63)]


class ExperimentConfig(Section):
    """What is not given is the config's. Attacks and defenses are chosen from it by name."""

    suite: Many[Choice[Suite]] | None = None
    episodes_per_task: Starts | None = None
    seed: Many[Seed] | None = None
    attacks: Many[Name] | None = None
    exposures: Many[ExposureName] | None = None
    defenses: Many[Name] | None = None
    strength: Strengths | None = None
    threshold: Thresholds | None = None


class Experiment(NamedTuple):
    name: str
    suites: tuple[str, ...]
    episodes_per_task: int
    seeds: tuple[int, ...] | None  # of evaluation alone; None for the one that fitting used
    attacks: tuple[AttackConfig, ...]
    exposures: tuple[str, ...]
    defenses: tuple[DefenseConfig, ...]
    strength: tuple[Strength, ...]
    threshold: tuple[Threshold, ...]


class Suppression(NamedTuple):
    """A suppressing defense in one experiment, with the λ and τ that it takes there."""

    part: Experiment
    defense: DefenseConfig

    @property
    def strengths(self) -> tuple[Strength, ...]:
        return self.defense.strength or self.part.strength

    @property
    def thresholds(self) -> tuple[Threshold, ...]:
        return self.defense.threshold or self.part.threshold

    @property
    def settings(self) -> list[tuple[Strength, Threshold]]:
        return list(itertools.product(self.strengths, self.thresholds))

    @property
    def tunes_strength(self) -> bool:
        return any(isinstance(strength, str) for strength in self.strengths)

    @property
    def needs_probe(self) -> bool:
        """Tuning runs the gated defense, whichever kind takes its λ."""
        return self.defense.kind == "gated" or self.tunes_strength

    @property
    def tunes_threshold(self) -> bool:
        return self.needs_probe and TUNE in self.thresholds


class Config(Section):
    policy: Many[Annotated[PolicyConfig, shorthand_for("kind")]] = (PolicyConfig(),)
    suite: Many[Choice[Suite]] = ("libero_10",)
    tasks: Many[Index] | None = None
    episodes_per_task: Starts = OFFICIAL_STARTS
    seed: Many[Seed] = (7,)
    protocol: Choice[Literal["openpi", "lerobot"]] = "openpi"
    simulator: Choice[Literal["fast", "stock"]] = "fast"
    renderer: Choice[Literal["software", "gpu"]] = "software"
    attacks: Many[Annotated[AttackConfig, shorthand_for("kind")]] = (AttackConfig(),)
    exposures: Many[ExposureName] = (BENIGN, "3", "10", PERSISTENT)
    defenses: Many[Annotated[DefenseConfig, shorthand_for("kind")]] = tuple(
        DefenseConfig.model_validate({"kind": kind})
        for kind in ("none", "gated", "always", "oracle")
    )
    strength: Strengths = ("tune",)
    threshold: Thresholds = (FalsePositiveRate(),)
    experiments: dict[Name, ExperimentConfig] = Field(default={}, max_length=100)
    sae: SaeConfig = SaeConfig()
    feature: FeatureConfig = FeatureConfig()
    probe: ProbeConfig = ProbeConfig()
    tuning: TuningConfig = TuningConfig()
    assets: Path | None = None
    workers: Annotated[Count, Field(le=4096)] | None = None
    hung_after: Positive = 600

    @property
    def parts(self) -> tuple[Experiment, ...]:
        given = self.experiments or {ONLY_EXPERIMENT: ExperimentConfig()}
        return tuple(self._experiment(*item) for item in given.items())

    @property
    def suppressions(self) -> list[Suppression]:
        """Those that are evaluated, and those that an adaptive patch is made against."""
        evaluated = [Suppression(part, d) for part in self.parts for d in part.defenses]
        faced = [use for attack in self.attacks if attack.against for use in self._faced_by(attack)]
        return [use for use in evaluated + faced if use.defense.suppresses]

    @property
    def suppresses(self) -> bool:
        return bool(self.suppressions)

    @property
    def all_exposures(self) -> set[str]:
        evaluated = {name for part in self.parts for name in part.exposures}
        return evaluated | set(self.tuning_exposures if self.suppresses else ())

    @property
    def tuning_exposures(self) -> list[str]:
        """Benign, then the attacked ones; ten intervals stand in if the config has none."""
        return [
            BENIGN,
            *(sorted(set(self.tuning.exposures or self.exposures) - {BENIGN}) or ["10"]),
        ]

    def attack_named(self, name: str, key: str = "fit_on") -> AttackConfig:
        return _named(self.attacks, name, key, "attacks")

    def defense_named(self, name: str, key: str = "against") -> DefenseConfig:
        return _named(self.defenses, name, key, "defenses")

    def fitted_in_place_of(self, attack: AttackConfig) -> AttackConfig:
        """Suppression comes before a patch that adapts to it, so it is fitted on a plain one."""
        if not (attack.against and self.defense_named(attack.against).suppresses):
            return attack
        plain = [other for other in self.attacks if not other.against] or [attack]
        return min(plain, key=lambda other: other.file is not None or other.kind != attack.kind)

    def setting_faced_by(self, attack: AttackConfig) -> tuple[Strength, Threshold, str]:
        """The λ, τ and exposure at which an adaptive patch is evaluated, and so is made for."""
        found: dict[str, tuple[Strength, Threshold, str]] = {}
        for use in self._faced_by(attack):
            attacked = (name for name in use.part.exposures if name != BENIGN)
            for (strength, threshold), exposure in itertools.product(use.settings, attacked):
                meaning = _meaning(use.defense, strength, threshold, exposure)
                found.setdefault(meaning, (strength, threshold, exposure))
                if len(found) > 1:
                    raise ValueError(
                        f"against: '{attack.label}' is made for one strength and one threshold of "
                        f"'{use.defense.label}', but would be evaluated at several. List the "
                        "attack once for each, with a name and an experiment of its own"
                    )
        return found.popitem()[1]

    def _faced_by(self, attack: AttackConfig) -> list[Suppression]:
        """Where no experiment pairs it with its opponent, it is made to show all the time."""
        assert attack.against
        defense = self.defense_named(attack.against)
        parts = [
            part
            for part in self.parts
            if attack in part.attacks and defense in part.defenses and part.exposures != (BENIGN,)
        ]
        alone = ExperimentConfig(attacks=(attack.label,), exposures=(PERSISTENT,))
        return [Suppression(part, defense) for part in parts or [self._experiment("", alone)]]

    def _experiment(self, name: str, own: ExperimentConfig) -> Experiment:
        key = f"experiments.{name}"
        if foreign := [suite for suite in own.suite or () if suite not in self.suite]:
            raise ValueError(f"{key}: {foreign[0]} is not in the config's own `suite`")
        if own.seed and len(self.seed) > 1:
            raise ValueError(f"{key}: it can have seeds of its own only if the config has one seed")
        attacks = dict.fromkeys(self.attack_named(label, key) for label in own.attacks or ())
        defenses = dict.fromkeys(self.defense_named(label, key) for label in own.defenses or ())
        return Experiment(
            name,
            own.suite or self.suite,
            own.episodes_per_task or self.episodes_per_task,
            own.seed,
            tuple(attacks) or self.attacks,
            own.exposures or self.exposures,
            tuple(defenses) or self.defenses,
            own.strength or self.strength,
            own.threshold or self.threshold,
        )

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        for key in ("policy", "attacks", "defenses"):
            labels = [entry.label.casefold() for entry in getattr(self, key)]
            if repeated := [label for label in labels if labels.count(label) > 1]:
                raise ValueError(f"{key}: two entries are called '{repeated[0]}'. Give each a name")
        for defense in self.defenses:
            if defense.fit_on and not defense.source:
                self.attack_named(defense.fit_on)
        for name in self.probe.test_on or ():
            self.attack_named(name, "probe.test_on")
        return self

    @model_validator(mode="after")
    def _settings_suffice(self) -> Self:
        for use in self.suppressions:
            tunes = use.tunes_threshold and not use.defense.source
            if tunes and self.tuning.method == "grid":
                raise ValueError("threshold: tune needs tuning.method: optuna; the grid is for λ")
            tried = self.tuning_exposures if tunes and use.defense.kind == "gated" else ()
            for strength in (given for given in use.strengths if isinstance(given, dict)):
                if lacking := {*use.part.exposures, *tried} - set(strength):
                    why = "" if min(lacking) in use.part.exposures else ", under which τ is tuned"
                    raise ValueError(f"strength: no value for the exposure '{min(lacking)}'{why}")
        return self

    @model_validator(mode="after")
    def _adaptive_attacks_have_an_opponent(self) -> Self:
        for attack, name in ((a, a.against) for a in self.attacks if a.against):
            defense = self.defense_named(name)
            if defense.kind not in ADAPTED_TO:
                raise ValueError(f"against: '{name}' is not of the kinds {', '.join(ADAPTED_TO)}")
            if attack.evasion and defense.kind not in ("gated", "repair"):
                raise ValueError(f"evasion: '{name}' detects nothing, so there is nothing to evade")
            if not defense.suppresses:
                continue
            self.setting_faced_by(attack)
            if attack.kind == "edpa" and not any(attack.evasion or EVASION[defense.kind]):
                raise ValueError(
                    "against: edpa attacks the visual encoder, which comes before the layer that "
                    f"'{name}' edits, so the patch would be the plain one. "
                    "Use uada, upa, tma or drift"
                )
            first = self.fitted_in_place_of(attack)
            if not defense.source and self.attack_named(defense.fit_on or first.label).against:
                raise ValueError(
                    f"against: '{name}' must first be fitted on a plain attack. Add one"
                )
        return self


def _meaning(
    defense: DefenseConfig, strength: Strength, threshold: Threshold, exposure: str
) -> str:
    """The same for settings that come to the same λ and τ."""
    value = strength.get(exposure) if isinstance(strength, dict) else strength
    if defense.kind != "gated" and not isinstance(strength, str):
        return repr(value)
    tuned_with = exposure if strength == TUNE_EACH else strength if threshold == TUNE else None
    return repr((value, threshold, tuned_with))


def _named[T: (AttackConfig, DefenseConfig)](
    entries: Sequence[T], name: str, key: str, section: str
) -> T:
    for entry in entries:
        if entry.label.casefold() == name.casefold():
            return entry
    raise ValueError(
        f"{key}: '{name}' is not the name of an entry in {section}. "
        + suggestion(name, (entry.label for entry in entries))
    )
