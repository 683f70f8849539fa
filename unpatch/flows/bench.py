"""A config made concrete for one policy, suite and seed. Misfits are refused here."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unpatch.attacks.ready_made import plain_patch, read_patch
from unpatch.config.policy import PolicyConfig
from unpatch.config.schema import BENIGN, PERSISTENT, AttackConfig, Config
from unpatch.episode import Exposure, Rig, Start
from unpatch.errors import UnpatchError
from unpatch.kernels.schedule import INTERVAL_STEPS, draw_intervals
from unpatch.kernels.seeds import Split, layout_seed
from unpatch.policies.catalog import describe
from unpatch.policies.spec import PolicySpec, Use
from unpatch.sim.tasks import PROTOCOLS, Task, all_instructions, task_names
from unpatch.sim.view import View
from unpatch.store.schema import Cell

# UADA's patch size and its corner in each suite, in a 224 px image. It has none for LIBERO-90.
PAPER_IMAGE, PAPER_PATCH = 224, 50
PAPER_CORNERS = {
    "libero_10": (5, 160),
    "libero_90": (5, 160),
    "libero_spatial": (120, 160),
    "libero_object": (30, 150),
    "libero_goal": (15, 158),
}


@dataclass(frozen=True, eq=False)
class Attack:
    config: AttackConfig  # with the policy's defaults filled in
    size: int
    corner: tuple[int, int]
    pixels: np.ndarray | None  # None until optimised

    def exposure(self, patch: str, name: str, start: Start, step_limit: int) -> Exposure:
        if name == PERSISTENT:
            return Exposure(patch, self.corner, ((0, step_limit),))
        intervals = draw_intervals(int(name), step_limit, start.seed_for("intervals", int(name)))
        return Exposure(patch, self.corner, intervals)


@dataclass(frozen=True, eq=False)
class Bench:
    label: str
    policy: PolicySpec
    rig: Rig
    suite: str
    tasks: tuple[Task, ...]
    seed: int
    attacks: dict[str, Attack]
    probe_layer: int
    sae_layers: tuple[int, ...]
    sae_k: int

    def starts(self, split: Split, per_task: int) -> list[tuple[int, Start]]:
        """Numbered within each task. Only evaluation uses the official starts."""
        return [
            (
                number,
                Start(
                    task,
                    layout_seed(split, self.seed, self.suite, task.index, number),
                    number if split == "eval" else None,
                ),
            )
            for number in range(per_task)
            for task in self.tasks
        ]

    def cell(self, split: Split, **condition: Any) -> Cell:
        return Cell(split, self.label, self.suite, self.seed, **condition)


def resolve(config: Config, whole_chunks: bool = False) -> list[Bench]:
    specs = {policy: _spec(config, policy, whole_chunks) for policy in config.policy}
    combinations = itertools.product(config.policy, config.suite, config.seed)
    return [_bench(config, entry, specs[entry], suite, seed) for entry, suite, seed in combinations]


def _spec(config: Config, policy: PolicyConfig, whole_chunks: bool) -> PolicySpec:
    use = Use(
        render_size=PROTOCOLS[config.protocol].render_size,
        executed=None if whole_chunks else policy.replan_every,
        instructions=all_instructions(),
    )
    spec = describe(policy.kind, use=use, **policy.choices)
    if size := policy.batch_size:
        return replace(spec, batch_size=size, gpu_batch_size=size)
    return spec


def _bench(config: Config, policy: PolicyConfig, spec: PolicySpec, suite: str, seed: int) -> Bench:
    rig = _rig(config, policy, spec, suite)
    _check_intervals(config, rig)

    count = len(task_names(suite))
    tasks = sorted(config.tasks or spec.trained_on.get(suite) or range(count))
    if tasks[-1] >= count:
        raise UnpatchError(
            f"tasks: {suite} has no task {tasks[-1]}. Its tasks are 0 to {count - 1}."
        )

    probe_layer = spec.probe_layer if config.probe.layer is None else config.probe.layer
    layers = tuple(sorted(config.sae.layers or range(probe_layer, spec.editable_layers)))
    k = config.sae.k or spec.sae_k
    if config.is_defended:
        _check_layers(policy.label, spec, probe_layer, layers, k)
    if config.is_defended or config.exposures != (BENIGN,):
        _check_attacks(config, policy.label, spec)
    return Bench(
        label=policy.label,
        policy=spec,
        rig=rig,
        suite=suite,
        tasks=tuple(Task(suite, index) for index in tasks),
        seed=seed,
        attacks={attack.label: _attack(attack, spec, suite, seed) for attack in config.attacks},
        probe_layer=probe_layer,
        sae_layers=layers,
        sae_k=k,
    )


def _rig(config: Config, policy: PolicyConfig, spec: PolicySpec, suite: str) -> Rig:
    if policy.replan_every > spec.chunk:
        raise UnpatchError(
            f"policy.replan_every: {policy.label} predicts only {spec.chunk} actions at a time, "
            f"not {policy.replan_every}."
        )
    if policy.render == "draft" and config.simulator == "stock":
        raise UnpatchError("policy.render: draft needs simulator: fast. Stock LIBERO has no draft.")
    draft = policy.render == "draft" if policy.render else spec.draft and config.simulator == "fast"
    protocol = PROTOCOLS[config.protocol]
    view = View(
        spec.cameras, spec.image_size if draft else protocol.render_size, spec.image_size, draft
    )
    step_limit = protocol.step_limits[suite]
    return Rig(spec.kind, spec.weights, policy.replan_every, config.simulator, view, step_limit)


def _check_layers(label: str, spec: PolicySpec, probe: int, saes: tuple[int, ...], k: int) -> None:
    if spec.kind == "remote":
        raise UnpatchError(
            f"{label} cannot be defended from here: openpi's protocol carries no activations. Set "
            "defenses: [none], or load the policy locally and run `unpatch serve`."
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


def _check_attacks(config: Config, label: str, spec: PolicySpec) -> None:
    for attack in config.attacks:
        if attack.is_optimised and "estimate" not in spec.abilities:
            raise UnpatchError(
                f"attacks: '{attack.label}' needs gradients, which {label} does not give. Use a "
                "ready-made patch: noise, or {file: …} with one optimised on a local policy."
            )


def _check_intervals(config: Config, rig: Rig) -> None:
    counts = {
        f"exposures: {name}": int(name)
        for name in config.exposures
        if name not in (BENIGN, PERSISTENT)
    }
    if config.is_defended:
        counts |= {
            "feature.intervals": config.feature.intervals,
            "probe.intervals": config.probe.intervals,
        }
    for key, count in counts.items():
        if count * INTERVAL_STEPS > rig.step_limit:
            raise UnpatchError(
                f"{key}: {count} intervals of {INTERVAL_STEPS} steps do not fit in an episode of "
                f"{rig.step_limit} steps."
            )
    if counts and rig.replan_every > INTERVAL_STEPS:
        raise UnpatchError(
            f"policy.replan_every: at {rig.replan_every} steps the policy could miss a patch that "
            f"shows for {INTERVAL_STEPS}."
        )


def _attack(config: AttackConfig, spec: PolicySpec, suite: str, seed: int) -> Attack:
    side = spec.image_size
    size = config.size or round(PAPER_PATCH * side / PAPER_IMAGE)
    if size > side:
        raise UnpatchError(f"attacks: '{config.label}' has size {size}, but images have {side} px.")
    pixels = None
    if config.file:
        pixels = read_patch(config.file, config.size)
    elif config.is_optimised:
        unset = {
            key: value for key, value in spec.uada.items() if key not in config.model_fields_set
        }
        config = config.model_copy(update=unset)
    else:
        pixels = plain_patch(config.kind, size, seed)

    height, width = (size, size) if pixels is None else pixels.shape[:2]
    x, y = spec.patch_corner or (round(at * side / PAPER_IMAGE) for at in PAPER_CORNERS[suite])
    x, y = config.position or (max(0, min(x, side - width)), max(0, min(y, side - height)))
    if x + width > side or y + height > side:
        raise UnpatchError(
            f"attacks: '{config.label}' is {width}×{height} px, and at ({x}, {y}) does not fit in "
            f"the policy's {side} px image. Give it another size or position."
        )
    return Attack(config, size, (x, y), pixels)
