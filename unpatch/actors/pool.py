"""The driver's side of the actors: starts them, feeds them, and replaces those that die or hang."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import torch
from ray.exceptions import RayError, RayTaskError

from unpatch.actors.policy_host import PolicyHost
from unpatch.actors.schedule import ATTEMPTS, SCENES_KEPT, Crash, Schedule
from unpatch.actors.simulator_host import SimulatorHost
from unpatch.episode import Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec
from unpatch.sim.tasks import Task

SIMULATORS_PER_CPU_POLICY = 4
LARGE_MODEL = 20_000_000  # parameters
HUNG_AFTER_SECONDS = 600.0


@dataclass(eq=False)
class _Policy:
    actor: Any
    loading: ray.ObjectRef
    artefacts: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Simulator:
    number: int
    actor: Any
    preparing: ray.ObjectRef
    loaded: list[Task] = field(default_factory=list)
    asked_at: float = 0.0


class Pool:
    """Needs a running Ray. Actors start when first needed, and stay for the next stage."""

    def __init__(self, workers: int, assets: Path) -> None:
        self._workers, self._assets = workers, assets
        # Ray's own count of cores ignores the affinity that taskset and SLURM set.
        self._cores = sorted(os.sched_getaffinity(0))
        self._gpus = int(ray.cluster_resources().get("GPU", 0)) if torch.cuda.is_available() else 0
        self._policy_count = 1
        self._spec: PolicySpec | None = None
        self._policies: dict[int, _Policy] = {}
        self._simulators: dict[int, _Simulator] = {}
        self.given_up: list[Crash] = []

    def run(
        self,
        spec: PolicySpec,
        waves: Sequence[Sequence[Episode]],
        artefacts: Mapping[str, Mapping[str, np.ndarray]],
    ) -> Iterator[list[Outcome]]:
        """Yields outcomes as they come, and at least every second. See `given_up` afterwards."""
        self._use(spec)
        schedule = Schedule(waves, self._workers)
        self.given_up = schedule.given_up
        numbers = range(min(self._workers, schedule.remaining))
        for number in numbers:  # all at once, since starting takes seconds
            self._simulator(number)
            self._policy(number)
        running: dict[ray.ObjectRef, tuple[_Simulator, str]] = {}
        outcomes: list[Outcome] = []
        crashes_in_a_row = 0
        while schedule.remaining:
            busy = {simulator.number for simulator, _ in running.values()}
            for number in numbers:
                if number not in busy:
                    running |= self._dispatch(number, schedule, artefacts)
            # Only now, so that simulators work while the driver writes.
            yield outcomes
            outcomes = []
            ready, _ = ray.wait(list(running), timeout=1.0)
            for reference, (simulator, profile) in list(running.items()):
                hung = time.monotonic() - simulator.asked_at > HUNG_AFTER_SECONDS
                if reference not in ready and not hung:
                    continue
                del running[reference]
                try:
                    results = ray.get(reference, timeout=1.0)
                except RayError as error:
                    results = [Crash(key, str(error)) for key in schedule.flying(simulator)]
                    self._replace(simulator)
                for result in results:
                    crashes_in_a_row = crashes_in_a_row + 1 if isinstance(result, Crash) else 0
                    if outcome := schedule.settle(simulator, result):
                        outcome.profile = profile
                        outcomes.append(outcome)
            if len(schedule.given_up) >= 10 and crashes_in_a_row >= 10 * ATTEMPTS:
                raise UnpatchError(f"Episodes keep crashing:\n{schedule.given_up[-1].message}")
        yield outcomes

    def share(self, value: Any) -> Any:
        """A stand-in for a large argument that `compute` is given many times."""
        return ray.put(value)

    def compute(self, spec: PolicySpec, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(policy, device, *arguments)`, run beside the model."""
        self._use(spec)
        return self._insist(
            lambda: ray.get(self._loaded_policy(0).actor.compute.remote(function, *arguments))
        )

    def _dispatch(
        self, number: int, schedule: Schedule, artefacts: Mapping[str, Mapping[str, np.ndarray]]
    ) -> dict[ray.ObjectRef, tuple[_Simulator, str]]:
        def ready() -> tuple[_Simulator, _Policy]:
            simulator = self._simulator(number)
            try:
                ray.get(simulator.preparing, timeout=HUNG_AFTER_SECONDS)
            except RayError:
                self._replace(simulator)
                raise
            policy = self._loaded_policy(number)
            for digest in artefacts.keys() - policy.artefacts:
                ray.get(policy.actor.add_artefact.remote(digest, dict(artefacts[digest])))
                policy.artefacts.add(digest)
            return simulator, policy

        simulator, policy = self._insist(ready)
        renderer, (batch_size, numerics) = ray.get([simulator.preparing, policy.loading])
        # A CPU pays for padding, so each simulator fills whole batches. A GPU's batch is shared.
        sharers = self._workers / self._policy_count if self._gpus else 1
        group = math.ceil(batch_size / sharers)
        new = schedule.take(simulator, simulator.loaded, capacity=2 * group)
        if not schedule.flying(simulator):
            return {}
        for task in (episode.start.task for episode in new):
            simulator.loaded = [*(t for t in simulator.loaded if t != task), task][-SCENES_KEPT:]
        simulator.asked_at = time.monotonic()
        reference = simulator.actor.advance.remote(policy.actor, group, new)
        return {reference: (simulator, f"{numerics}; {renderer}")}

    def _insist[T](self, attempt: Callable[[], T]) -> T:
        for _ in range(ATTEMPTS):
            try:
                return attempt()
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, UnpatchError):
                    raise error.cause from None
                message = str(error)
                self._drop_dead_policies()
        raise UnpatchError(f"A worker failed {ATTEMPTS} times:\n{message}")

    def _use(self, spec: PolicySpec) -> None:
        if spec != self._spec:
            while self._policies:
                ray.kill(self._policies.popitem()[1].actor)
            self._spec, self._policy_count = spec, self._copies_of(spec)

    def _copies_of(self, spec: PolicySpec) -> int:
        if self._gpus:
            return min(self._gpus, self._workers)
        if spec.parameters < LARGE_MODEL:
            return math.ceil(self._workers / SIMULATORS_PER_CPU_POLICY)
        # It is the bottleneck, and runs on one thread: a copy for each core, as memory allows.
        fitting = int(0.6 * psutil.virtual_memory().total / (4 * spec.parameters))
        return max(1, min(self._workers, fitting))

    def _policy(self, simulator_number: int) -> _Policy:
        number = simulator_number % self._policy_count
        if number not in self._policies:
            host: Any = ray.remote(num_cpus=0, num_gpus=min(self._gpus, 1))(PolicyHost)
            actor = host.remote()
            loading = actor.load.remote(self._spec, "cuda" if self._gpus else "cpu")
            self._policies[number] = _Policy(actor, loading)
        return self._policies[number]

    def _loaded_policy(self, simulator_number: int) -> _Policy:
        policy = self._policy(simulator_number)
        ray.get(policy.loading)
        return policy

    def _simulator(self, number: int) -> _Simulator:
        if number not in self._simulators:
            host: Any = ray.remote(num_cpus=1)(SimulatorHost)
            actor = host.remote()
            core = self._cores[number % len(self._cores)]
            preparing = actor.prepare.remote(number, core, self._assets)
            self._simulators[number] = _Simulator(number, actor, preparing)
        return self._simulators[number]

    def _replace(self, simulator: _Simulator) -> None:
        ray.kill(self._simulators.pop(simulator.number).actor)
        self._drop_dead_policies()

    def _drop_dead_policies(self) -> None:
        for number, policy in list(self._policies.items()):
            try:
                ray.get([policy.loading, policy.actor.check.remote()], timeout=HUNG_AFTER_SECONDS)
            except RayError:
                ray.kill(self._policies.pop(number).actor)
