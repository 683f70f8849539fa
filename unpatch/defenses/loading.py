"""Makes a defense ready to run beside a policy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unpatch.defenses.base import Defense
from unpatch.methods.method import blamed, breach
from unpatch.methods.safety import leaving_unchanged, seeded


class Loaded(NamedTuple):
    defense: Defense  # with its artefacts
    weights: Mapping[str, Tensor]  # that stand in for the model's own, by name


def load_defense(
    defense: Defense, artefacts: Sequence[Mapping[str, Tensor]], model: nn.Module, device: str
) -> Loaded:
    defense = defense.with_artefacts(artefacts)
    if "weights" not in defense.edits():
        return Loaded(defense, {})
    with blamed(defense), seeded(0, device), leaving_unchanged(model, defense), torch.no_grad():
        weights = defense.weights(model)
    if not isinstance(weights, Mapping) or not weights:
        raise breach(defense, "`weights` must return a dict with at least one tensor.")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in weights.items():
        if name not in parameters or getattr(tensor, "shape", None) != parameters[name].shape:
            fault = (
                f"`weights` returns '{name}', but the policy has no such parameter of that shape."
            )
            raise breach(defense, fault)
    # They take the model's precision now, and not at every call.
    return Loaded(defense, {name: t.detach().to(parameters[name]) for name, t in weights.items()})
