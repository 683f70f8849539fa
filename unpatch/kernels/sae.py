"""A TopK sparse autoencoder as in Dr. VLA, and the suppression of one of its features."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class SAE(NamedTuple):
    b_pre: Tensor  # (width,)
    W_enc: Tensor  # (features, width)
    W_dec: Tensor  # (features, width): row j is the unit direction d_j
    k: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> SAE:
        return cls(tensors["b_pre"], tensors["W_enc"], tensors["W_dec"], int(tensors["k"]))


class Encoding(NamedTuple):
    z: Tensor  # feature activations
    s: Tensor  # the norm that each input was divided by
    normalised: Tensor
    pre_activations: Tensor


def pool(hidden: Tensor, valid: Tensor) -> Tensor:
    """The mean over a row's real tokens, in float32. Padding holds values too, and is left out."""
    return torch.where(valid[..., None], hidden.float(), 0).sum(1) / valid.sum(1, keepdim=True)


def encode(sae: SAE, x: Tensor) -> Encoding:
    c = x - sae.b_pre
    c = c - c.mean(-1, keepdim=True)
    s = c.norm(dim=-1, keepdim=True).clamp(min=1e-8)
    normalised = c / s
    pre_activations = normalised @ sae.W_enc.T
    return Encoding(top_k(pre_activations, sae.k), s, normalised, pre_activations)


def decode(sae: SAE, z: Tensor, x: Tensor) -> Tensor:
    """Rebuilds x from features z. The mean and the norm that `encode` removed are taken from x."""
    mean = (x - sae.b_pre).mean(-1, keepdim=True)
    return encode(sae, x).s * (z @ sae.W_dec) + mean + sae.b_pre


def contribution(sae: SAE, x: Tensor, *features: int) -> Tensor:
    """Σ s·z_j·d_j: what the features j add to the reconstruction of x, in x's own units."""
    z, s, *_ = encode(sae, x)
    return torch.stack([s * z[..., j, None] * sae.W_dec[j] for j in features]).sum(0)


def suppress(hidden: Tensor, shift: Tensor, gate: Tensor, strength: Tensor) -> Tensor:
    """The paper's Eq. 1, h − g·λ·shift: the same shift for every token of a row."""
    edited = (hidden.float() - (strength[:, None] * shift)[:, None]).to(hidden.dtype)
    return torch.where(gate[:, None, None], edited, hidden)


def top_k(values: Tensor, k: int) -> Tensor:
    top = values.topk(k, sorted=False)
    return torch.zeros_like(values).scatter(-1, top.indices, top.values.relu())
