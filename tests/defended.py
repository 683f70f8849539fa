"""Gives an `Inference` a defense, as a run does."""

from unpatch.episode import FittedDefense
from unpatch.methods.parcel import Parcel


def add_defense(inference, defense, *digests):
    """Returns what a `Call` names it by. `digests` are the names of its artefacts."""
    fitted = FittedDefense(defense.key_for(digests), digests)
    inference.add_artefact(fitted.text, Parcel(defense))
    return fitted
