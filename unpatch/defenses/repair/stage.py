"""The stage of `repair`: clean rollouts, and what they show of each scene."""

from pathlib import Path
from typing import Any

import numpy as np

from unpatch.artefact import Artefact
from unpatch.defenses.context import Context, Job, job_key, stage
from unpatch.defenses.repair.findings import RepairFinding

LIGHTING_VERSION = 1  # of how repair allows for a frame's brightness and noise


@stage("fit")
def learnt_scenes(context: Context, folder: Path | None, rollouts_per_task: int) -> Artefact:
    frames, cameras = context.frames(folder, rollouts_per_task, "repair"), context.policy.cameras
    # Allowing for lighting changes episodes only with a data set's frames or a moving camera.
    # Episodes are keyed by the artefact's content, so the version is put there.
    version = (
        {"lighting_version": np.array(LIGHTING_VERSION)} if folder or "wrist" in cameras else {}
    )

    def make() -> dict[str, Any]:
        from unpatch.defenses.repair.scenes import fit

        return context.compute(fit, frames) | version

    # Frames are named by their instructions, which do not always tell their tasks apart.
    shared = len({task.instruction for task in context.tasks}) < len(context.tasks)
    names = [task.name for task in context.tasks if shared]
    key = job_key(frames.identity, *names, *map(int, version.values()))
    job = Job("learn scenes", "scenery", key, rough_seconds=10, name="repair")
    fitted = context.artefact(job, make)
    thresholds = dict(zip(cameras, fitted["thresholds"][0].tolist(), strict=True))
    words = " and ".join(
        f"{limit:.3f} in the {camera} view" for camera, limit in thresholds.items()
    )
    text = f"Repair acts where a frame's anomaly score exceeds {words}."
    context.note(RepairFinding(text=text, thresholds=thresholds))
    return fitted
