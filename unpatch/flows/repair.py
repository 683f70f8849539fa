"""The stage of `repair`: clean rollouts, and what they show of each scene."""

from typing import Any

import numpy as np

from unpatch.config.defense import DefenseConfig
from unpatch.flows.frames import Origin, frames_from
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.store.artefacts import Artefact

LIGHTING_VERSION = 1  # of how repair allows for a frame's brightness and noise


@once
def scenery(session: Session, setup: Setup, defense: DefenseConfig) -> Artefact:
    return _fitted(session, Origin(setup, defense.frames, defense.clean_rollouts, "repair"))


@once
def _fitted(session: Session, origin: Origin) -> Artefact:
    setup, source = origin.setup, frames_from(session, origin)

    # Allowing for lighting changes episodes only with a data set's frames or a moving camera.
    # Episodes are keyed by the artefact's content, so the version is put there.
    lit = origin.folder or "wrist" in setup.policy.cameras
    version = {"lighting_version": np.array(LIGHTING_VERSION)} if lit else {}

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.defenses.repair import fit

        return runner.pool.compute(setup.policy, fit, source.read()) | version

    # Frames are named by their instructions, which do not always tell their tasks apart.
    shared = len({task.instruction for task in setup.tasks}) < len(setup.tasks)
    names = [task.name for task in setup.tasks if shared]
    key = recipe_key(source.identity, *names, *map(int, version.values()))
    job = Job("learn scenes", "scenery", key, rough_seconds=10)
    fitted = session.artefact(job, make)
    if fitted.arrays:
        thresholds = dict(zip(setup.policy.cameras, fitted["thresholds"][0].tolist(), strict=True))
        words = " and ".join(
            f"{limit:.3f} in the {camera} view" for camera, limit in thresholds.items()
        )
        text = f"Repair allows a strangeness of {words}."
        session.found(setup, text, about="repair", thresholds=thresholds)
    return fitted
