"""The attack stage: a patch, optimised unless it is ready made, and when it shows."""

import math
from dataclasses import MISSING, fields, replace
from typing import Any

from unpatch.attacks.recipe import Recipe
from unpatch.config.attack import EVASION, EVASIVE_PACE
from unpatch.episode import Exposure, Protection, Start
from unpatch.fields import BENIGN
from unpatch.flows.finetune import finetuned
from unpatch.flows.frames import Origin, frames_from, shared_frames
from unpatch.flows.patch_files import as_pngs
from unpatch.flows.patches import Attack
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, once, recipe_key
from unpatch.flows.setup import Setup
from unpatch.flows.training import rough_seconds, train_in_parts
from unpatch.kernels.seeds import Split
from unpatch.store.artefacts import Artefact, make_artefact


@once
def exposed_starts(
    session: Session,
    setup: Setup,
    attack: Attack,
    exposure: str,
    split: Split,
    per_task: int,
    seed: int | None = None,
) -> list[tuple[int, Start, Exposure | None]]:
    starts = setup.starts(split, per_task, seed)
    if exposure == BENIGN:
        return [(number, start, None) for number, start in starts]
    digest, limit = patch(session, setup, attack).digest, setup.loop.step_limit
    with session.turn_at("exposures"):  # side by side, threads would draw the same intervals
        return [(n, start, attack.exposure(digest, exposure, start, limit)) for n, start in starts]


@once
def patch(session: Session, setup: Setup, attack: Attack) -> Artefact:
    """Holds nothing but `pixels`, so that equal patches share their episodes."""
    pixels, name, text, facts = attack.pixels, attack.config.label, "", {}
    if attack.recipe:
        optimised = _strongest(session, setup, attack)
        if not optimised.arrays:
            return optimised
        pixels = optimised["pixels"]
        facts = {
            "updates": attack.recipe.updates,
            "losses": optimised["validation_losses"].tolist(),
        }
        if "nad" in optimised.arrays:
            facts["nad"] = float(optimised["nad"])
            text = f"Patch {name}: NAD {facts['nad']:.1%} on held-out frames"
            text += f", through {attack.config.against}." if attack.config.against else "."
    result = session.hold(make_artefact({"pixels": pixels}))
    place = {"digest": result.digest, "corner": attack.corner}
    session.found(setup, text, about="patch", attack=name, subject=name, **place, **facts)
    if isinstance(session, Runner):
        _export(session, setup, name, result)
    return result


def _export(runner: Runner, setup: Setup, name: str, patch: Artefact) -> None:
    runner.store.put("pixels", patch.digest, patch.arrays)  # for figures and videos
    for file, content in as_pngs(
        name, patch, setup.policy.cameras, setup.policy.image_size
    ).items():
        (runner.folder.path / "patches" / file).write(content)


def _strongest(session: Session, setup: Setup, attack: Attack) -> Artefact:
    """An adaptive attack makes a patch for each weight on evasion, each with the whole budget."""
    from unpatch.flows.tuned_arms import final_protection  # which needs the plain attack's patch

    config, recipe = attack.config, attack.recipe
    assert recipe
    defense = session.config.defense_named(config.against) if config.against else None
    if not defense or defense.kind == "finetune":
        encoder = finetuned(session, setup, defense) if defense else None
        return _optimised(session, setup, attack, recipe, encoder)
    protection = final_protection(session, setup, attack, defense)
    if not protection:  # tuning switched it off
        return _optimised(session, setup, attack, recipe, None)
    slower = replace(recipe, learning_rate=EVASIVE_PACE * recipe.learning_rate)
    weights = config.evasion or EVASION[defense.kind]
    recipes = [replace(slower, evasion=weight) if weight else recipe for weight in weights]
    patches = session.each(lambda own: _optimised(session, setup, attack, own, protection), recipes)
    return max(patches, key=lambda patch: float(patch.arrays.get("nad", math.inf)))


def _optimised(
    session: Session,
    setup: Setup,
    attack: Attack,
    recipe: Recipe,
    against: Artefact | Protection | None,
) -> Artefact:
    """Against an encoder's weights, a defense, or the policy as it is."""
    config = attack.config
    origin = Origin(setup, config.frames, config.rollouts_per_task)
    # Settings at their defaults are left out, so that a new one changes no stored patch's key.
    settings = {
        field.name: getattr(recipe, field.name)
        for field in fields(recipe)
        if field.default is MISSING or getattr(recipe, field.name) != field.default
    }
    if recipe.evasion and any(cameras := recipe.camouflaged_as(len(setup.policy.cameras))):
        settings["camouflaged_as"] = cameras
    if against:
        settings["against"] = against.text if isinstance(against, Protection) else against.digest
    key = recipe_key(recipe.kind, frames_from(session, origin).identity, settings)
    seconds = rough_seconds(setup, recipe)
    job = Job(f"optimise {config.label}", "patch", key, recipe.updates, "updates", seconds)

    def make(runner: Runner) -> dict[str, Any]:
        from unpatch.attacks.optimiser import optimise
        from unpatch.defenses.adaptive import optimise_against

        train: Any = optimise
        if isinstance(against, Protection):
            train, opponent = optimise_against, _shared_defense(runner, against)
        else:
            opponent = runner.pool.share(dict(against.arrays) if against else {})
        given = (key, shared_frames(runner, origin), recipe, opponent)
        state = train_in_parts(runner, setup, job, recipe.batch, train, *given)
        return {name: state[name] for name in ("pixels", "validation_losses", "nad")}

    return session.artefact(job, make)


@once
def _shared_defense(runner: Any, protection: Protection) -> Any:
    arrays = [dict(runner.artefacts[digest].arrays) for digest in protection.artefacts]
    return runner.pool.share((protection, arrays))
