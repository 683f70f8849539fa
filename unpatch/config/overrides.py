"""Applies a `key=value` override to a config's values."""

from pathlib import Path
from typing import Any

from unpatch.config.files import parse
from unpatch.config.schema import Config
from unpatch.config.values import FREELY_NAMED, plain
from unpatch.defenses.catalog import FAMILIES
from unpatch.errors import UnpatchError
from unpatch.fields import Section, folded
from unpatch.methods.method import Method

_SECTIONS_WITH_SHORTHAND = ("policy", "attacks", "defenses")
# After these, a number is a key and not the place of an entry in a list.
_NUMBERS_AS_KEYS = ("experiments", *(key for family in FAMILIES for key in family.numbered_keys))


def overridden(values: dict[str, Any], override: str) -> dict[str, Any]:
    path, equals, text = override.partition("=")
    names = [name.strip() for name in path.split(".")]
    if not equals or not all(names):
        raise UnpatchError(
            f"'{override}' is not an override. Write key=value, as in sae.steps=500."
        )
    given = parse(text, f"The override '{override}'")
    value = plain(given, Path.cwd(), names[0] if folded(names[0]) in FREELY_NAMED else names[-1])

    def changed(node: Any, default: Any, key: str, names: list[str]) -> Any:
        """`node`, which is the value of `key`, with the new value at `names` within it."""
        if not names:
            return value
        name, *rest = names
        if name.isdecimal() and key not in _NUMBERS_AS_KEYS and not isinstance(node, list):
            node = _entries(default) if node is None else [node]  # a bare value stands for a list
        if isinstance(node, list):
            numbered = name.isdecimal() and int(name) < len(node)
            takes_name = not name.isdecimal() or key in _NUMBERS_AS_KEYS
            if not (numbered or (len(node) == 1 and takes_name)):
                raise UnpatchError(_not_in_list(override, key, len(node)))
            at = int(name) if numbered else 0
            entry = changed(node[at], None, key, rest if numbered else names)
            return [*node[:at], entry, *node[at + 1 :]]
        if not isinstance(node, dict):
            node = {"kind": node} if node and key in _SECTIONS_WITH_SHORTHAND else {}
        slot = next((written for written in node if folded(str(written)) == folded(name)), name)
        inner = getattr(default, folded(name), None)
        return node | {slot: changed(node.get(slot), inner, folded(name), rest)}

    return changed(values, Config(), "", names)


def _entries(default: Any) -> list[Any]:
    entries = (
        [e.kind if isinstance(e, Method) else e for e in default]
        if isinstance(default, tuple)
        else ()
    )
    return [e.model_dump(exclude_unset=True) if isinstance(e, Section) else e for e in entries]


def _not_in_list(override: str, key: str, length: int) -> str:
    if not length:
        return f"The override '{override}' names an entry, but the config has no list `{key}`."
    numbers = "0" if length == 1 else f"from 0 to {length - 1}"
    return (
        f"The override '{override}' reaches into the list `{key}`. "
        f"Put an entry's number, {numbers}, after '{key}'."
    )
