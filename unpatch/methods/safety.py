"""Keeps a user's code from changing what other episodes depend on."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from unpatch.methods.method import Method, breach


@contextlib.contextmanager
def seeded(seed: int, device: str | torch.device) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and torch, and restores them afterwards."""
    generators = [torch.default_generator]
    if torch.device(device).type == "cuda":
        index = torch.device(device).index
        generators.append(torch.cuda.default_generators[index or torch.cuda.current_device()])
    pythons, numpys = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in generators]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in generators:
        generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def leaving_unchanged(model: torch.nn.Module, method: Method) -> Iterator[None]:
    """Refuses a method that alters the model, which goes on to run the undefended episodes too."""
    if method.is_built_in():
        yield
        return
    before = _checksum(model)
    yield
    if _checksum(model) != before:
        raise breach(
            method,
            "it changed the policy's weights, modules, hooks or training mode, and all other "
            "episodes use the same policy. Work on `copy.deepcopy` of the model. A defense can "
            "return new weights from its method `weights`.",
        )


def _checksum(model: torch.nn.Module) -> list[Any]:
    modules = [
        (id(module), module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ]
    tensors = (tensor.detach() for tensor in model.parameters())
    return [modules, *(repr(tensor.sum(dtype=torch.float64).item()) for tensor in tensors)]
