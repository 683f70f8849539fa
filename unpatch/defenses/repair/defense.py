"""The settings of `repair`, and of the oracle that shows its ceiling."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Batch, Guard
from unpatch.fields import BENIGN, Count

if TYPE_CHECKING:
    from unpatch.artefact import Artefact
    from unpatch.attacks.placement import PlacedAttack
    from unpatch.defenses.context import Context
    from unpatch.defenses.repair.scenes import Scenes


class Repair(Defense):
    """[Finds the patch and fills it in](repair.md). It is fitted on clean frames only."""

    kind = "repair"
    detects = True
    differentiable = True
    evasion_weights = (0.1, 0.3, 1.0)  # what it has filled passes no gradient, so 0 is of no use

    rollouts_per_task: Count = 10
    frames: Path | None = None

    def make(self, context: Context, attack: PlacedAttack) -> Sequence[Artefact]:
        from unpatch.defenses.repair.stage import learnt_scenes

        return [learnt_scenes(context, self.frames, self.rollouts_per_task)]

    def guard(self, batch: Batch) -> Guard:
        from unpatch.defenses.repair.guard import Repairing

        return Repairing(self.scenes, batch, is_told=self.is_oracle)

    @functools.cached_property
    def scenes(self) -> Scenes:
        from unpatch.defenses.repair.scenes import Scenes

        return Scenes(self.fitted)

    @classmethod
    def edits(cls) -> set[str]:
        return {"pixels"}

    def stored_identity(self) -> dict[str, Any]:
        return {"method": "repair", "mode": self.kind, "strength": 1.0, "threshold": None}


class OracleMask(Repair):
    """As `repair`, but it is told where the patch is. It shows the best that filling can do."""

    kind = "oracle_mask"
    detects = False
    is_oracle = True

    def equivalent_at(self, exposure: str) -> Self | None:
        return None if exposure == BENIGN else self
