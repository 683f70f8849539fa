"""Trains an SAE by Dr. VLA's recipe, on data that may come a block at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unpatch.kernels.adam import resumed_adam
from unpatch.kernels.linear import linear
from unpatch.kernels.sae import SAE, encode, top_k

AUX_K, AUX_WEIGHT = 512, 1 / 32
DEAD_AFTER_STEPS = 500
MEDIAN_SAMPLES = 10_000
WEIGHTS = ("b_pre", "W_enc", "W_dec")


class SaeSettings(NamedTuple):
    k: int
    steps: int
    batch: int
    learning_rate: float
    seed: int


def train(data: Tensor, settings: SaeSettings) -> tuple[SAE, float]:
    """The SAE of the epoch with the lowest loss, and the share of variance that it explains."""
    training = Training(data, settings, {})
    training.advance(settings.steps)
    return training.best, training.explained_variance()


class Training:
    """One visit to a block of data. `state` is what the visit before left, if there was one."""

    def __init__(
        self, data: Tensor, settings: SaeSettings, state: Mapping[str, np.ndarray]
    ) -> None:
        self.data, self.settings, self.step = data, settings, int(state.get("update", 0))
        self.random = torch.Generator().manual_seed(settings.seed + self.step)
        self.sample = data[torch.randperm(len(data), generator=self.random)[:MEDIAN_SAMPLES]]
        tensors = {key: torch.tensor(array, device=data.device) for key, array in state.items()}
        self.tensors = tensors or self._start()
        self.sae = self.best = SAE.of(self.tensors | {"k": torch.tensor(settings.k)})
        weights = {name: self.tensors[name].requires_grad_() for name in WEIGHTS}
        self.adam, moments = resumed_adam(weights, state, eps=6.25e-10)
        self.tensors |= moments

    def advance(self, until: int) -> None:
        settings, count, idle_steps = self.settings, len(self.data), self.tensors["idle_steps"]
        batch, lowest = min(settings.batch, count), torch.inf
        while self.step < until:
            epoch = torch.randperm(count, generator=self.random)[: count - count % batch]
            losses = []
            for rows in epoch.view(-1, batch)[: until - self.step]:
                self.step += 1
                dead = idle_steps > DEAD_AFTER_STEPS
                loss, active = sparse_loss(
                    self.sae, self.data[rows], self.tensors["variance"], dead
                )
                idle_steps.add_(1).masked_fill_(active, 0)
                self.adam.zero_grad()
                loss.backward()
                warm_up = min(1.0, 10 * self.step / settings.steps)
                self.adam.param_groups[0]["lr"] = settings.learning_rate * warm_up
                step_on_the_sphere(self.sae, self.adam)
                losses.append(loss.detach())
            if (mean_loss := torch.stack(losses).mean().item()) < lowest:
                b_pre, W_enc, W_dec = (weight.detach().clone() for weight in self.sae[:3])
                self.best, lowest = SAE(b_pre, W_enc, W_dec, settings.k), mean_loss

    def state(self) -> dict[str, np.ndarray]:
        arrays = {key: tensor.numpy(force=True) for key, tensor in self.tensors.items()}
        return arrays | {"update": np.array(self.step)}

    def explained_variance(self) -> float:
        z, s, normalised, _ = encode(self.best, self.sample)
        error = (s * (normalised - z @ self.best.W_dec)).square().mean()
        return 1 - (error / self.tensors["variance"]).item()

    def _start(self) -> dict[str, Tensor]:
        width = self.data.shape[1]
        W_dec = torch.nn.init.xavier_uniform_(torch.empty(width, width), generator=self.random)
        W_dec = F.normalize(W_dec.to(self.data), dim=1)
        W_enc = W_dec * (self.settings.k / width) ** 0.5
        weights = {"b_pre": _geometric_median(self.sample), "W_enc": W_enc, "W_dec": W_dec}
        variance = self.data.var(0, correction=0).mean().clamp(min=1e-12)
        return weights | {"variance": variance, "idle_steps": W_dec.new_zeros(width)}


def dense_loss(sae: SAE, x: Tensor, variance: Tensor, dead: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the published loss, and which features were active. It is the plain reference."""
    z, s, normalised, pre_activations = encode(sae, x)
    residual = normalised - z @ sae.W_dec
    error = (s * residual).square().mean()
    loss = error / variance
    if dead.any():  # AuxK: dead features try to explain what the living ones leave
        z_dead = top_k(pre_activations * dead, min(AUX_K, len(dead)))
        missed = (residual.detach() - z_dead @ sae.W_dec).square().mean()
        loss = loss + AUX_WEIGHT * missed / error.detach().clamp(min=1e-12)
    return loss, z.any(0)


