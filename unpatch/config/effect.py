"""Finds the keys that a config gives and that none of its cells would read.

`attacks`, `defenses` and `suite` are lists to choose from, so an entry may go unused.
"""

from collections.abc import Iterator

from unpatch.config.schema import Config
from unpatch.defenses.catalog import FAMILIES
from unpatch.defenses.family import Key


def idle_keys(config: Config) -> dict[Key, str]:
    """Each such key with the reason. A top-level key may spell out its default."""
    defaults = Config()
    idle = [found for family in FAMILIES for found in family.idle_keys(config)]
    return {
        key: why
        for key, why in reversed([*idle, *_general(config, dict(idle))])
        if (value := config.value_at(key)) is not None
        and (len(key) > 1 or value != getattr(defaults, str(key[0])))
    }


def _general(config: Config, idle: dict[Key, str]) -> Iterator[tuple[Key, str]]:
    is_tuned = ("tuning", "method") not in idle
    tuned_under = ["exposures"] if is_tuned and not config.tuning.exposures else []
    for name in ("episodes_per_task", "exposures"):
        given = [getattr(part, name) for part in config.experiments.values()]
        if given and all(given) and name not in tuned_under:
            yield (name,), "every experiment has its own"
    for defense in (defense for defense in config.defenses if defense.frames):
        yield (*config.key_of(defense), "rollouts_per_task"), "`frames` takes the rollouts' place"
