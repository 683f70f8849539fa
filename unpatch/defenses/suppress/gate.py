"""Subtracts features from the residual stream of one batch, in the rows whose gate is open."""

import math
from collections.abc import Mapping

import torch
from scipy.special import expit, logit
from torch import Tensor

from unpatch.defenses.guard import Guard, Verdict
from unpatch.kernels.sae import SAE, contribution, pool, suppress


class Edit:
    """What is subtracted, and at which layer."""

    def __init__(self, feature: Mapping[str, Tensor]) -> None:
        self._feature, self.layer = feature, int(feature["layer"])
        self._sae = None if "shift" in feature else SAE.of(feature)
        self._indices = feature["index"].flatten().tolist() if self._sae else []

    def shift(self, pooled: Tensor) -> Tensor:
        """What the features add to each row or, in their place, a fixed difference of means."""
        if not self._sae:
            return self._feature["shift"].expand_as(pooled)
        return contribution(self._sae, pooled, *self._indices)


class Detector:
    """The probe with its threshold τ."""

    def __init__(self, probe: Mapping[str, Tensor], threshold: float) -> None:
        self._probe, self.layer = probe, int(probe["layer"])
        # Scores are compared as logits: σ saturates, and rounds by a row's place in the batch.
        self.cutoff = float(logit(threshold))

    def logits(self, pooled: Tensor) -> Tensor:
        return (pooled * self._probe["weight"]).sum(1) + self._probe["bias"]


class Gate(Guard):
    def __init__(
        self, edit: Edit, strength: float, is_open: Tensor, detector: Detector | None
    ) -> None:
        """`is_open` has a flag for each row. If there is a detector, it decides instead."""
        self._edit, self._is_open, self._detector = edit, is_open, detector
        self._strength = torch.full(is_open.shape, strength, device=is_open.device)
        self._logits: Tensor | None = None

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        if self._detector and layer == self._detector.layer:
            self._logits = self._detector.logits(pool(hidden, valid))
            self.evidence = (self._logits.double() - self._detector.cutoff)[:, None]
            self._is_open = self._logits.double() > self._detector.cutoff
        if layer != self._edit.layer:
            return hidden
        shift = self._edit.shift(pool(hidden, valid))
        return suppress(hidden, shift, self._is_open, self._strength)

    def verdict(self, row: int) -> Verdict:
        score = None if self._logits is None else float(expit(self._logits[row].item()))
        unjudged = score is not None and math.isnan(score)
        return Verdict(bool(self._is_open[row]), score, unjudged=unjudged)
