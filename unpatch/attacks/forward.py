"""What an attack can read from the policy."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unpatch.policies.protocol import Hooks, Observation, Policy

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Forward:
    """One batch on its way through the policy. Each method runs the policy, with gradients.

    Attributes:
        policy: The policy under attack.
        observation: The frames, with or without the patch, and their states and instructions.
        hooks: The defense that an adaptive attack faces. Pass it on if you call the policy.
    """

    policy: Policy
    observation: Observation
    hooks: Hooks = field(default_factory=Hooks)

    def actions(self) -> Tensor:
        """A cheap estimate of the actions, scaled to ±1: (batch, chunk, 7)."""
        return self.policy.estimate(self.observation, self.hooks)

    def tokens(self) -> Tensor:
        """The visual encoder's output: (batch, camera, token, width)."""
        images = self.observation.images
        tokens = self.policy.visual_encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        return self.hooks.tokens(tokens)

    def activations(self, layer: int) -> Tensor:
        """The residual stream after a block, averaged over the real tokens: (batch, width)."""
        tap = _Tap(self.hooks)
        self.policy.estimate(self.observation, tap)
        if layer not in tap.outputs:
            raise ValueError(f"the policy has the layers {list(tap.outputs)}, and not {layer}")
        from unpatch.kernels.sae import pool

        return pool(*tap.outputs[layer])


class _Tap(Hooks):
    """Keeps each block's output, after the defense has edited it."""

    reads_last_layer = True

    def __init__(self, defense: Hooks) -> None:
        self._defense = defense
        self.outputs: dict[int, tuple[Tensor, Tensor]] = {}

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        return self._defense.vision(layer, hidden)

    def tokens(self, tokens: Tensor) -> Tensor:
        return self._defense.tokens(tokens)

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        hidden = self._defense.residual(layer, hidden, valid)
        self.outputs[layer] = hidden, valid
        return hidden
