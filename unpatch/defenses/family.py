"""Defenses that share top-level config keys, and what they are shown of a config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unpatch.attacks.base import Attack
from unpatch.fields import Section
from unpatch.policies.spec import PolicySpec

type Key = tuple[str | int, ...]  # the way to a config key, such as ("defenses", 1, "threshold")


class Experiment(NamedTuple):
    """An entry of `experiments`, with the config's values for all that it does not give."""

    name: str
    suites: tuple[str, ...]
    episodes_per_task: int
    seeds: tuple[int, ...] | None  # of evaluation alone. None means the seed that fitting used
    attacks: tuple[Attack, ...]
    exposures: tuple[str, ...]
    defenses: tuple[Any, ...]
    shared: Mapping[str, Any]  # the value of each of the families' `experiment_keys`


class Use(NamedTuple):
    """A defense in one experiment."""

    part: Experiment
    defense: Any


class Design(Protocol):
    """A checked config. It also has each of its top-level keys as an attribute."""

    @property
    def uses(self) -> list[Use]:
        """The defenses that are evaluated, and those that an adaptive patch is made against."""

    @property
    def tuning_exposures(self) -> list[str]: ...

    def attacks_named(self, name: str, key: str) -> list[Attack]: ...

    def fitted_on(self, defense: Any, attack: Attack) -> Attack: ...

    def key_of(self, defense: Any) -> Key: ...

    def value_at(self, key: Key) -> Any: ...

    def __getattr__(self, key: str) -> Any: ...


class Family:
    """Several defenses that share stages, and so share keys at the top level of a config.

    Only the family can tell whether such keys fit together, so the config asks it.
    """

    keys: type[Section]
    experiment_keys: type[Section]  # those of `keys` that an experiment may set for itself
    numbered_keys: tuple[str, ...] = ()  # those whose value may be a mapping from numbers

    def uses(self, config: Design) -> list[Use]:
        return [use for use in config.uses if use.defense.family is self]

    def check(self, config: Design) -> None:
        """Raises `ValueError` if the keys contradict each other."""

    def check_policy(self, config: Design, label: str, policy: PolicySpec) -> None:
        """Raises `UnpatchError` if the keys do not fit the policy."""

    def idle_keys(self, config: Design) -> Iterator[tuple[Key, str]]:
        """Yields each key that nothing would read if it were given, with the reason."""
        yield from ()

    def exposures(self, config: Design) -> Sequence[str]:
        """The exposures that its stages run under, besides those of evaluation."""
        return ()

    def intervals(self, config: Design) -> dict[str, int]:
        """How many intervals the patch shows for in its stages, by the key that says so."""
        return {}

    def episodes_per_task(self, config: Design) -> dict[str, int]:
        """How many episodes each of its stages runs, so that a huge run is refused at once."""
        return {}
