"""The settings of `finetune`, and its stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from unpatch.attacks.base import BatchSize
from unpatch.defenses.base import Defense
from unpatch.fields import Choice, Count, Positive

if TYPE_CHECKING:
    from torch import Tensor, nn

    from unpatch.artefact import Artefact
    from unpatch.attacks.placement import PlacedAttack
    from unpatch.defenses.context import Context


class Finetune(Defense):
    """[EDPA's defense](attacks.md#fine-tuning), which hardens the visual encoder."""

    kind = "finetune"

    rollouts_per_task: Count = 5
    frames: Path | None = None
    size: Count | None = None
    """The side of the patch that it trains against. The default is 50/224 of the image's."""
    loss: Choice[Literal["anchored", "pooled"]] = "anchored"
    """`anchored` keeps the tokens near the original encoder's, and `pooled` near the clean ones."""
    updates: Count = 50_000
    """How often the encoder is updated."""
    batch: BatchSize = 16
    """The frames in each update."""
    learning_rate: Positive = 1e-5
    """Adam's, for the encoder."""
    restart_every: Count = 1000
    """After how many updates the patch starts again from noise."""
    patch_step: Positive = 2 / 255
    """The size of the patch's steps."""

    def make(self, context: Context, attack: PlacedAttack) -> Sequence[Artefact]:
        from unpatch.defenses.finetune.stage import finetuned

        return [finetuned(context, self.for_policy(context.policy))]

    def weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        return self.fitted

    @classmethod
    def needs(cls) -> set[str]:
        return {"visual_encoder", "embed_words"}

    def stored_identity(self) -> dict[str, Any]:
        return {"method": "weights", "mode": "always", "strength": 1.0, "threshold": None}

    def key_as_opponent(self, artefacts: Sequence[str]) -> str:
        return artefacts[0] if self.is_built_in() else super().key_as_opponent(artefacts)
