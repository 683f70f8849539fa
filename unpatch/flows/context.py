"""The whole `Context` that stages are given: a `Scope` that can also run the engine's stages."""

from pathlib import Path
from typing import Any

from unpatch.artefact import Artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.context import FrameSource, Search
from unpatch.episode import Episode
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN
from unpatch.flows.arms import exposed_starts
from unpatch.flows.attack import patch
from unpatch.flows.frames import frames_from
from unpatch.flows.other_run import opened
from unpatch.flows.scope import Scope
from unpatch.flows.tuning import study
from unpatch.kernels.search import Trial
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row


class RunContext(Scope):
    def frames(self, folder: Path | None, rollouts_per_task: int, split: Split) -> FrameSource:
        return frames_from(self, folder, rollouts_per_task, split)

    def patch(self, attack: PlacedAttack) -> Artefact:
        return patch(self, attack)

    def rollouts(
        self, split: Split, per_task: int, attack: PlacedAttack | None = None, intervals: int = 0
    ) -> list[Row]:
        exposure = str(intervals) if attack else BENIGN
        cell = self.setup.cell(split, attack=attack.label if attack else "none", exposure=exposure)
        return [
            Row(cell, number, Episode(self.loop, start, shown, records="activations"))
            for number, start, shown in exposed_starts(
                self, attack, exposure, split, per_task, None
            )
        ]

    def trials(self, search: Search, exposure: str | None) -> tuple[list[Trial], float]:
        return study(self, search).scored_at(exposure)

    def fitting(self, defense: Any, attack: PlacedAttack) -> tuple[RunContext, PlacedAttack]:
        if not defense.source:
            return self, self.attacks[self.config.fitted_on(defense, attack.entry).label]
        where = str(defense.source)
        other = self.once(
            ("from", where), lambda: RunContext(*opened(self.session, self.setup, where))
        )
        if not defense.fits_on_patch:
            return other, attack
        try:
            name = defense.fit_on or self.config.in_place_of(attack.entry).label
            return other, other.attacks[other.config.attack_named(name).label]
        except ValueError as error:
            raise UnpatchError(f"In {where}: {error}") from error