def sparse_loss(sae: SAE, x: Tensor, variance: Tensor, dead: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the same loss with one full matrix product in place of six.

    The norm s cancels, except in the auxiliary loss that revives dead features.
    """
    x, b_pre = x - x.mean(-1, keepdim=True), sae.b_pre - sae.b_pre.mean()
    c = x - b_pre
    top, chosen = _TopOfProduct.apply(c, sae.W_enc, sae.k)
    rebuilt = F.embedding_bag(chosen, sae.W_dec, mode="sum", per_sample_weights=top.relu())
    error = F.mse_loss(rebuilt, c)
    loss = error / variance
    if dead.any():
        s, W_enc = c.norm(dim=-1, keepdim=True).clamp(min=1e-8), sae.W_enc[dead]
        pre_activations = (
            linear(x, W_enc) - W_enc @ b_pre
        ) / s  # spares a product for c's gradient
        z_dead = top_k(pre_activations, min(AUX_K, len(W_enc)))
        missed = F.mse_loss(linear(z_dead, sae.W_dec[dead].T), ((c - rebuilt) / s).detach())
        loss = loss + AUX_WEIGHT * missed / error.detach().clamp(min=1e-12)
    uses = torch.zeros_like(dead, dtype=torch.int32)
    return loss, uses.index_add_(0, chosen.flatten(), (top > 0).flatten().int()) > 0


class _TopOfProduct(torch.autograd.Function):
    """`(c @ W.T).topk(k)`, whose gradient touches only the k rows of W that each input chose."""

    @staticmethod
    def forward(context: Any, c: Tensor, W: Tensor, k: int) -> tuple[Tensor, Tensor]:
        top, chosen = linear(c, W).topk(k, sorted=False)
        context.save_for_backward(c, W, chosen)
        return top, chosen

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None]:
        c, W, chosen = context.saved_tensors
        features, order = chosen.flatten().sort(stable=True)
        firsts = torch.searchsorted(features, torch.arange(len(W), device=W.device))
        inputs, weights = order // chosen.shape[1], gradient.flatten()[order]
        return (
            F.embedding_bag(chosen, W, mode="sum", per_sample_weights=gradient),
            F.embedding_bag(inputs, c, firsts, mode="sum", per_sample_weights=weights),
            None,
        )


@torch.no_grad()
def step_on_the_sphere(sae: SAE, optimiser: torch.optim.Optimizer) -> None:
    """Updates the weights while the decoder's directions keep unit length."""
    gradient = sae.W_dec.grad
    assert gradient is not None
    gradient -= (gradient * sae.W_dec).sum(1, keepdim=True) * sae.W_dec
    torch.nn.utils.clip_grad_norm_(sae[:3], 1.0)
    optimiser.step()
    sae.W_dec.div_(sae.W_dec.norm(dim=1, keepdim=True))


def _geometric_median(points: Tensor, iterations: int = 100) -> Tensor:
    """Finds the geometric median by Weiszfeld's algorithm."""
    median = points.mean(0)
    for _ in range(iterations):
        closeness = 1 / (points - median).norm(dim=1).clamp(min=1e-8)
        median = closeness @ points / closeness.sum()
    return median
