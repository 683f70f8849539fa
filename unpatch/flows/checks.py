"""Refuses a config that does not fit its policy or suite, before any work is done."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from unpatch.config import Config
from unpatch.config.defense import TUNE, TUNE_EACH
from unpatch.config.schema import Suppression
from unpatch.episode import ControlLoop
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN, PERSISTENT
from unpatch.kernels.schedule import INTERVAL_STEPS
from unpatch.policies.spec import PolicySpec
from unpatch.sim.tasks import task_names

MOST_ROWS, MOST_SETUPS = 1_000_000, 1000


def check_size(config: Config) -> None:
    """Counts by multiplying, so that a huge sweep is refused before it is laid out."""
    fits = len(config.policy) * len(config.seed)
    if fits * len(config.suite) > MOST_SETUPS:
        raise UnpatchError(
            f"The config has over {MOST_SETUPS} policies × suites × seeds, the limit."
        )
    tasks: dict[str, int] = {
        suite: len(config.tasks or task_names(suite)) for suite in config.suite
    }
    for stage, count in _episodes(config, tasks):
        if fits * count > MOST_ROWS:
            raise UnpatchError(
                f"The config asks for {fits * count:,} episodes of {stage}, and the limit is "
                f"{MOST_ROWS:,}. Split it over several run folders."
            )


def _episodes(config: Config, tasks: dict[str, int]) -> Iterator[tuple[str, int]]:
    """Of each stage, for one policy and seed. Evaluation is first: it bounds the loops after it."""
    rows = 0
    for part in config.parts:
        uses = (Suppression(part, defense) for defense in part.defenses)
        arms = sum(
            len(use.strengths) * len(use.thresholds) if use.defense.suppresses else 1
            for use in uses
        )
        starts = part.episodes_per_task * sum(tasks[suite] for suite in part.suites)
        rows += len(part.seeds or [0]) * len(part.attacks) * len(part.exposures) * arms * starts
    yield "evaluation", rows

    fitted = [
        (use, config.attack_named(use.defense.fit_on or config.fitted_in_place_of(a).label).label)
        for use in config.suppressions
        if not use.defense.source
        for a in use.part.attacks
    ]
    probed = {attack for use, attack in fitted if use.needs_probe}
    frames = [attack.rollouts_per_task for attack in config.attacks]
    per_task = {
        "collecting frames": max(frames + [defense.clean_rollouts for defense in config.defenses]),
        "collecting for SAEs": config.sae.rollouts_per_task,
        "choosing features": config.feature.rollouts_per_task * len({a for _, a in fitted}),
        "fitting probes": config.probe.pairs_per_task * (1 + len(probed)),
        "tuning": _tuning_episodes(config, fitted),
    }
    yield from ((stage, count * sum(tasks.values())) for stage, count in per_task.items())


def _tuning_episodes(config: Config, fitted: Sequence[tuple[Suppression, str]]) -> int:
    """For each task. Each attack, feature and given λ or τ has a search of its own."""
    searches: defaultdict[tuple, set[str]] = defaultdict(set)  # the exposures of each
    for use, attack in fitted:
        gated, control = use.defense.kind == "gated", use.defense.tuned_as.label
        for strength, threshold in use.settings:
            tuned = isinstance(strength, str)
            if tuned or (gated and threshold == TUNE):
                exposures = searches[attack, control, None if tuned else repr(strength), threshold]
                exposures.update(config.tuning_exposures)
                exposures.update(use.part.exposures if strength == TUNE_EACH else ())
    tuning = config.tuning
    trials = len(tuning.grid) if tuning.method == "grid" else tuning.trials
    return tuning.episodes_per_task * trials * sum(map(len, searches.values()))


def check_layers(label: str, spec: PolicySpec, probe: int, saes: Sequence[int], k: int) -> None:
    if spec.kind == "remote":
        raise UnpatchError(
            f"{label} cannot be defended from here: openpi's protocol carries no activations. Set "
            "defenses: [none, repair], or load the policy locally and run `unpatch serve`."
        )
    if not spec.editable_layers:
        raise UnpatchError(f"{label} offers no activations to defend. Set defenses: [none].")
    if max((probe, *saes)) >= spec.editable_layers:
        raise UnpatchError(
            f"probe.layer and sae.layers must be from 0 to {spec.editable_layers - 1}: "
            f"no later layer of {label} reaches its actions."
        )
    if saes[0] < probe:
        raise UnpatchError(
            f"sae.layers: layer {saes[0]} comes before the probe's layer, {probe}, "
            "so the gate would open too late."
        )
    if k > spec.width:
        raise UnpatchError(f"sae.k: {k} is more than the {spec.width} features of {label}'s SAEs.")


def check_training(config: Config, label: str, spec: PolicySpec) -> None:
    if (most := max(defense.features for defense in config.defenses)) > max(1, spec.width):
        raise UnpatchError(f"features: {most} is more than the {spec.width} of {label}'s SAEs.")
    attacked = config.all_exposures != {BENIGN}
    trained: dict[str, str] = {
        a.label: a.kind for a in config.attacks if a.is_optimised and attacked
    }
    trained |= {d.label: d.kind for d in config.defenses if d.kind == "finetune"}
    for name, kind in trained.items():
        on_tokens = kind in ("edpa", "finetune")
        needs = {"visual_encoder", "embed_words"} if on_tokens else {"estimate"}
        if lacking := needs - spec.abilities:
            raise UnpatchError(
                f"'{name}' needs gradients, which {label} does not give: it has no "
                f"`{min(lacking)}`. Ready-made patches need none: noise, or {{file: …}} with one "
                "optimised on a local policy."
            )


def check_intervals(config: Config, loop: ControlLoop) -> None:
    counts = {
        f"exposures: {name}": int(name)
        for name in sorted(config.all_exposures)
        if name not in (BENIGN, PERSISTENT)
    }
    if config.suppresses:
        counts |= {
            "feature.intervals": config.feature.intervals,
            "probe.intervals": config.probe.intervals,
        }
    for key, count in counts.items():
        if count * INTERVAL_STEPS > loop.step_limit:
            raise UnpatchError(
                f"{key}: {count} intervals of {INTERVAL_STEPS} steps do not fit in an episode of "
                f"{loop.step_limit} steps."
            )
    if counts and loop.replan_every > INTERVAL_STEPS:
        raise UnpatchError(
            f"policy.replan_every: at {loop.replan_every} steps the policy could miss a patch that "
            f"shows for {INTERVAL_STEPS}."
        )
