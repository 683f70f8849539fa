"""The attacks' losses. Actions are normalised to ±1, and DoFs count from 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

EDPA_TEMPERATURE = 0.07


def uada_loss(actions: Tensor, clean_actions: Tensor, dofs: list[int]) -> Tensor:
    """The squared distance to the bound farther from the clean action."""
    far_bound = torch.where(clean_actions > 0, -1.0, 1.0)
    return (actions - far_bound)[..., dofs].square().mean()


def upa_terms(actions: Tensor, clean_actions: Tensor) -> Tensor:
    """How far the translation agrees with the clean one, and how far from it it lies.

    As in the reference, on a scale of 0 to 1: the cosine is not that of the physical angle.
    """
    y, clean = ((a[..., :3] + 1) / 2 for a in (actions, clean_actions))
    agreement = (F.cosine_similarity(y, clean, dim=-1) + 1).mean()
    return torch.stack([agreement, (y - clean).norm(dim=-1).mean()])


def nad(actions: Tensor, clean_actions: Tensor, dofs: list[int]) -> Tensor:
    """Normalised action discrepancy: the deviation, as a share of the largest that is possible."""
    a, clean = actions.clamp(-1, 1), clean_actions.clamp(-1, 1)
    return ((a - clean).abs() / (1 + clean.abs()))[..., dofs].mean()


def edpa_terms(tokens: Tensor, clean: Tensor, words: Tensor, real: Tensor) -> Tensor:
    """EDPA's L_patch and L_align, both to be maximised.

    Tokens are (batch, camera, token, width); `real` marks the (batch, word) that are not padding.
    """
    p, q, w = (F.normalize(vectors, dim=-1) for vectors in (tokens, clean, words))
    contrast = (p @ q.mT / EDPA_TEMPERATURE).log_softmax(-1).diagonal(dim1=-2, dim2=-1)
    shift = ((p - q) @ w[:, None].mT).abs().mean((1, 2))
    return torch.stack([-contrast.mean(), ((shift * real).sum(1) / real.sum(1)).mean()])


def pooled_edpa_terms(tokens: Tensor, clean: Tensor, words: Tensor, real: Tensor) -> Tensor:
    """The pooled image's cosine with the pooled text, and its distance from the clean image."""
    text = (words * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    alignment = F.cosine_similarity(tokens.mean(2), text[:, None], dim=-1).mean()
    return torch.stack([alignment, pooled_distance(tokens, clean)])


def pooled_distance(tokens: Tensor, others: Tensor) -> Tensor:
    return (tokens.mean(-2) - others.mean(-2)).square().sum(-1).mean()


def total_variation(patch: Tensor) -> Tensor:
    return patch.diff(dim=-1).abs().mean() + patch.diff(dim=-2).abs().mean()
