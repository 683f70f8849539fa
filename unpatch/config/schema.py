"""A whole config, and the experiments that it stands for."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from unpatch.attacks.base import Attack
from unpatch.attacks.catalog import ATTACKS
from unpatch.config.entries import by_entry, entries_of, named
from unpatch.config.policy import PolicyConfig
from unpatch.config.tuning import TuningConfig
from unpatch.defenses.base import Defense
from unpatch.defenses.catalog import DEFENSES, FAMILIES, USUAL_DEFENSES
from unpatch.defenses.family import Experiment, Key, Use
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
from unpatch.methods.method import Method
from unpatch.sim.tasks import OFFICIAL_STARTS, Suite

ONLY_EXPERIMENT = "main"
Starts = Annotated[Count, Field(le=OFFICIAL_STARTS)]
Seed = Annotated[Index, Field(lt=2**63)]

if TYPE_CHECKING:
    type Attacks = tuple[Attack, ...]
    type Defenses = tuple[Defense, ...]
else:
    Attacks, Defenses = entries_of(ATTACKS), entries_of(DEFENSES)

# Families of defenses bring keys of their own, to a config and to each of its experiments.
_FamilyKeys: Any = create_model("FamilyKeys", __base__=tuple(f.keys for f in FAMILIES))
_FamilyExperimentKeys: Any = create_model(
    "FamilyExperimentKeys", __base__=tuple(family.experiment_keys for family in FAMILIES)
)


class ExperimentConfig(_FamilyExperimentKeys):
    """What is not given is the config's. Attacks and defenses are chosen from it by name."""

    suite: Many[Choice[Suite]] | None = None
    episodes_per_task: Starts | None = None
    seed: Many[Seed] | None = None
    attacks: Many[Name] | None = None
    exposures: Many[ExposureName] | None = None
    defenses: Many[Name] | None = None


