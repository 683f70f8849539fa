"""Finds the keys that a config gives and that none of its cells would read.

`attacks`, `defenses` and `suite` are lists to choose from, so an entry may go unused.
"""

from collections.abc import Iterator
from typing import Any

from unpatch.config.defense import THE_PAPERS
from unpatch.config.schema import Config, Suppression
from unpatch.fields import BENIGN

type Key = tuple[str | int, ...]  # the way to it, as ("defenses", 1, "threshold")

_UNREAD = {
    "strength": "no gated, always or oracle defense takes its λ from there",
    "threshold": "no gated defense takes its τ from there, and no tuning does",
}
_GRID_KEYS, _OPTUNA_KEYS = {"grid"}, {"trials", "round_size", "strength_range"}


def idle_keys(config: Config) -> dict[Key, str]:
    """Each with the reason. A top-level key may spell out its default, as the starter's do."""
    uses, defaults = config.suppressions, Config()
    idle = [*_settings(config, uses), *_defenses(config, uses), *_stages(config, uses)]
    return {
        key: why
        for key, why in reversed(idle)
        if (value := value_at(config, key)) is not None
        and (len(key) > 1 or value != getattr(defaults, str(key[0])))
    }


def value_at(config: Config, key: Key) -> Any:
    """None, unless it was given."""
    value: Any = config
    for step in key:
        if isinstance(value, tuple):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            value = value.get(step)
        elif value is not None:
            value = getattr(value, str(step)) if step in value.model_fields_set else None
    return value


def _tunes(use: Suppression) -> bool:
    return use.tunes_strength or use.tunes_threshold


def _settings(config: Config, uses: list[Suppression]) -> Iterator[tuple[Key, str]]:
    """A defense's own value comes before its experiment's, and that before the config's."""
    for name, why in _UNREAD.items():
        read = set()
        for use in uses:
            if name == "strength" or use.needs_probe:
                own = ("defenses", config.defenses.index(use.defense), name)
                keys: list[Key] = [own, ("experiments", use.part.name, name)]
                read.add(next((key for key in keys if value_at(config, key)), (name,)))
        keys = [(name,), *(("experiments", part, name) for part in config.experiments)]
        keys += [("defenses", config.defenses.index(use.defense), name) for use in uses]
        yield from ((key, why) for key in keys if key not in read)

    tuned_here = any(_tunes(use) and not use.defense.source for use in uses)
    tuned_under = ["exposures"] if tuned_here and not config.tuning.exposures else []
    for name in ("episodes_per_task", "exposures"):
        own_values = [getattr(part, name) for part in config.experiments.values()]
        if own_values and all(own_values) and name not in tuned_under:
            yield (name,), "every experiment has its own"


def _defenses(config: Config, uses: list[Suppression]) -> Iterator[tuple[Key, str]]:
    for number, defense in enumerate(config.defenses):
        if defense.frames:
            yield ("defenses", number, "rollouts_per_task"), "`frames` takes the rollouts' place"
        if defense.tuned_for == "best":
            own = [use for use in uses if use.defense == defense]
            if defense.gated_twin == THE_PAPERS:
                yield ("defenses", number, "tuned_for"), "it suppresses the best feature already"
            elif own and not any(map(_tunes, own)):
                yield ("defenses", number, "tuned_for"), "its λ and τ are given, not tuned"


def _stages(config: Config, uses: list[Suppression]) -> Iterator[tuple[Key, str]]:
    """Of two reasons for one key, the first is the one to tell."""
    here = [use for use in uses if not use.defense.source]
    tuned = [use for use in here if _tunes(use)]
    features = [use.defense for use in here] + [use.defense.tuned_as for use in tuned]

    def idle(section: str, why: str, names: Any = None) -> Iterator[tuple[Key, str]]:
        names = names or type(getattr(config, section)).model_fields
        return (((section, name), why) for name in names)

    if not here:
        why = "no gated, always or oracle defense is fitted in this run"
        for section in ("sae", "feature", "probe", "tuning"):
            yield from idle(section, why)
    if all(defense.feature == "mean_difference" for defense in features):
        yield from idle("sae", "a difference of means needs no SAE")
    if not any(use.defense.kind == "gated" and use.part.name for use in here):
        yield from idle("probe", "no gated defense is evaluated", ("by_layer", "test_on"))
    if not any(use.needs_probe for use in here):
        names = ("pairs_per_task", "intervals", "c")
        yield from idle("probe", "no defense is gated or tuned, so no probe is fitted", names)
    if not tuned:
        yield from idle("tuning", "neither λ nor τ is tuned")
    method = config.tuning.method
    others = _OPTUNA_KEYS if method == "grid" else _GRID_KEYS
    yield from idle("tuning", f"tuning.method is {method}", others)
    if not any(use.tunes_strength for use in here):
        yield from idle("tuning", "λ is given, and only τ is tuned", ["strength_range"])
    if config.tuning.exposures == (BENIGN,):
        yield from idle("tuning", "trials need an exposure with a patch", ["exposures"])
