"""The settings of the stages of Detect and Suppress. Defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from unpatch.config.defense import Lambda
from unpatch.fields import (
    Choice,
    Count,
    ExposureName,
    Index,
    Many,
    Name,
    Positive,
    Section,
    Share,
)


class SaeConfig(Section):
    layers: Many[Index] | None = None
    k: Count | None = None
    steps: Count = 6677
    batch: Count = 4096
    learning_rate: Positive = 1e-4
    rollouts_per_task: Count = 20


class FeatureConfig(Section):
    rollouts_per_task: Count = 1
    intervals: Count = 10


class ProbeConfig(Section):
    layer: Index | None = None
    pairs_per_task: Annotated[Count, Field(ge=3)] = 10
    intervals: Count = 3
    c: Many[Positive] = (0.01, 0.1, 1.0, 10.0, 100.0)
    by_layer: bool = False
    test_on: Many[Name] | None = None


class TuningConfig(Section):
    method: Choice[Literal["optuna", "grid"]] = "optuna"
    trials: Count = 16
    round_size: Count = 4
    strength_range: tuple[Positive, Positive] = (0.1, 4.0)
    grid: Many[Lambda] = (0.1, 0.2, 0.25, 0.3, 0.5, 1.0, 2.0, 4.0)
    episodes_per_task: Count = 3
    exposures: Many[ExposureName] | None = None
    max_benign_loss: Share = 0.02

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.strength_range[0] > self.strength_range[1]:
            raise ValueError("strength_range must give the lower end first")
        return self
