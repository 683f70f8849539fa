"""A whole config, and the experiments that it stands for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from unpatch.config.attack import AttackConfig
from unpatch.config.defense import (
    ADAPTED_TO,
    TUNE,
    DefenseConfig,
    FalsePositiveRate,
    Strength,
    Strengths,
    Threshold,
    Thresholds,
)
from unpatch.config.fields import (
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
from unpatch.config.policy import PolicyConfig
from unpatch.config.stages import FeatureConfig, ProbeConfig, SaeConfig, TuningConfig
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

    def settings_of(self, defense: DefenseConfig) -> list[tuple[Strength, Threshold]]:
        strengths = defense.strength or self.strength
        return [(s, t) for s in strengths for t in defense.threshold or self.threshold]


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
    experiments: dict[Name, ExperimentConfig] = Field({}, max_length=100)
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
    def suppresses(self) -> bool:
        faced = (self.defense_named(a.against) for a in self.attacks if a.against)
        used = (defense for part in self.parts for defense in part.defenses)
        return any(defense.suppresses for defense in (*used, *faced))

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
    def _adaptive_attacks_have_an_opponent(self) -> Self:
        for attack, name in ((a, a.against) for a in self.attacks if a.against):
            defense = self.defense_named(name)
            if defense.kind not in ADAPTED_TO:
                raise ValueError(f"against: '{name}' is not of the kinds {', '.join(ADAPTED_TO)}")
            if attack.evasion and defense.kind not in ("gated", "repair"):
                raise ValueError(f"evasion: '{name}' detects nothing, so there is nothing to evade")
            if not defense.suppresses:
                continue
            strengths = defense.strength or self.strength
            if len(strengths) > 1 or len(defense.threshold or self.threshold) > 1:
                raise ValueError(f"against: '{name}' must have one strength and one threshold")
            if isinstance(strengths[0], dict) and PERSISTENT not in strengths[0]:
                raise ValueError(f"against: '{name}' has no strength for a persistent patch")
            first = self.fitted_in_place_of(attack)
            if not defense.source and self.attack_named(defense.fit_on or first.label).against:
                raise ValueError(
                    f"against: '{name}' must first be fitted on a plain attack. Add one"
                )
        return self

    @model_validator(mode="after")
    def _settings_suffice(self) -> Self:
        for part in self.parts:
            for defense in (defense for defense in part.defenses if defense.suppresses):
                tunes = TUNE in (defense.threshold or part.threshold)
                if tunes and self.tuning.method == "grid":
                    raise ValueError(
                        "threshold: tune needs tuning.method: optuna; the grid is for λ"
                    )
                needed = {*part.exposures, *(self.tuning_exposures if tunes else ())}
                for strength in defense.strength or part.strength:
                    if isinstance(strength, dict) and (lacking := needed - set(strength)):
                        raise ValueError(f"strength: no value for the exposure '{min(lacking)}'")
        return self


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