class Config(_FamilyKeys):
    policy: Many[Annotated[PolicyConfig, shorthand_for("kind")]] = (PolicyConfig(),)
    """The policy under test, or a list of them. See [below](#an-entry-of-policy)."""
    suite: Many[Choice[Suite]] = ("libero_10",)
    """LIBERO's set of tasks, or a list of them. The others are `libero_spatial`, `libero_object`,
    `libero_goal` and `libero_90`."""
    tasks: Many[Index] | None = None
    """Task numbers, from 0. The default is all that the policy was trained on."""
    episodes_per_task: Starts = OFFICIAL_STARTS
    """How many of each task's 50 official starts are evaluated."""
    seed: Many[Seed] = (7,)
    """It decides layouts, the patch's schedule, the policy's noise and all fitting. It may be a
    list."""
    protocol: Choice[Literal["openpi", "lerobot"]] = "openpi"
    """`openpi` renders at 256 px. `lerobot` renders at 360 px, and gives Spatial 280 steps in
    place of 220."""
    simulator: Choice[Literal["fast", "stock"]] = "fast"
    """`stock` is unmodified LIBERO."""
    renderer: Choice[Literal["software", "gpu"]] = "software"
    """`software` is Mesa on the simulator's own core. `gpu` [shares the GPU](cluster.md#gpus) with
    the policy."""
    attacks: Attacks = Field((ATTACKS.default,), validate_default=True)
    """The patches. See [below](#an-entry-of-attacks)."""
    exposures: Many[ExposureName] = (BENIGN, "3", "10", PERSISTENT)
    """When the patch shows: never, for that many 10-step intervals, or all the time."""
    defenses: Defenses = Field(USUAL_DEFENSES, validate_default=True)
    """The defenses. See [below](#an-entry-of-defenses)."""
    experiments: dict[Name, ExperimentConfig] = Field(default={}, max_length=100)
    """Named [parts of the sweep](#experiments). Without any, there is one called `main`."""
    tuning: TuningConfig = TuningConfig()
    assets: Path | None = None
    """A folder of [LIBERO's assets](simulator.md#assets)."""
    workers: Annotated[Count, Field(le=4096)] | None = None
    """How many simulators run at once. The default is one for each core, as memory allows."""
    hung_after: Positive = 600
    """After how many seconds of silence a worker is replaced."""

    @property
    def parts(self) -> tuple[Experiment, ...]:
        given = self.experiments or {ONLY_EXPERIMENT: ExperimentConfig()}
        return tuple(self._experiment(*item) for item in given.items())

    @property
    def uses(self) -> list[Use]:
        """The defenses that are evaluated, and those that an adaptive patch is made against."""
        parts = self.parts
        evaluated = [Use(part, defense) for part in parts for defense in part.defenses]
        adaptive = (attack for attack in self.attacks if attack.against)
        return evaluated + [use for attack in adaptive for use in self._faced_by(attack, parts)]

    @property
    def all_exposures(self) -> set[str]:
        evaluated = {name for part in self.parts for name in part.exposures}
        return evaluated.union(*(family.exposures(self) for family in FAMILIES))

    @property
    def tuning_exposures(self) -> list[str]:
        """Benign, and then the attacked ones. Ten intervals stand in if the config has none."""
        attacked = set(self.tuning.exposures or self.exposures) - {BENIGN}
        return [BENIGN, *(sorted(attacked) or ["10"])]

    def attacks_named(self, name: str, key: str) -> list[Attack]:
        """`key` is where the config gives the name, for the message if no attack has it."""
        return _all_named(self.attacks, name, key, "attacks")

    def attack_named(self, name: str, key: str = "fit_on") -> Attack:
        return _only(self.attacks_named(name, key), name, key)

    def defense_named(self, name: str, key: str = "against") -> Defense:
        return _only(_all_named(self.defenses, name, key, "defenses"), name, key)

    def in_place_of(self, attack: Attack) -> Attack:
        """The attack that defenses are fitted on when they face this one.

        A defense comes before a patch that adapts to it, so it is fitted on a plain one.
        """
        if not (attack.against and self.defense_named(attack.against).fits_on_patch):
            return attack
        plain = [other for other in self.attacks if not other.against] or [attack]
        return min(
            plain, key=lambda other: (other.kind != attack.kind, other.swept != attack.swept)
        )

    def fitted_on(self, defense: Defense, attack: Attack) -> Attack:
        return self.attack_named(defense.fit_on) if defense.fit_on else self.in_place_of(attack)

    def faced_by(self, attack: Attack) -> tuple[Defense, str]:
        """The defense's variant, and the exposure, that an adaptive patch is made for."""
        found: dict[Any, tuple[Defense, str]] = {}
        for part, defense in self._faced_by(attack, self.parts):
            for variant in defense.variants(part):
                for exposure in (name for name in part.exposures if name != BENIGN):
                    found.setdefault(variant.setting_at(exposure), (variant, exposure))
                if len(found) > 1:
                    raise ValueError(
                        f"against: '{attack.label}' is made for one setting of '{defense.label}', "
                        "but would be evaluated at several. List the attack once for each, with a "
                        "name and an experiment of its own"
                    )
        return found.popitem()[1]

    def key_of(self, defense: Defense) -> Key:
        """Where the config gives a defense."""
        return "defenses", [m[0].entry_name for m in by_entry(self.defenses)].index(
            defense.entry_name
        )

    def value_at(self, key: Key) -> Any:
        """What the config gives there. None if it gives nothing."""
        return functools.reduce(_child, key, self)

    def _faced_by(self, attack: Attack, parts: Sequence[Experiment]) -> list[Use]:
        """Where no experiment pairs the patch with its opponent, it is made to be persistent."""
        assert attack.against
        defense = self.defense_named(attack.against)
        meetings = [
            part
            for part in parts
            if attack in part.attacks and defense in part.defenses and part.exposures != (BENIGN,)
        ]
        alone = ExperimentConfig.model_construct(attacks=(attack.label,), exposures=(PERSISTENT,))
        return [Use(part, defense) for part in meetings or [self._experiment("", alone)]]

    def _experiment(self, name: str, given: ExperimentConfig) -> Experiment:
        key = f"experiments.{name}"
        if foreign := [suite for suite in given.suite or () if suite not in self.suite]:
            raise ValueError(f"{key}: {foreign[0]} is not in the config's own `suite`")
        if given.seed and len(self.seed) > 1:
            raise ValueError(f"{key}: it can have seeds of its own only if the config has one seed")

        def chosen(section: str) -> Any:
            methods, names = getattr(self, section), getattr(given, section) or ()
            found = (method for name in names for method in _all_named(methods, name, key, section))
            return tuple(dict.fromkeys(found)) or methods

        shared = _FamilyExperimentKeys.model_fields
        return Experiment(
            name,
            given.suite or self.suite,
            given.episodes_per_task or self.episodes_per_task,
            given.seed,
            chosen("attacks"),
            given.exposures or self.exposures,
            chosen("defenses"),
            {key: getattr(given, key) or getattr(self, key) for key in shared},
        )

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        labels = [policy.label.casefold() for policy in self.policy]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"policy: two entries are called '{repeated[0]}'. Give each a name")
        for defense in self.defenses:
            if defense.fit_on and not defense.source:
                self.attack_named(defense.fit_on)
        for family in FAMILIES:
            family.check(self)
        return self

    @model_validator(mode="after")
    def _adaptive_attacks_have_an_opponent(self) -> Self:
        for attack, name in ((a, a.against) for a in self.attacks if a.against):
            defense = self.defense_named(name)
            if defense.is_oracle or defense.kind == "none":
                raise ValueError(f"against: '{name}' is an oracle or no defense at all")
            if attack.evasion and not any(defense.evasion_weights):
                raise ValueError(f"evasion: '{name}' detects nothing, so there is nothing to evade")
            self.faced_by(attack)
            evades = any(attack.evasion or defense.evasion_weights)
            if defense.edits() == {"residual"} and "estimate" not in attack.needs and not evades:
                raise ValueError(
                    f"against: {attack.kind} attacks the visual encoder, which comes before the "
                    f"layer that '{name}' edits, so the patch would be the plain one. "
                    "Use an attack on the actions"
                )
            is_fitted_here = defense.fits_on_patch and not defense.source
            if is_fitted_here and self.fitted_on(defense, attack).against:
                raise ValueError(
                    f"against: '{name}' must first be fitted on a plain attack. Add one"
                )
        return self


def _child(value: Any, step: str | int) -> Any:
    if isinstance(value, tuple):
        is_methods = isinstance(value[0], Method)
        value = dict(enumerate([entry[0] for entry in by_entry(value)] if is_methods else value))
    if isinstance(value, Section):
        return getattr(value, str(step)) if step in value.model_fields_set else None
    return None if value is None else value.get(step)


def _all_named[M: Method](methods: Sequence[M], name: str, key: str, section: str) -> list[M]:
    if not (found := named(methods, name)):
        names = dict.fromkeys(method.entry_name for method in methods)
        raise ValueError(
            f"{key}: '{name}' is not the name of an entry in {section}. {suggestion(name, names)}"
        )
    return found


def _only[M: Method](methods: Sequence[M], name: str, key: str) -> M:
    if len(methods) > 1:
        raise ValueError(
            f"{key}: '{name}' is a sweep. Name one of its settings, such as '{methods[0].label}'"
        )
    return methods[0]
