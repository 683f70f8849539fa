"""Detect and Suppress: subtract one SAE feature from the residual stream while a gate is open."""

import math
from collections.abc import Mapping
from types import MappingProxyType

import torch
from scipy.special import expit, logit
from torch import Tensor

from unpatch.defenses.protocol import Guard, Rows, Verdict
from unpatch.kernels.sae import SAE, contribution, pool, suppress


class Suppression:
    """The modes differ in what opens the gate: the probe, nothing, or the true patch."""

    weights: Mapping[str, Tensor] = MappingProxyType({})

    def __init__(
        self, feature: Mapping[str, Tensor], probe: Mapping[str, Tensor] | None = None
    ) -> None:
        self.feature, self.layer = feature, int(feature["layer"])
        self.probe = probe
        self.probe_layer = int(probe["layer"]) if probe else None
        self._sae = None if "shift" in feature else SAE.of(feature)
        self._indices = feature["index"].flatten().tolist() if self._sae else []

    def guard(self, rows: Rows) -> Guard:
        return _Gate(self, rows)

    def shift(self, pooled: Tensor) -> Tensor:
        """What the features add to each row or, in their place, a fixed difference of means."""
        if not self._sae:
            return self.feature["shift"].expand_as(pooled)
        return contribution(self._sae, pooled, *self._indices)


class _Gate(Guard):
    def __init__(self, defense: Suppression, rows: Rows) -> None:
        self.defense = defense

        def per_row(values: list[float] | list[bool], dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=rows.patched.device)

        modes = [row and row.mode for row in rows.settings]
        always = per_row([mode == "always" for mode in modes], torch.bool)
        oracle = per_row([mode == "oracle" for mode in modes], torch.bool)
        self.gate = always | (oracle & rows.patched)
        self.strength = per_row(
            [row.strength if row else 0.0 for row in rows.settings], torch.float32
        )
        # Compared as logits: σ saturates, and its vectorised form rounds by place in the batch.
        thresholds = [
            row.threshold if row and row.mode == "gated" else 1.0 for row in rows.settings
        ]
        self.cutoff = per_row(logit(thresholds).tolist(), torch.float64)
        self.logits: Tensor | None = None

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        defense = self.defense
        if defense.probe and layer == defense.probe_layer:
            self.logits = (pool(hidden, valid) * defense.probe["weight"]).sum(1) + defense.probe[
                "bias"
            ]
            self.gate = self.gate | (self.logits > self.cutoff)
            self.evidence = (self.logits - self.cutoff)[:, None]
        if layer != defense.layer:
            return hidden
        return suppress(hidden, defense.shift(pool(hidden, valid)), self.gate, self.strength)

    def verdict(self, row: int) -> Verdict:
        score = None if self.logits is None else float(expit(self.logits[row].item()))
        unjudged = score is not None and math.isnan(score)
        return Verdict(bool(self.gate[row]), score, unjudged=unjudged)
