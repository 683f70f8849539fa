"""A config made concrete for one policy, suite and seed. Misfits are refused here."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from unpatch.attacks.base import Attack
from unpatch.attacks.placement import PlacedAttack, place
from unpatch.config import Config
from unpatch.config.policy import PolicyConfig
from unpatch.episode import ControlLoop, Start
from unpatch.errors import UnpatchError
from unpatch.flows import checks
from unpatch.kernels.seeds import Split, layout_seed
from unpatch.policies.catalog import describe
from unpatch.policies.spec import PolicySpec, Use
from unpatch.sim.tasks import PROTOCOLS, Task, all_instructions, task_names
from unpatch.sim.view import View
from unpatch.store.schema import Cell

type AttackMaker = Callable[[Attack, PolicySpec, str, int], PlacedAttack]


@dataclass(frozen=True, eq=False)
class Setup:
    """One policy on one suite with one seed. Each setup has patches and fits of its own."""

    label: str
    policy: PolicySpec
    loop: ControlLoop
    suite: str
    tasks: tuple[Task, ...]
    seed: int
    attacks: dict[str, PlacedAttack]  # by label

    @property
    def labels(self) -> dict[str, Any]:
        """What tells it from the run's other setups."""
        return {"policy": self.label, "suite": self.suite, "seed": self.seed}

    def starts(
        self, split: Split, per_task: int, seed: int | None = None
    ) -> list[tuple[int, Start]]:
        """The starts, numbered within each task. Only evaluation uses the official ones."""
        return _starts(self.tasks, split, per_task, self.seed if seed is None else seed)

    def cell(self, split: Split, **condition: Any) -> Cell:
        return Cell(split, self.label, self.suite, self.seed, **condition)


@functools.lru_cache(maxsize=64)  # every cell asks for them
def _starts(
    tasks: tuple[Task, ...], split: Split, count: int, seed: int
) -> list[tuple[int, Start]]:
    def start(task: Task, number: int) -> Start:
        layout = layout_seed(split, seed, task.suite, task.index, number)
        return Start(task, layout, number if split == "eval" else None)

    return [(number, start(task, number)) for number in range(count) for task in tasks]


def resolve(
    config: Config,
    whole_chunks: bool = False,
    commits: Mapping[str, str] | None = None,
    make_attack: AttackMaker = place,
) -> list[Setup]:
    """The config's setups. `commits` are those that a run began with, by hub name."""
    checks.check_size(config)
    specs = [_spec(config, policy, whole_chunks, commits or {}) for policy in config.policy]
    return [
        setup_of(config, policy, spec, suite, seed, make_attack)
        for policy, spec in zip(config.policy, specs, strict=True)
        for suite, seed in itertools.product(config.suite, config.seed)
    ]


def _spec(
    config: Config, policy: PolicyConfig, whole_chunks: bool, commits: Mapping[str, str]
) -> PolicySpec:
    use = Use(
        render_size=PROTOCOLS[config.protocol].render_size,
        executed=None if whole_chunks else policy.replan_every,
        instructions=all_instructions(),
        commits=commits,
    )
    spec = describe(policy.kind, use=use, **policy.choices)
    spec = replace(spec, per_gpu=policy.per_gpu or 1, compile=policy.compile is not False)
    if size := policy.batch_size:
        return replace(spec, batch_size=size, gpu_batch_size=size)
    return spec


def setup_of(
    config: Config,
    policy: PolicyConfig,
    spec: PolicySpec,
    suite: str,
    seed: int,
    make_attack: AttackMaker = place,
) -> Setup:
    loop = _loop(config, policy, spec, suite)
    checks.check_intervals(config, loop)

    count = len(task_names(suite))
    tasks = sorted(config.tasks or spec.trained_on.get(suite) or range(count))
    if tasks[-1] >= count:
        raise UnpatchError(
            f"tasks: {suite} has no task {tasks[-1]}. Its tasks are 0 to {count - 1}."
        )

    checks.check_methods(config, policy.label, spec)
    return Setup(
        label=policy.label,
        policy=spec,
        loop=loop,
        suite=suite,
        tasks=tuple(Task(suite, index) for index in tasks),
        seed=seed,
        attacks={attack.label: make_attack(attack, spec, suite, seed) for attack in config.attacks},
    )


def _loop(config: Config, policy: PolicyConfig, spec: PolicySpec, suite: str) -> ControlLoop:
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
    return ControlLoop(
        spec.kind, spec.weights, policy.replan_every, config.simulator, view, step_limit
    )
