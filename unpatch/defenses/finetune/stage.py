"""The stage that fine-tunes the visual encoder."""

from dataclasses import asdict
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.attacks.edpa import Edpa
from unpatch.attacks.recipe import Recipe
from unpatch.defenses.context import Context, Job, job_key, stage
from unpatch.defenses.finetune.findings import FinetuningFinding
from unpatch.errors import UnpatchError

CURVE_POINTS = 20
_CURVE = "loss curve"  # no weight is called so
_SETTINGS = {"loss", "updates", "batch", "learning_rate", "restart_every", "patch_step"}


@stage("fit")
def finetuned(context: Context, defense: Any) -> Artefact:
    """The encoder's new weights, by their names in the policy's model."""
    policy, updates, batch = context.policy, defense.updates, defense.batch
    attack = Edpa(updates=updates, batch=batch, learning_rate=defense.patch_step)
    size = defense.size or attack.usual_size(policy)
    if size > policy.image_size:
        raise UnpatchError(f"defenses: the patch of '{defense.label}' is larger than the image.")
    recipe = Recipe.of(attack, size, None, context.seed + 1)
    frames = context.frames(defense.frames, defense.rollouts_per_task, "patch")
    # The first two are no settings of EDPA's, but the keys of stored encoders hold them.
    patch_settings = {"dof": (), "target": 0.0} | attack.model_dump(include={"form", "alpha", "tv"})
    settings = defense.model_dump(include=_SETTINGS)
    key = job_key(frames.identity, asdict(recipe) | patch_settings, settings)
    seconds = 3 * recipe.rough_seconds(policy.parameters)
    job = Job(
        f"fine-tune {defense.label}", "encoder", key, updates, "updates", seconds, defense.label
    )

    def make() -> dict[str, Any]:
        from unpatch.defenses.finetune.training import WEIGHT, train

        given = (defense.loss, defense.learning_rate, defense.restart_every)
        state = context.train(job, train, frames, attack, recipe, *given, batch=batch, spreads=True)
        parts = np.array_split(state["losses"], min(CURVE_POINTS, updates))
        weights = {k.removeprefix(WEIGHT): v for k, v in state.items() if k.startswith(WEIGHT)}
        return weights | {_CURVE: [part.mean() for part in parts]}

    weights = dict(context.artefact(job, make).arrays)
    losses = weights.pop(_CURVE).tolist()
    text = f"Fine-tuned {defense.label}: its loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
    context.note(
        FinetuningFinding(text=text, subject=defense.label, updates=updates, losses=losses)
    )
    return context.keep(weights)
