"""The building blocks of the schema: lenient about spelling, strict about meaning."""

import difflib
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

LONGEST_LIST = 1000


def folded(value: Any) -> Any:
    """Names of keys and choices are the same in any letter case, and with - for _."""
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def suggestion(word: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(str(word), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."


def listed(value: Any) -> Any:
    if value is None:
        raise ValueError("the key has no value. Give it one, or remove it")
    return value if isinstance(value, list | tuple | range) else [value]


def without_repeats(values: tuple) -> tuple:
    if not values:
        raise ValueError("the list is empty")
    if len(values) > LONGEST_LIST:
        raise ValueError(f"the list has {len(values)} entries, and the limit is {LONGEST_LIST}")
    return tuple(value for index, value in enumerate(values) if value not in values[:index])


def not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


type Many[T] = Annotated[tuple[T, ...], BeforeValidator(listed), AfterValidator(without_repeats)]
type Choice[T] = Annotated[T, BeforeValidator(folded)]
Number = Annotated[float, BeforeValidator(not_a_truth_value), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(not_a_truth_value)]
Index = Annotated[Integer, Field(ge=0)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=100, coerce_numbers_to_str=True)]


BENIGN, PERSISTENT = "benign", "persistent"


def exposure_name(value: Any) -> str:
    text = str(value).strip().lower()
    if text in (BENIGN, PERSISTENT):
        return text
    text = text.removesuffix(".0")  # as an array of floats gives a whole number
    if not text.isdecimal():
        raise ValueError(f"'{value}' is not benign, persistent or a whole number of intervals")
    return str(int(text)) if int(text) else BENIGN


ExposureName = Annotated[str, BeforeValidator(exposure_name)]


def shorthand_for(key: str) -> BeforeValidator:
    """Lets a bare value stand for a section with that one key."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict | Section) else {key: value}
    )


def folded_keys(mapping: dict, fold: Callable[[Any], Any] = folded) -> dict:
    result = {}
    for key, value in mapping.items():
        if fold(key) in result:
            raise ValueError(f"the key '{key}' is given twice")
        result[fold(key)] = value
    return result


class Section(BaseModel):
    """A group of config keys. It refuses an unknown key, and suggests a known one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def tidied(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A subclass's chance to change the values before pydantic checks their types."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, values: Any) -> Any:
        if values is None:  # a heading whose lines are all commented out
            return {}
        if not isinstance(values, dict):
            return values
        known = {folded(key): key for key in cls.known_keys()}
        for key in (values := folded_keys(values)):
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggestion(key, known.values())}")
        return cls.tidied({known[key]: value for key, value in values.items()})
