"""The stage that makes an attack's patch, which it optimises unless the attack draws it."""

from dataclasses import replace
from typing import Any

from unpatch.artefact import Artefact
from unpatch.attacks.pictures import as_pngs
from unpatch.attacks.placement import PlacedAttack
from unpatch.attacks.recipe import Recipe
from unpatch.defenses.context import Job, job_key, stage
from unpatch.episode import FittedDefense
from unpatch.findings import PatchFinding
from unpatch.flows.arms import fitted_defense, tuned_arm
from unpatch.flows.scope import Scope

EVASIVE_PACE = 0.2  # of the learning rate: a patch in hiding has less room to move


@stage("attack")
def patch(scope: Scope, attack: PlacedAttack) -> Artefact:
    """It holds nothing but `pixels`, so that equal patches share their episodes."""
    pixels, name, against = attack.pixels, attack.label, attack.entry.against
    facts: dict[str, Any] = {}
    if attack.recipe:
        optimised = _strongest(scope, attack, attack.recipe)
        pixels, losses = optimised["pixels"], optimised["validation_losses"].tolist()
        facts = {"updates": attack.recipe.updates, "losses": losses}
        if "nad" in optimised.arrays:  # format 1 did not store it
            facts["nad"] = float(optimised["nad"])
            facts["text"] = f"Patch {name}: NAD {facts['nad']:.1%} on held-out frames"
            facts["text"] += f", through {against}." if against else "."
    result = scope.keep({"pixels": pixels})
    facts |= {"digest": result.digest, "corner": attack.corner}
    scope.note(PatchFinding(attack=name, subject=name, **facts))
    if scope.session.writes:
        scope.session.store.put("pixels", result.digest, result.arrays)  # for figures and videos
        pictures = as_pngs(name, result, scope.policy.cameras, scope.policy.image_size)
        for file, content in pictures.items():
            (scope.session.folder.path / "patches" / file).write(content)
    return result


def opponent_of(scope: Scope, attack: PlacedAttack) -> FittedDefense | None:
    """The defense as an adaptive patch meets it in evaluation. Tuning may have switched it off."""
    variant, exposure = scope.config.faced_by(attack.entry)
    return fitted_defense(scope, tuned_arm(scope, attack, exposure, variant))


def _strongest(scope: Scope, attack: PlacedAttack, recipe: Recipe) -> Artefact:
    """An adaptive attack makes a patch for each weight on evasion, each with the whole budget."""
    if not (attack.entry.against and (opponent := opponent_of(scope, attack))):
        return _optimised(scope, attack, recipe, None)
    slower = replace(recipe, learning_rate=EVASIVE_PACE * recipe.learning_rate)
    weights = attack.entry.evasion or scope.session.defenses[opponent.text].evasion_weights
    recipes = [replace(slower, evasion=weight) if weight else recipe for weight in weights]
    patches = scope.each(lambda recipe: _optimised(scope, attack, recipe, opponent), recipes)
    return max(patches, key=lambda patch: float(patch["nad"]))


def _optimised(
    scope: Scope, attack: PlacedAttack, recipe: Recipe, opponent: FittedDefense | None
) -> Artefact:
    method, session = attack.settings, scope.session
    frames = scope.frames(method.frames, method.rollouts_per_task, "patch")
    settings = recipe.identity | method.identity
    if recipe.evasion and any(cameras := recipe.camouflaged_as(len(scope.policy.cameras))):
        settings["camouflaged_as"] = cameras
    if opponent:
        settings["against"] = session.defenses[opponent.text].key_as_opponent(opponent.artefacts)
    key = job_key(recipe.kind, frames.identity, settings)
    seconds = recipe.rough_seconds(scope.policy.parameters)
    job = Job(f"optimise {attack.label}", "patch", key, recipe.updates, "updates", seconds)

    def make() -> dict[str, Any]:
        from unpatch.attacks.optimiser import optimise
        from unpatch.defenses.adaptive import optimise_against

        train: tuple[Any, ...] = (optimise,)
        if opponent:
            arrays = [dict(session.artefacts[digest].arrays) for digest in opponent.artefacts]
            fitted = session.once(opponent, lambda: session.pool.share((opponent.text, arrays)))
            train = (optimise_against, session.defenses[opponent.text], fitted)
        given: Any = (*train, key, frames, method, recipe)
        spreads = not method.overrides("update")  # its own optimiser would see one GPU's share
        state = scope.train(job, *given, batch=recipe.batch, spreads=spreads)
        return {name: state[name] for name in ("pixels", "validation_losses", "nad")}

    return scope.artefact(job, make)
