"""A run's sparse autoencoders and probes, as objects that work on NumPy arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from unpatch.errors import UnpatchError


@dataclass(frozen=True, eq=False)
class SparseAutoencoder:
    """Splits one layer's activations into features, of which only a few are active at a time.

    Attributes:
        layer: The layer whose activations it was trained on.
        k: The largest number of features that are active at a time.
        explained_variance: The share of its training data's variance that it reconstructs.
        chosen: The number of the feature that follows each attack's patch best, by the attack's
            name. An attack is missing if its best feature is in another layer.
        arrays: The weights: `b_pre` (width,), and `W_enc` and `W_dec` (feature, width).
    """

    layer: int
    k: int
    explained_variance: float
    chosen: Mapping[str, int]
    arrays: Mapping[str, np.ndarray] = field(repr=False)

    def encode(self, activations: ArrayLike) -> np.ndarray:
        """Returns how active each feature is: (..., width) becomes (..., feature)."""
        from unpatch.kernels.sae import encode

        return self._apply(lambda sae, x: encode(sae, x).z, activations)

    def decode(self, features: ArrayLike, like: ArrayLike) -> np.ndarray:
        """Rebuilds activations (..., width) from features.

        Encoding removes each activation's mean and scale. They are taken from `like`, which is
        what was encoded.
        """
        from unpatch.kernels.sae import decode

        return self._apply(lambda sae, x, z: decode(sae, z, x), like, features)

    def contribution(self, activations: ArrayLike, feature: int) -> np.ndarray:
        """Returns what one feature adds to each activation. Suppression subtracts λ times this."""
        from unpatch.kernels.sae import contribution

        return self._apply(lambda sae, x: contribution(sae, x, feature), activations)

    def _apply(
        self, kernel: Callable[..., Any], activations: ArrayLike, *others: ArrayLike
    ) -> np.ndarray:
        import torch

        from unpatch.kernels.sae import SAE

        inputs = (_at_layer(self.layer, activations), *others)
        tensors = [torch.from_numpy(np.array(values, np.float32)) for values in inputs]
        sae = SAE.of({name: torch.tensor(a, device="cpu") for name, a in self.arrays.items()})
        return kernel(sae, *tensors).numpy()


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear classifier that tells from one layer's activations whether a patch is in view.

    Attributes:
        layer: The layer whose activations it reads.
        threshold: The score above which it fires, as it was set when the probe was fitted. It is
            None for the extra probes of `probe.by_layer`. A defense may have used another, which
            is in the `threshold` column of the run's tables.
        bias: The logit's constant.
        weight: The logit's coefficients, (width,).
    """

    layer: int
    threshold: float | None
    bias: float
    weight: np.ndarray = field(repr=False)

    def logits(self, activations: ArrayLike) -> np.ndarray:
        """Returns the log odds that the patch is in view: (..., width) becomes (...)."""
        return _at_layer(self.layer, activations).astype(float) @ self.weight + self.bias

    def scores(self, activations: ArrayLike) -> np.ndarray:
        """Returns scores from 0 to 1, like those in an episode's `scores`."""
        return expit(self.logits(activations))

    def fires(self, activations: ArrayLike, threshold: float | None = None) -> np.ndarray:
        """Returns whether each score is above `threshold`, which is the probe's own by default."""
        if (threshold := self.threshold if threshold is None else threshold) is None:
            raise UnpatchError("The run set no threshold for this probe. Give one.")
        return self.logits(activations) > logit(threshold)  # scores near 1 round to the same value


def _at_layer(layer: int, activations: ArrayLike) -> np.ndarray:
    """All layers have the same width, so nothing else would notice the wrong one."""
    if (given := getattr(activations, "layer", layer)) != layer:
        raise UnpatchError(f"It was fitted on layer {layer}, but these activations are of {given}.")
    return np.asarray(activations)
