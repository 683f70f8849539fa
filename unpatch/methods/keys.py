"""Reads what kind of value a config key takes from its type annotation."""

from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin


def is_numeric(annotation: Any) -> bool:
    """Whether the key takes one number, so that a list of numbers can only mean a sweep."""
    kinds = {kind if isinstance(kind, type) else type(kind) for kind in _alternatives(annotation)}
    return bool(kinds - {NoneType}) and kinds <= {int, float, NoneType}


def is_path(annotation: Any) -> bool:
    return Path in _alternatives(annotation)


def takes_text(annotation: Any) -> bool:
    return str in _alternatives(annotation)


def takes_none(annotation: Any) -> bool:
    return not {NoneType, None, Any}.isdisjoint(_alternatives(annotation))


def choices(annotation: Any) -> list[str]:
    """The words that a key of a `Literal` type allows."""
    return [word for word in _alternatives(annotation) if isinstance(word, str)]


def _alternatives(annotation: Any) -> list[Any]:
    """The types of a union and the values of a `Literal`, without aliases and constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _alternatives(annotation.__value__)
    if isinstance(origin, TypeAliasType) and get_origin(origin.__value__) is Annotated:
        is_just_the_argument = get_args(origin.__value__)[0] in origin.__type_params__
        return _alternatives(arguments[0]) if is_just_the_argument else [origin]
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin is Union:
        return [found for argument in arguments for found in _alternatives(argument)]
    return list(arguments) if origin is Literal else [origin or annotation]
