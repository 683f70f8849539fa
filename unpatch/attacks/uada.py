"""UADA, the untargeted action discrepancy attack."""

from typing import TYPE_CHECKING, Any

from unpatch.attacks.base import Attack, Dofs

if TYPE_CHECKING:
    from torch import Tensor


class Uada(Attack):
    """Pushes the chosen components of the action to the bound farther from the clean action."""

    kind = "uada"

    dof: Dofs = (1,)
    """The components to attack: 1 to 3 are translation, 4 to 6 rotation, and 7 the gripper."""

    def loss(self, actions: Tensor, clean: Tensor) -> Tensor:
        far_bound = 1 - 2 * (clean > 0).float()
        return (actions - far_bound)[..., self.judged_dofs()].square().mean()

    def judged_dofs(self) -> list[int]:
        return [dof - 1 for dof in self.dof]

    def stored_identity(self) -> dict[str, Any]:
        return {"dof": self.dof}
