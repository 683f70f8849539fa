"""Looks things up by name, and refuses a name that is unknown or ambiguous with the choices."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from unpatch.errors import UnpatchError

MOST_LISTED = 40


class UnknownNameError(UnpatchError, KeyError):
    """A run has nothing by this name. It is also a KeyError, as a mapping's users expect."""

    __str__ = UnpatchError.__str__  # KeyError would put the message in quotes


def unknown(noun: str, name: Any, choices: Iterable[Any], remark: str = "") -> UnknownNameError:
    """Returns the error for a name that is not among the choices."""
    offer = f"It has: {names}." if (names := listed(choices)) else "It has none."
    return UnknownNameError(f"The run has no {noun} {name!r}. {offer} {remark}".strip())


def listed(choices: Iterable[Any]) -> str:
    names = [repr(choice) for choice in choices]
    return ", ".join(names[:MOST_LISTED] + ["…"] * (len(names) > MOST_LISTED))


class Named[Name: Hashable, Value](Mapping[Name, Value]):
    """A mapping that reads each value from the run folder when it is asked for.

    Args:
        noun: What the values are called in messages.
        readers: For each name, a function that reads its value.
        remark: What to add to the message for an unknown name.
    """

    def __init__(
        self, noun: str, readers: Mapping[Name, Callable[[], Value]], remark: str = ""
    ) -> None:
        self._noun, self._readers, self._remark = noun, readers, remark

    def __getitem__(self, name: Name) -> Value:
        if name not in self._readers:
            raise unknown(self._noun, name, self, self._remark)
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[Name]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<{self._noun} by name: {listed(self) or 'none'}>"

    def _ipython_key_completions_(self) -> list[Name]:
        return list(self)


def by_name(entries: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Indexes artefacts of one kind. Those that share a name get the start of their key added."""
    entries = sorted(entries, key=lambda entry: (entry["name"], entry["key"]))
    counts = Counter(entry["name"] for entry in entries)
    return {
        entry["name"] + f" ({entry['key'][:8]})" * (counts[entry["name"]] > 1): entry
        for entry in entries
    }
