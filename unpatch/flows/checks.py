"""Refuses a config that does not fit its policy or suite, before any work is done."""

from collections.abc import Iterator
from typing import Any

from unpatch.config import Config
from unpatch.defenses.catalog import FAMILIES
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
    """Counts each stage's, for one policy and seed. Evaluation is first, and bounds the others."""
    rows = 0
    for part in config.parts:
        arms = sum(defense.variant_count(part) for defense in part.defenses)
        starts = part.episodes_per_task * sum(tasks[suite] for suite in part.suites)
        rows += len(part.seeds or [0]) * len(part.attacks) * len(part.exposures) * arms * starts
    yield "evaluation", rows

    methods: list[Any] = [*config.attacks, *config.defenses]
    per_task = {"collecting frames": max(method.rollouts_per_task for method in methods)}
    for family in FAMILIES:
        per_task |= family.episodes_per_task(config)
    yield from ((stage, count * sum(tasks.values())) for stage, count in per_task.items())


def check_methods(config: Config, label: str, spec: PolicySpec) -> None:
    """Refuses an attack or defense that needs more of the policy than it gives."""
    for defense in dict.fromkeys(use.defense for use in config.uses):
        if spec.kind == "remote" and defense.edits() - {"pixels"} and not defense.needs():
            raise UnpatchError(
                f"{label} cannot be defended from here by '{defense.label}': openpi's protocol "
                "carries no activations or weights. Use defenses that edit the frames, such as "
                "repair, or load the policy locally and run `unpatch serve`."
            )
        if "residual" in defense.edits() and not spec.editable_layers:
            raise UnpatchError(f"{label} offers no activations for '{defense.label}' to defend.")
    for family in FAMILIES:
        family.check_policy(config, label, spec)
    attacked = config.all_exposures != {BENIGN}
    needs = [(a.label, set(a.needs)) for a in config.attacks if a.is_optimised() and attacked]
    for name, methods in [*needs, *((d.label, d.needs()) for d in config.defenses)]:
        if lacking := methods - spec.abilities:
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
    for family in FAMILIES:
        counts |= family.intervals(config)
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
