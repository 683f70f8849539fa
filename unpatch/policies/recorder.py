"""Keeps the activations of one forward pass."""

from torch import Tensor

from unpatch.kernels.sae import pool
from unpatch.policies.protocol import Hooks


class Recorder(Hooks):
    reads_last_layer = True

    def __init__(self) -> None:
        self.encoder: dict[int, Tensor] = {}  # by block: (batch, camera, token, width)
        self.prefix: dict[int, Tensor] = {}  # by block: (batch, token, width)
        self.pooled: dict[int, Tensor] = {}  # by block: (batch, width)

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        self.encoder[layer] = hidden
        return hidden

    def tokens(self, tokens: Tensor) -> Tensor:
        self.image_tokens = tokens
        return tokens

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        self.prefix[layer], self.pooled[layer], self.valid = hidden, pool(hidden, valid), valid
        return hidden
