"""The attack stage: a patch, optimised on the policy's own rollouts unless it is ready made."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image

from unpatch.config.schema import BENIGN, UadaConfig
from unpatch.episode import Episode, Exposure, Start
from unpatch.flows.bench import Attack, Bench
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once, recipe_key
from unpatch.store.artefacts import Artefact, make_artefact
from unpatch.store.files import write_atomically
from unpatch.store.view import Row

ROUGH_SECONDS_PER_IMAGE = 0.003


def exposure(
    session: Session, bench: Bench, attack: Attack, name: str, start: Start
) -> Exposure | None:
    if name == BENIGN:
        return None
    return attack.exposure(patch(session, bench, attack).digest, name, start, bench.rig.step_limit)


@once
def patch(session: Session, bench: Bench, attack: Attack) -> Artefact:
    """Holds nothing but `pixels`, so that equal patches share their episodes."""
    pixels = attack.pixels
    if pixels is None:
        optimised = _optimised(session, bench, attack)
        if not optimised.arrays:
            return optimised
        pixels = optimised["pixels"]
    result = session.hold(make_artefact({"pixels": pixels}))
    if isinstance(session, Runner):
        name = re.sub(r"\W+", "_", attack.config.label)[:40]
        picture = io.BytesIO()
        Image.fromarray(pixels).save(picture, "png")
        write_atomically(
            session.folder.path / "patches" / f"{name}-{result.digest[:8]}.png", picture.getvalue()
        )
    return result


def _optimised(session: Session, bench: Bench, attack: Attack) -> Artefact:
    config = attack.config
    rows = [
        Row(bench.cell("patch"), number, Episode(bench.rig, start, records="frames"))
        for number, start in bench.starts("patch", config.rollouts_per_task)
    ]
    session.rollouts("collect frames", bench, rows)
    settings = {
        name: getattr(config, name)
        for name in UadaConfig.model_fields.keys() - {"rollouts_per_task"}
    }
    settings |= {"size": attack.size, "position": attack.corner, "seed": bench.seed}
    key = recipe_key("uada", keys_of(rows), settings)

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.attacks import uada

        episodes = episodes_of(rows)
        images, states = zip(*runner.cache.frames(episodes), strict=True)
        texts = [
            e.start.task.instruction
            for e, calls in zip(episodes, states, strict=True)
            for _ in calls
        ]
        frames = runner.pool.share(
            uada.Frames(np.concatenate(images), np.concatenate(states), texts)
        )
        recipe = uada.Recipe(**settings)
        saved = runner.store.get("patch-progress", key)
        state = dict(saved.arrays) if saved else uada.first_state(recipe)
        while state["update"] < recipe.updates:
            state = runner.pool.compute(bench.policy, uada.optimise, frames, recipe, state)
            runner.store.put("patch-progress", key, state)
            runner.reached(int(state["update"]))
        return {
            "pixels": uada.finished_pixels(state),
            "validation_losses": state["validation_losses"],
        }

    seconds = config.updates * config.batch * ROUGH_SECONDS_PER_IMAGE
    return session.artefact(
        Job("optimise patch", "patch", key, config.updates, "updates", seconds), make
    )
