"""Gives an `Inference` a defense, as a run does."""

from unpatch.episode import FittedDefense
from unpatch.methods.parcel import Parcel


def named(defense, *digests):
    """What a `Call` names a defense by. `digests` are the names of its artefacts."""
    return FittedDefense(defense.key_for(digests), digests)


def add_defense(inference, defense, *digests):
    fitted = named(defense, *digests)
    inference.add_artefact(fitted.text, Parcel(defense))
    return fitted
