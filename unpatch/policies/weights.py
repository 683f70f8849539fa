"""Runs a model with some of its weights exchanged."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn


@contextlib.contextmanager
def replaced_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Gives the model's named parameters these values, and restores the originals on exit."""
    originals = {name: model.get_parameter(name).data for name in weights}
    try:
        for name, tensor in weights.items():
            model.get_parameter(name).data = tensor.to(originals[name])
        yield
    finally:
        for name, tensor in originals.items():
            model.get_parameter(name).data = tensor
