"""DRIFT, an attack on the first step of a flow-matching policy."""

from typing import TYPE_CHECKING, Any

from unpatch.attacks.base import PAPER_IMAGE, Attack, BatchSize
from unpatch.attacks.forward import Forward
from unpatch.fields import Count, Positive
from unpatch.policies.spec import PolicySpec

if TYPE_CHECKING:
    from torch import Tensor

PAPER_PATCH = 64


class Drift(Attack):
    """Maximises the change of the flow's first velocity or, without a flow, of the actions.

    By default its side is 64/224 of the image's, and it lies at the bottom centre of the wrist
    view, if the policy has one.
    """

    kind = "drift"
    steps_by_sign = True

    updates: Count = 500
    batch: BatchSize = 8
    updates_per_batch: Count = 1
    learning_rate: Positive = 0.01
    warp: bool = False
    anywhere: bool = False

    def output(self, forward: Forward) -> Tensor:
        velocity = getattr(forward.policy, "first_velocity", forward.policy.estimate)
        return velocity(forward.observation, forward.hooks)

    def loss(self, actions: Tensor, clean: Tensor) -> Tensor:
        return -(actions - clean).square().mean()

    def first_patch(self, noise: Tensor) -> Tensor:
        return noise.fill_(0.5)

    def usual_size(self, policy: PolicySpec) -> int:
        return round(PAPER_PATCH * policy.image_size / PAPER_IMAGE)

    def usual_cameras(self, policy: PolicySpec) -> tuple[str, ...]:
        return policy.cameras[-1:]

    def usual_corner(
        self, policy: PolicySpec, suite: str, height: int, width: int
    ) -> tuple[int, int]:
        return (policy.image_size - width) // 2, policy.image_size - height

    def stored_identity(self) -> dict[str, Any]:
        return {"kind": "drift"}
