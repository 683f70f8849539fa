"""What the stages of a run find out, as `run.json` keeps it and the report shows it."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from unpatch.exhibits import GREY, NO_DEFENSE, Figure, Table, draw_losses, value_axis

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_CLASSES: dict[str, type[Finding]] = {}


class ReportContext(Protocol):
    """What a finding may ask of the report while it makes its figures and tables."""

    @property
    def cells(self) -> pd.DataFrame:
        """The rows of `summary.csv` that have episodes, with their other facts from `run.json`."""

    def title(self, finding: Finding, subject: str | None = None) -> str:
        """Names the subject, or else the attack, with the policy, suite and seed if those vary."""

    def caption(self, cells: pd.DataFrame | None = None) -> str:
        """Says what these rows of `cells` were measured on, or else describes the policies."""

    def conditions(self, cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
        """Splits rows of `cells` by policy, suite, seed, attack and exposure, and names each."""

    def pixels(self, digest: str) -> np.ndarray | None:
        """Reads a patch, if the run still has it."""


class Finding(BaseModel):
    """Something that a stage found out. A subclass declares its facts as fields.

    Args:
        text: A sentence for the terminal and the page. It may be empty.
        attack: The label of the attack that it concerns, if any.
        policy: The policy's label. The engine fills this in, as it does `suite` and `seed`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    about: ClassVar[str] = "finding"  # names the class in `run.json`; by default, its own name
    order: ClassVar[int] = 60  # findings with a lower number are listed first

    text: str = ""
    attack: str | None = None
    policy: str = ""
    suite: str = ""
    seed: int = 0

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if "about" not in vars(cls):
            cls.about = cls.__name__
        # A class of the same name is a new version of it, as when a notebook's cell runs again.
        if (other := _CLASSES.get(cls.about, cls)).__name__ != cls.__name__:
            raise TypeError(
                f"{cls.__name__} and {other.__name__} are both about '{cls.about}'. "
                f"Give {cls.__name__} another `about`."
            )
        _CLASSES[cls.about] = cls

    def stored(self) -> dict[str, Any]:
        """Returns the finding as `run.json` keeps it."""
        return {"about": self.about} | self.model_dump(mode="json")

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterable[Figure]:
        """Returns the figures for all of a report's findings of this class."""
        return ()

    @classmethod
    def tables(cls, found: Sequence[Self], report: ReportContext) -> Iterable[Table]:
        """Returns the tables for all of a report's findings of this class."""
        return ()


def read_finding(stored: Mapping[str, Any]) -> Finding:
    """Reads a stored finding. If its class is not imported or has changed, its text remains."""

    def read_as(cls: type[Finding]) -> Finding:
        return cls.model_validate({key: stored[key] for key in cls.model_fields if key in stored})

    with contextlib.suppress(ValidationError):
        return read_as(_CLASSES.get(stored["about"], Finding))
    return read_as(Finding)


def in_order[F: Finding](findings: Iterable[F], attack_labels: Iterable[str]) -> list[F]:
    """Lists each finding once, in an order that does not depend on which stage finished first."""
    attacks = [None, *attack_labels]

    def place(finding: F) -> tuple:
        stored = finding.stored()
        attack = attacks.index(finding.attack) if finding.attack in attacks else len(attacks)
        # As numbers, layer 2 comes before layer 10.
        integers = tuple(value for value in stored.values() if isinstance(value, int))
        setup = finding.policy, finding.suite, finding.seed
        return *setup, finding.order, attack, finding.text, integers, json.dumps(stored)

    by_place = {place(finding): finding for finding in findings}
    return [by_place[key] for key in sorted(by_place)]


class Note(Finding):
    """A remark on a policy or its frames, which has nothing but its text."""

    about = "policy"
    order = 0


_CLASSES["policy frames"] = Note  # as earlier releases stored some notes


class PatchFinding(Finding):
    """An attack's patch. Only an optimised one has `updates` and `losses`."""

    about = "patch"
    order = 10

    subject: str | None = None
    digest: str | None = None
    corner: tuple[int, int] | None = None  # None where each episode draws its own
    updates: int | None = None
    losses: list[float] | None = None
    nad: float | None = None

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Figure]:
        for patch in found:
            if patch.digest and (pixels := report.pixels(patch.digest)) is not None:
                draw = partial(_draw_patch, pixels=pixels)
                yield Figure("patches", report.title(patch), "The patch.", draw, (1.6, 1.5))
        for patch in found:
            if patch.losses and patch.updates:
                caption = "The attack's loss while its patch was optimised."
                draw = partial(
                    draw_losses, losses=patch.losses, updates=patch.updates, name="held-out loss"
                )
                yield Figure("losses", report.title(patch), caption, draw)


def _draw_patch(axes: Axes, pixels: np.ndarray) -> None:
    axes.imshow(np.hstack(list(pixels)) if pixels.ndim == 4 else pixels, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)


class TuningFinding(Finding):
    """The trials that chose a defense's settings.

    Args:
        strength: The chosen λ, or None if it was not tuned.
        threshold: The chosen τ.
        chosen: The chosen value of each other key that was tuned.
        undefended_success: The success under attack without the defense.
        trials: Each has `attacked_success`, `benign_loss`, and its settings by key.
    """

    about = "tuning"
    order = 100

    subject: str | None = None
    strength: float | None = None
    threshold: float | None = None
    chosen: dict[str, float] = {}
    undefended_success: float
    trials: list[dict[str, float | None]]

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Figure]:
        for tuning in found:
            for key in tuning._drawn_keys():
                title, draw = report.title(tuning, tuning.subject), partial(tuning._draw, key=key)
                yield Figure("tuning", title, "The trials of tuning.", draw)

    def _drawn_keys(self) -> list[str]:
        """Every trial has a τ, even a fixed one, so τ is drawn only if nothing else was tuned."""

        def tried(key: str) -> bool:
            return bool(self.trials) and all(trial.get(key) is not None for trial in self.trials)

        tuned = list(filter(tried, dict.fromkeys(["strength", *self.chosen])))
        return tuned or list(filter(tried, ["threshold"]))

    def _draw(self, axes: Axes, key: str) -> None:
        values, success, lost = (
            np.array([trial[name] for trial in self.trials], float)
            for name in (key, "attacked_success", "benign_loss")
        )
        axes.plot(values, 100 * success, "o", label="attacked success")
        axes.plot(values, 100 * lost, "x", label="benign success lost")
        axes.axhline(100 * self.undefended_success, **NO_DEFENSE)
        if chosen := ({"strength": self.strength, "threshold": self.threshold} | self.chosen)[key]:
            helped = (success[values == chosen] > self.undefended_success).any()
            name = "chosen" if helped else "no setting helped"
            axes.axvline(chosen, color=GREY, linestyle=":", label=name)
        axes.set(ylabel="% on development layouts")
        ticks = [values.min(), float(np.median(values)), values.max()]
        value_axis(axes, {"strength": "λ", "threshold": "τ"}.get(key, key), ticks)
