"""A TopK sparse autoencoder as in Dr. VLA, and the suppression of one of its features."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

AUX_K, AUX_WEIGHT = 512, 1 / 32
DEAD_AFTER_STEPS = 500
MEDIAN_SAMPLES = 10_000


class SAE(NamedTuple):
    b_pre: Tensor  # (width,)
    W_enc: Tensor  # (features, width)
    W_dec: Tensor  # (features, width): row j is the unit direction d_j
    k: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "SAE":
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
    return Encoding(_top_k(pre_activations, sae.k), s, normalised, pre_activations)


def contribution(sae: SAE, x: Tensor, feature: int) -> Tensor:
    """s·z_j·d_j: what feature j adds to the reconstruction of x, in x's own units."""
    z, s, *_ = encode(sae, x)
    return s * z[..., feature, None] * sae.W_dec[feature]


def suppress(hidden: Tensor, shift: Tensor, gate: Tensor, strength: Tensor) -> Tensor:
    """The paper's Eq. 1, h − g·λ·shift: the same shift for every token of a row."""
    edited = (hidden.float() - (strength[:, None] * shift)[:, None]).to(hidden.dtype)
    return torch.where(gate[:, None, None], edited, hidden)


def train(
    data: Tensor, k: int, steps: int, batch: int, learning_rate: float, seed: int
) -> tuple[SAE, float]:
    """The SAE of the epoch with the lowest loss, and the share of variance that it explains."""
    generator = torch.Generator().manual_seed(seed)
    count, width = data.shape
    batch = min(batch, count)
    sample = data[torch.randperm(count, generator=generator)[:MEDIAN_SAMPLES]]
    W_dec = torch.nn.init.xavier_uniform_(torch.empty(width, width), generator=generator).to(data)
    W_dec /= W_dec.norm(dim=1, keepdim=True)
    sae = SAE(_geometric_median(sample), W_dec * (k / width) ** 0.5, W_dec, k)
    optimiser = torch.optim.Adam([weight.requires_grad_() for weight in sae[:3]], eps=6.25e-10)
    variance = data.var(0, correction=0).mean().clamp(min=1e-12)
    idle_steps = torch.zeros(width, device=data.device)

    best, best_loss, step = _detached(sae), torch.inf, 0
    while step < steps:
        epoch = torch.randperm(count, generator=generator)[: count - count % batch].view(-1, batch)
        losses = []
        for rows in epoch[: steps - step]:
            step += 1
            loss, z = _loss(sae, data[rows], variance, idle_steps > DEAD_AFTER_STEPS)
            idle_steps = torch.where(z.any(0), 0, idle_steps + 1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.param_groups[0]["lr"] = learning_rate * min(1.0, 10 * step / steps)
            _step_on_the_sphere(sae, optimiser)
            losses.append(loss.detach())
        if (mean_loss := torch.stack(losses).mean().item()) < best_loss:
            best, best_loss = _detached(sae), mean_loss
    z, s, normalised, _ = encode(best, sample)
    return best, 1 - ((s * (normalised - z @ best.W_dec)).square().mean() / variance).item()


def _loss(sae: SAE, x: Tensor, variance: Tensor, dead: Tensor) -> tuple[Tensor, Tensor]:
    z, s, normalised, pre_activations = encode(sae, x)
    residual = normalised - z @ sae.W_dec
    error = (s * residual).square().mean()
    loss = error / variance
    if dead.any():  # AuxK: dead features try to explain what the living ones leave
        z_dead = _top_k(pre_activations * dead, min(AUX_K, len(dead)))
        missed = (residual.detach() - z_dead @ sae.W_dec).square().mean()
        loss = loss + AUX_WEIGHT * missed / error.detach().clamp(min=1e-12)
    return loss, z


@torch.no_grad()
def _step_on_the_sphere(sae: SAE, optimiser: torch.optim.Optimizer) -> None:
    """Updates the weights while the decoder's directions keep unit length."""
    gradient = sae.W_dec.grad
    assert gradient is not None
    gradient -= (gradient * sae.W_dec).sum(1, keepdim=True) * sae.W_dec
    torch.nn.utils.clip_grad_norm_(sae[:3], 1.0)
    optimiser.step()
    sae.W_dec.div_(sae.W_dec.norm(dim=1, keepdim=True))


def _top_k(values: Tensor, k: int) -> Tensor:
    top = values.topk(k, sorted=False)
    return torch.zeros_like(values).scatter(-1, top.indices, top.values.relu())


def _detached(sae: SAE) -> SAE:
    b_pre, W_enc, W_dec = (weight.detach().clone() for weight in sae[:3])
    return SAE(b_pre, W_enc, W_dec, sae.k)


def _geometric_median(points: Tensor, iterations: int = 100) -> Tensor:
    """Weiszfeld's algorithm."""
    median = points.mean(0)
    for _ in range(iterations):
        closeness = 1 / (points - median).norm(dim=1).clamp(min=1e-8)
        median = closeness @ points / closeness.sum()
    return median
