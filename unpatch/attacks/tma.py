"""TMA, the targeted manipulation attack."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from unpatch.attacks.base import Attack, Dofs
from unpatch.fields import Number

if TYPE_CHECKING:
    from torch import Tensor


class Tma(Attack):
    """Pulls the chosen components of the action to one value."""

    kind = "tma"

    dof: Dofs = (1,)
    """The components to attack: 1 to 3 are translation, 4 to 6 rotation, and 7 the gripper."""
    target: Annotated[Number, Field(ge=-1, le=1)] = 0.0
    """The value to aim at, within ±1."""

    def loss(self, actions: Tensor, clean: Tensor) -> Tensor:
        return (actions - self.target)[..., self.judged_dofs()].square().mean()

    def judged_dofs(self) -> list[int]:
        return [dof - 1 for dof in self.dof]

    def stored_identity(self) -> dict[str, Any]:
        return {"kind": "tma", "dof": self.dof} | ({"target": self.target} if self.target else {})
