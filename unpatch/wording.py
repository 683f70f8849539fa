"""Puts numbers into words, in the same way for the terminal, the page and LaTeX."""

import math
from collections import Counter
from collections.abc import Iterable

MISSING = "–"


def percent(share: float | None, digits: int = 1) -> str:
    """Writes a share from 0 to 1 in percent, without the sign."""
    if share is None or math.isnan(share):
        return MISSING
    return f"{100 * share:.{digits}f}".replace("-", "−")


def some_percent(share: float | None) -> str:
    """Is like `percent`, but never gives 0.0 for a share above zero."""
    return "<0.1" if share is not None and 0 < share < 0.001 else percent(share)


def interval(low: float, high: float, digits: int = 0, between: str = "–") -> str:
    """Writes an interval in percent, rounded outwards so that it covers no less than it did."""
    scale = 100 * 10**digits
    ends = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return between.join(percent(end / scale, digits) for end in ends)


def numbers(values: Iterable[float]) -> dict[float, str]:
    """Writes each value with three digits, or as many more as tell it from the others and 1."""
    rivals = {1.0, *values}
    texts: dict[float, str] = {}
    for digits in range(17, 2, -1):  # 17 digits tell any two floats apart
        rounded = {value: f"{value:.{digits}g}" for value in rivals}
        uses = Counter(rounded.values())
        texts |= {value: text for value, text in rounded.items() if uses[text] == 1}
    return texts


def number(value: float | None) -> str:
    """Writes a value with three digits, or as many more as tell it from 1."""
    return MISSING if value is None or math.isnan(value) else numbers([value])[value]


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.2g}"
