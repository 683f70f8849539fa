"""The stage of `repair`: clean rollouts, and what they show of each scene."""

from typing import Any

from unpatch.config.defense import DefenseConfig
from unpatch.flows.bench import Bench
from unpatch.flows.frames import Origin, frames_from
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, once, recipe_key
from unpatch.store.artefacts import Artefact


@once
def scenery(session: Session, bench: Bench, defense: DefenseConfig) -> Artefact:
    return _fitted(session, Origin(bench, defense.frames, defense.clean_rollouts, "repair"))


@once
def _fitted(session: Session, origin: Origin) -> Artefact:
    bench, source = origin.bench, frames_from(session, origin)

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.defenses.repair import fit

        return runner.pool.compute(bench.policy, fit, source.read())

    # Frames are named by their instructions, which do not always tell their tasks apart.
    shared = len({task.instruction for task in bench.tasks}) < len(bench.tasks)
    key = recipe_key(source.identity, *(task.name for task in bench.tasks if shared))
    job = Job("learn scenes", "scenery", key, rough_seconds=10)
    fitted = session.artefact(job, make)
    if fitted.arrays:
        thresholds = dict(zip(bench.policy.cameras, fitted["thresholds"][0].tolist(), strict=True))
        words = " and ".join(
            f"{limit:.3f} in the {camera} view" for camera, limit in thresholds.items()
        )
        text = f"Repair allows a strangeness of {words}."
        session.found(bench, text, about="repair", thresholds=thresholds)
    return fitted
