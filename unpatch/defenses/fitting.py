"""The stage that runs a defense's `fit`, and stores what it returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.attacks.recipe import Frames
from unpatch.defenses.context import Context, Job, job_key, stage
from unpatch.methods.method import blamed, breach


@stage("fit")
def fitted(context: Context, defense: Any, attack: PlacedAttack | None) -> Artefact:
    frames = context.frames(defense.frames, defense.rollouts_per_task, "fit")
    patch, corner = (context.patch(attack), attack.corner) if attack else (None, None)
    key = job_key(defense.identity, frames.identity, context.seed, patch and patch.digest, corner)
    name = f"{defense.label} on {attack.label}" if attack else defense.label

    def make() -> dict[str, np.ndarray]:
        return context.compute(
            run_fit, defense, frames, context.seed, patch and patch["pixels"], corner
        )

    return context.artefact(Job(f"fit {defense.label}", "fit", key, name=name), make)


def run_fit(
    policy: Any, device: str, defense: Any, frames: Frames, seed: int, *patch: Any
) -> dict[str, np.ndarray]:
    """Runs `fit` beside the model. `patch` has the pixels and the corner, if there is a patch."""
    import torch

    from unpatch.defenses.fit_data import FitData
    from unpatch.methods.safety import leaving_unchanged, seeded

    with blamed(defense), seeded(seed, device), leaving_unchanged(policy.model, defense):
        result = defense.fit(FitData(policy, device, frames, seed, *patch))
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise breach(defense, f"`fit` must return a dict by name, not {type(result).__name__}.")
    arrays = {}
    for name, value in result.items():
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if (array := np.asarray(value)).dtype.kind not in "biuf":
            kind = type(value).__name__
            raise breach(defense, f"`fit` returns a {kind} as '{name}', not a tensor or numbers.")
        arrays[name] = array
    return arrays
