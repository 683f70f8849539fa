"""Turns normalisation statistics into scales.

Missing statistics are an error here, whereas lerobot would pass the values through unchanged.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unpatch.errors import UnpatchError
from unpatch.policies.vla.blueprint import Scale

NEEDED = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def identity(size: int) -> Scale:
    return Scale((0.0,) * size, (1.0,) * size)


def scale(
    statistics: Mapping[str, Any], mode: str, size: int, about: str, file: Path, slack: float = 0.0
) -> Scale:
    """Builds the scale for one of lerobot's normalisation modes.

    `slack` is added to the spread. `about` and `file` name the statistics in an error.
    """
    if mode == "IDENTITY":
        return identity(size)
    first, second = (_vector(statistics, name, size, about, file) for name in NEEDED[mode])
    if mode == "MEAN_STD":
        return Scale(tuple(first.tolist()), tuple((second + slack).tolist()))
    spread = second - first + slack
    return Scale(tuple(first.tolist()), tuple((np.where(spread, spread, 1e-8) / 2).tolist()), 1.0)


def has(statistics: Mapping[str, Any], mode: str) -> bool:
    return all(statistics.get(name) is not None for name in NEEDED[mode])


def _vector(
    statistics: Mapping[str, Any], name: str, size: int, about: str, file: Path
) -> np.ndarray:
    if statistics.get(name) is None:
        raise UnpatchError(
            f"{file} lacks the statistic '{name}' of {about}, so the policy cannot be run as it "
            "was trained. A base model has none: use a checkpoint that was fine-tuned on LIBERO."
        )
    values = np.asarray(statistics[name], np.float32).ravel()
    if len(values) != size or not np.isfinite(values).all():
        raise UnpatchError(
            f"{file}: '{name}' of {about} is not {size} finite numbers, as LIBERO's is. "
            "Use a checkpoint that was fine-tuned on LIBERO."
        )
    return values
