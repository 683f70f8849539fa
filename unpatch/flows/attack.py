"""The attack stage: a patch, optimised unless it is ready made, and when it shows."""

import io
import re
from dataclasses import MISSING, fields
from typing import Any

from PIL import Image

from unpatch.config.fields import BENIGN
from unpatch.episode import Exposure, Start
from unpatch.flows.bench import Bench
from unpatch.flows.finetune import finetuned
from unpatch.flows.patches import Attack
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, once, recipe_key
from unpatch.flows.training import frames_from, rough_seconds, shared_frames, train_in_parts
from unpatch.kernels.seeds import Split
from unpatch.store.artefacts import Artefact, make_artefact


@once
def exposed_starts(
    session: Session,
    bench: Bench,
    attack: Attack,
    exposure: str,
    split: Split,
    per_task: int,
    seed: int | None = None,
) -> list[tuple[int, Start, Exposure | None]]:
    starts = bench.starts(split, per_task, seed)
    if exposure == BENIGN:
        return [(number, start, None) for number, start in starts]
    digest, limit = patch(session, bench, attack).digest, bench.rig.step_limit
    with session.turn_at("exposures"):  # side by side, threads would draw the same intervals
        return [(n, start, attack.exposure(digest, exposure, start, limit)) for n, start in starts]


@once
def patch(session: Session, bench: Bench, attack: Attack) -> Artefact:
    """Holds nothing but `pixels`, so that equal patches share their episodes."""
    pixels, name, text, facts = attack.pixels, attack.config.label, "", {}
    if attack.recipe:
        optimised = _optimised(session, bench, attack)
        if not optimised.arrays:
            return optimised
        pixels = optimised["pixels"]
        facts = {
            "updates": attack.recipe.updates,
            "losses": optimised["validation_losses"].tolist(),
        }
        if "nad" in optimised.arrays:
            facts["nad"] = float(optimised["nad"])
            text = f"Patch {name}: NAD {facts['nad']:.1%} on held-out frames."
    result = session.hold(make_artefact({"pixels": pixels}))
    place = {"digest": result.digest, "corner": attack.corner}
    session.found(bench, text, about="patch", attack=name, subject=name, **place, **facts)
    if isinstance(session, Runner):
        _export(session, bench, name, result)
    return result


def _export(runner: Runner, bench: Bench, name: str, patch: Artefact) -> None:
    pixels, stem = patch["pixels"], re.sub(r"\W+", "_", name)[:40] + f"-{patch.digest[:8]}"
    runner.store.put("pixels", patch.digest, patch.arrays)  # for figures and videos
    pictures = {stem: pixels}
    if pixels.ndim == 4:
        names = (f"{stem}-{camera}" for camera in bench.policy.cameras)
        pictures = {name: own for name, own in zip(names, pixels, strict=True) if own.any()}
    for stem, own in pictures.items():
        picture = io.BytesIO()
        Image.fromarray(own).save(picture, "png")
        (runner.folder.path / "patches" / f"{stem}.png").write(picture.getvalue())


def _optimised(session: Session, bench: Bench, attack: Attack) -> Artefact:
    config, recipe = attack.config, attack.recipe
    assert recipe
    source = (bench, config.frames, config.rollouts_per_task)
    # Settings at their defaults are left out, so that a new one changes no stored patch's key.
    settings = {
        field.name: getattr(recipe, field.name)
        for field in fields(recipe)
        if field.default is MISSING or getattr(recipe, field.name) != field.default
    }
    weights: Any = {}
    if config.against:
        encoder = finetuned(session, bench, session.config.defense_named(config.against))
        settings["against"], weights = encoder.digest, dict(encoder.arrays)
    key = recipe_key(recipe.kind, frames_from(session, *source).identity, settings)
    seconds = rough_seconds(bench, recipe)
    job = Job(f"optimise {config.label}", "patch", key, recipe.updates, "updates", seconds)

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.attacks.optimiser import optimise

        given = (key, shared_frames(runner, source), recipe, runner.pool.share(weights))
        state = train_in_parts(runner, bench, job, recipe.batch, optimise, *given)
        return {name: state[name] for name in ("pixels", "validation_losses", "nad")}

    return session.artefact(job, make)
