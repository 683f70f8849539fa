"""UPA, the untargeted position-aware attack."""

from typing import TYPE_CHECKING, Any

from unpatch.attacks.base import Attack
from unpatch.attacks.forward import Forward

if TYPE_CHECKING:
    from torch import Tensor


class Upa(Attack):
    """Turns the hand's translation away from the clean one, and moves it far from it."""

    kind = "upa"
    largest_gradient = 1e-3

    def terms(self, output: Tensor, clean: Tensor, forward: Forward) -> Tensor:
        """How far the translation agrees with the clean one, and how far from it it lies.

        As in the authors' code, both are on a scale of 0 to 1, so the cosine is not that of the
        physical angle.
        """
        import torch

        y, clean_y = ((actions[..., :3] + 1) / 2 for actions in (output, clean))
        agreement = (torch.cosine_similarity(y, clean_y, dim=-1) + 1).mean()
        return torch.stack([agreement, (y - clean_y).norm(dim=-1).mean()])

    def total(self, terms: Tensor, patch: Tensor) -> Tensor:
        agreement, distance = terms
        return 0.8 * agreement + 0.2 / (distance + 1e-3)

    def judged_dofs(self) -> list[int]:
        return [0, 1, 2]

    def stored_identity(self) -> dict[str, Any]:
        return {"kind": "upa"}
