"""Checks the top-level keys of Detect and Suppress against the rest of a config."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from unpatch.defenses.family import Design, Family, Key, Use
from unpatch.defenses.suppress.settings import (
    TUNE,
    TUNE_EACH,
    ExperimentKeys,
    FeatureChoice,
    SharedKeys,
    Sites,
)
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN
from unpatch.policies.spec import PolicySpec

_UNREAD = {
    "strength": "no gated, always or oracle defense takes its λ from there",
    "threshold": "no gated defense takes its τ from there, and no tuning does",
}
_GRID_KEYS, _OPTUNA_KEYS = {"grid"}, {"trials", "round_size", "strength_range"}


class SuppressionFamily(Family):
    keys, experiment_keys = SharedKeys, ExperimentKeys
    numbered_keys = ("strength",)  # `strength.10` is the λ of an exposure

    def check(self, config: Design) -> None:
        for name in config.probe.test_on or ():
            config.attacks_named(name, "probe.test_on")
        for part, defense in self.uses(config):
            tunes = defense.tunes_threshold(part) and not defense.source
            if tunes and config.tuning.method == "grid":
                raise ValueError("threshold: tune needs tuning.method: optuna; the grid is for λ")
            tried = config.tuning_exposures if tunes and defense.uses_probe else ()
            for strength in (given for given in defense.strengths(part) if isinstance(given, dict)):
                if lacking := {*part.exposures, *tried} - set(strength):
                    why = "" if min(lacking) in part.exposures else ", under which τ is tuned"
                    raise ValueError(f"strength: no value for the exposure '{min(lacking)}'{why}")

    def check_policy(self, config: Design, label: str, policy: PolicySpec) -> None:
        if not (uses := self.uses(config)):
            return
        probe, saes, k = Sites.of(config, policy)
        if max((probe, *saes)) >= policy.editable_layers:
            raise UnpatchError(
                f"probe.layer and sae.layers must be from 0 to {policy.editable_layers - 1}: "
                f"no later layer of {label} reaches its actions."
            )
        if saes[0] < probe:
            raise UnpatchError(
                f"sae.layers: layer {saes[0]} comes before the probe's layer, {probe}, "
                "so the gate would open too late."
            )
        if k > (width := policy.width):
            raise UnpatchError(f"sae.k: {k} is more than the {width} features of {label}'s SAEs.")
        if (most := max(use.defense.features for use in uses)) > width:
            raise UnpatchError(f"features: {most} is more than the {width} of {label}'s SAEs.")

    def exposures(self, config: Design) -> Sequence[str]:
        return config.tuning_exposures if self.uses(config) else ()

    def intervals(self, config: Design) -> dict[str, int]:
        counts = {"feature.intervals": config.feature.intervals}
        return counts | {"probe.intervals": config.probe.intervals} if self.uses(config) else {}

    def episodes_per_task(self, config: Design) -> dict[str, int]:
        fitted = [
            (use, config.fitted_on(use.defense, attack).label)
            for use in self.uses(config)
            if not use.defense.source
            for attack in use.part.attacks
        ]
        probed = {attack for use, attack in fitted if use.defense.needs_probe(use.part)}
        return {
            "collecting for SAEs": config.sae.rollouts_per_task,
            "choosing features": config.feature.rollouts_per_task * len({a for _, a in fitted}),
            "fitting probes": config.probe.pairs_per_task * (1 + len(probed)),
            "tuning": _tuning_episodes(config, fitted),
        }

    def idle_keys(self, config: Design) -> Iterator[tuple[Key, str]]:
        uses = self.uses(config)
        yield from _idle_settings(config, uses)
        for defense in (defense for defense in config.defenses if defense.family is self):
            key = (*config.key_of(defense), "tuned_for")
            parts = [use.part for use in uses if use.defense == defense]
            is_alone = "features" not in defense.swept
            if defense.tuned_for == "best" and defense.choice == FeatureChoice() and is_alone:
                yield key, "it suppresses the best feature already"
            elif defense.tuned_for == "best" and parts and not any(map(defense.tunes, parts)):
                yield key, "its λ and τ are given, not tuned"
        yield from _idle_stages(config, [use for use in uses if not use.defense.source])


def _tuning_episodes(config: Design, fitted: Sequence[tuple[Use, str]]) -> int:
    """The episodes for each task. Each attack, feature and given λ or τ has a search of its own."""
    searches: defaultdict[tuple, set[str]] = defaultdict(set)  # the exposures of each
    for (part, defense), attack in fitted:
        for strength, threshold in (variant.setting for variant in defense.variants(part)):
            tuned = isinstance(strength, str)
            if tuned or (defense.uses_probe and threshold == TUNE):
                given = None if tuned else repr(strength)
                exposures = searches[attack, defense.tuned_choice, given, threshold]
                exposures.update(config.tuning_exposures)
                exposures.update(part.exposures if strength == TUNE_EACH else ())
    tuning = config.tuning
    trials = len(tuning.grid) if tuning.method == "grid" else tuning.trials
    return tuning.episodes_per_task * trials * sum(map(len, searches.values()))


def _idle_settings(config: Design, uses: list[Use]) -> Iterator[tuple[Key, str]]:
    """A defense's own λ or τ hides its experiment's, and that one hides the config's."""
    for name, why in _UNREAD.items():
        read = set()
        for part, defense in uses:
            if name == "strength" or defense.needs_probe(part):
                keys: list[Key] = [
                    (*config.key_of(defense), name),
                    ("experiments", part.name, name),
                ]
                read.add(next((key for key in keys if config.value_at(key)), (name,)))
        keys = [(name,), *(("experiments", part, name) for part in config.experiments)]
        keys += [(*config.key_of(use.defense), name) for use in uses]
        yield from ((key, why) for key in keys if key not in read)


def _idle_stages(config: Design, uses: list[Use]) -> Iterator[tuple[Key, str]]:
    """`uses` are those that are fitted in this run. A key's first reason is the one to tell."""
    tuned = [defense for part, defense in uses if defense.tunes(part)]
    choices = [use.defense.choice for use in uses] + [defense.tuned_choice for defense in tuned]

    def idle(section: str, why: str, names: Iterable[str] = ()) -> Iterator[tuple[Key, str]]:
        names = names or type(getattr(config, section)).model_fields
        return (((section, name), why) for name in names)

    if not uses:
        why = "no gated, always or oracle defense is fitted in this run"
        for section in ("sae", "feature", "probe", "tuning"):
            yield from idle(section, why)
    if all(choice.feature == "mean_difference" for choice in choices):
        yield from idle("sae", "a difference of means needs no SAE")
    if not any(defense.uses_probe and part.name for part, defense in uses):
        yield from idle("probe", "no gated defense is evaluated", ("by_layer", "test_on"))
    if not any(defense.needs_probe(part) for part, defense in uses):
        names = ("pairs_per_task", "intervals", "c")
        yield from idle("probe", "no defense is gated or tuned, so no probe is fitted", names)
    if not tuned:
        yield from idle("tuning", "neither λ nor τ is tuned")
    method = config.tuning.method
    others = _OPTUNA_KEYS if method == "grid" else _GRID_KEYS
    yield from idle("tuning", f"tuning.method is {method}", others)
    if not any(defense.tunes_strength(part) for part, defense in uses):
        yield from idle("tuning", "λ is given, and only τ is tuned", ["strength_range"])
    if config.tuning.exposures == (BENIGN,):
        yield from idle("tuning", "trials need an exposure with a patch", ["exposures"])
