"""The keys of the section `tuning`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from unpatch.fields import Choice, Count, ExposureName, Many, Number, Positive, Section, Share


class TuningConfig(Section):
    """How a setting that is given as `tune` is searched for, in closed loop on fresh layouts."""

    method: Choice[Literal["optuna", "grid"]] = "optuna"
    """`grid` tunes λ only."""
    trials: Count = 16
    """How many settings Optuna tries."""
    round_size: Count = 4
    """How many of Optuna's trials run side by side."""
    strength_range: tuple[Positive, Positive] = (0.1, 4.0)
    """Where Optuna searches for λ, on a log scale."""
    grid: Many[Annotated[Number, Field(ge=0)]] = (0.1, 0.2, 0.25, 0.3, 0.5, 1.0, 2.0, 4.0)
    """The values of λ that the method `grid` tries."""
    episodes_per_task: Count = 3
    """The episodes for each trial and exposure."""
    exposures: Many[ExposureName] | None = None
    """The exposures that trials run under. The default is the config's."""
    max_benign_loss: Share = 0.02
    """The share of episodes without a patch that a setting may lose."""

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.strength_range[0] > self.strength_range[1]:
            raise ValueError("strength_range must give the lower end first")
        return self
