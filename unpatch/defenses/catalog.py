"""Builds a `Protection`'s defense from the tensors of its artefacts."""

from collections.abc import Callable

from unpatch.defenses.filters import Filter
from unpatch.defenses.finetune import Finetuned
from unpatch.defenses.protocol import Defense
from unpatch.defenses.repair import Repair
from unpatch.defenses.suppression import Suppression

DEFENSES: dict[str, Callable[..., Defense]] = {
    "suppression": Suppression,
    "weights": Finetuned,
    "repair": Repair,
    "filter": Filter,
}
