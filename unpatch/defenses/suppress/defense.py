"""The three defenses of Detect and Suppress, which differ in what opens the gate."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Batch, Guard
from unpatch.defenses.suppress.checks import SuppressionFamily
from unpatch.defenses.suppress.settings import SuppressionSettings
from unpatch.fields import BENIGN, PERSISTENT

if TYPE_CHECKING:  # checking a config imports this module, and should not wait for the stages
    from unpatch.artefact import Artefact
    from unpatch.attacks.placement import PlacedAttack
    from unpatch.defenses.context import Context
    from unpatch.defenses.suppress.gate import Detector, Edit


class Suppression(SuppressionSettings):
    family = SuppressionFamily()

    def make(self, context: Context, attack: PlacedAttack) -> Sequence[Artefact]:
        from unpatch.defenses.suppress.feature import feature
        from unpatch.defenses.suppress.probe import probe

        chosen = feature(context, attack, self.choice)
        return [chosen, probe(context, attack)] if self.uses_probe else [chosen]

    def tuned(self, context: Context, attack: PlacedAttack, exposure: str) -> Self:
        """As in the paper, `always` and `oracle` take the λ that suits the gated defense."""
        from unpatch.defenses.suppress.tuning import resolved

        feature, features, name = self.tuned_choice
        in_trials = Gated.model_validate({"name": name, "feature": feature, "features": features})
        return self.at(*resolved(context, attack, self, exposure, in_trials))

    def equivalent_at(self, exposure: str) -> Defense | None:
        return self if self.setting[0] else None

    def guard(self, batch: Batch) -> Guard:
        from unpatch.defenses.suppress.gate import Gate

        is_open = batch.patched if self.is_oracle else batch.patched.new_ones(len(batch.mine))
        edit, detector = self._parts
        return Gate(edit, self.setting[0], is_open, detector)

    @functools.cached_property
    def _parts(self) -> tuple[Edit, Detector | None]:
        from unpatch.defenses.suppress.gate import Detector, Edit

        feature, *probe = self.artefacts
        return Edit(feature), Detector(probe[0], self.setting[1]) if probe else None

    def stored_identity(self) -> dict[str, Any]:
        strength, threshold = self.setting
        settings = {"strength": strength, "threshold": threshold}
        return {"method": "suppression", "mode": self.kind} | settings


class Gated(Suppression):
    """The paper's defense: it suppresses the attack's feature in the calls when the probe fires."""

    kind = "gated"
    uses_probe = True
    detects = True
    evasion_weights = (0.0, 0.3)

    def examine(self, context: Context, attack: PlacedAttack) -> None:
        from unpatch.defenses.suppress.probe import study_probe

        study_probe(context, attack)


class Always(Suppression):
    """Suppresses the feature in every call. The paper calls it "w/o Det."."""

    kind = "always"


class Oracle(Suppression):
    """Suppresses the feature whenever the patch is really there: the paper's "w/ Oracle Det."."""

    kind = "oracle"
    is_oracle = True

    def equivalent_at(self, exposure: str) -> Defense | None:
        if exposure == BENIGN or not self.setting[0]:
            return None
        if exposure != PERSISTENT or not self.is_built_in():
            return self
        always = Always.model_construct(**{**vars(self), "from": self.source})
        return always.in_sweep_of(list(self.swept))
