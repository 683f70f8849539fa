"""The fine-tuning stage: EDPA's hardened visual encoder."""

from dataclasses import asdict
from typing import Any

import numpy as np

from unpatch.attacks.recipe import Recipe
from unpatch.config.attack import PUBLISHED
from unpatch.config.defense import DefenseConfig
from unpatch.errors import UnpatchError
from unpatch.flows.frames import Origin, frames_from, shared_frames
from unpatch.flows.patches import usual_size
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.flows.training import rough_seconds, train_in_parts
from unpatch.store.artefacts import Artefact, make_artefact

CURVE_POINTS = 20
_CURVE = "loss curve"  # no weight is called so


@once
def finetuned(session: Session, setup: Setup, defense: DefenseConfig) -> Artefact:
    """The encoder's weights, by their names in the policy's model."""
    settings = defense.finetuning(setup.policy.training.get("finetune", {}))
    size = defense.size or usual_size(setup.policy)
    if size > setup.policy.image_size:
        raise UnpatchError(f"defenses: the patch of '{defense.label}' is larger than the image.")
    changes = {key: settings[key] for key in ("updates", "batch")}
    edpa = PUBLISHED["edpa"] | changes | {"learning_rate": settings["patch_step"]}
    attack = Recipe(kind="edpa", size=size, position=None, seed=setup.seed + 1, **edpa)
    origin = Origin(setup, defense.frames, defense.clean_rollouts)
    key = recipe_key(frames_from(session, origin).identity, asdict(attack), settings)
    seconds = 3 * rough_seconds(setup, attack)
    job = Job(f"fine-tune {defense.label}", "encoder", key, attack.updates, "updates", seconds)

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.defenses.finetune import WEIGHT, train

        own = (settings[name] for name in ("loss", "learning_rate", "restart_every"))
        frames = shared_frames(runner, origin)
        state = train_in_parts(runner, setup, job, attack.batch, train, frames, attack, *own)
        parts = np.array_split(state["losses"], min(CURVE_POINTS, attack.updates))
        weights = {k.removeprefix(WEIGHT): v for k, v in state.items() if k.startswith(WEIGHT)}
        return weights | {_CURVE: [part.mean() for part in parts]}

    trained = session.artefact(job, make)
    if not trained.arrays:
        return trained
    weights = dict(trained.arrays)
    losses = weights.pop(_CURVE).tolist()
    text = f"Fine-tuned {defense.label}: its loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
    facts = {"subject": defense.label, "updates": attack.updates, "losses": losses}
    session.found(setup, text, about="fine-tuning", **facts)
    return session.hold(make_artefact(weights))
