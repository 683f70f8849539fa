"""Keeps a simulator busy on every core of every node, as nodes and actors come and go."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError

from unpatch.actors import installation
from unpatch.actors.backlog import Backlog
from unpatch.actors.nodes import Roster, Slot, alive_nodes, simulator_slots, start_on
from unpatch.actors.policies import POLL_SECONDS, START_SECONDS, Policies, Policy
from unpatch.actors.schedule import ATTEMPTS, Crash, Schedule
from unpatch.actors.simulator_host import SimulatorHost
from unpatch.episode import Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec
from unpatch.sim.tasks import Task

SURVEY_EVERY_SECONDS = 1.0
HOPELESS_EPISODES = 10


class Settings(NamedTuple):
    most_simulators: int | None
    assets: Path | None
    hung_after: float
    backlog: Backlog  # a crash in it is an episode that was given up
    tell: Callable[[str], None]
    renderer: str


class Dispatcher:
    """Lives in one event loop, and needs a running Ray."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._schedule = settings, Schedule()
        self._roster = Roster("simulator", settings.tell)
        self._policies: Policies | None = None
        self._simulators: dict[Slot, asyncio.Task[None]] = {}
        self._news = asyncio.Event()  # of episodes to take
        self._given_up_in_a_row = 0

    async def watch(self) -> None:
        """Runs until it is cancelled, or nothing can go on."""
        known = alive_nodes()
        while True:
            nodes = alive_nodes()
            for change, some in (("joined", {*nodes} - {*known}), ("left", {*known} - {*nodes})):
                for node in some:
                    self._settings.tell(f"The node {node.name} {change}.")
            known = nodes
            if self._policies:
                self._policies.nodes = nodes
            self._fill_slots()
            await asyncio.sleep(SURVEY_EVERY_SECONDS)

    async def submit(
        self,
        spec: PolicySpec,
        waves: Sequence[Sequence[Episode]],
        artefacts: Mapping[str, Mapping[str, np.ndarray]],
    ) -> None:
        self._use(spec).offer(artefacts)
        for wave in waves:
            self._schedule.add(wave)
        self._fill_slots()
        self._announce()

    async def compute(
        self, spec: PolicySpec, function: Callable[..., Any], arguments: tuple, members: int
    ) -> Any:
        return await self._use(spec).compute(function, arguments, members)

    async def share(self, value: Any) -> Any:
        return [ray.put(value)]  # bare, it would be awaited

    def _use(self, spec: PolicySpec) -> Policies:
        """One model at a time: the last one's work must be over."""
        if not self._policies or self._policies.spec != spec:
            if self._policies:
                assert not (self._schedule.remaining or self._policies.computing)
                self._policies.stop()
            self._policies = Policies(spec, self._settings.hung_after, self._settings.tell)
        return self._policies

    def _fill_slots(self) -> None:
        for slot, task in list(self._simulators.items()):
            if task.done():
                self._simulators.pop(slot).result()
        if self._policies and self._schedule.remaining:
            slots = self._roster.usable(self._policies.nodes, simulator_slots)
            most = min(self._schedule.remaining, self._settings.most_simulators or len(slots))
            for slot in slots:
                if slot not in self._simulators and len(self._simulators) < most:
                    self._simulators[slot] = asyncio.create_task(self._live(slot))
            self._schedule.workers = max(1, len(self._simulators))

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _live(self, slot: Slot) -> None:
        """One simulator actor, from its start to its first fault."""
        assert self._policies
        settings, actor = self._settings, start_on(slot.node, SimulatorHost, num_cpus=1)
        place = (slot.number, slot.node.cores, slot.node.scenes_per_simulator)
        preparing = actor.prepare.remote(*place, settings.assets, installation.describe())
        try:
            await self._policy_for(slot)  # both take seconds to start
            renderer = await asyncio.wait_for(preparing, max(settings.hung_after, START_SECONDS))
        except (RayError, TimeoutError) as error:
            self._roster.failed(slot.node, error)
        else:
            self._roster.started(slot.node)
            await self._work(slot, actor, renderer)
        ray.kill(actor)

    async def _policy_for(self, slot: Slot) -> tuple[Policies, Policy]:
        while True:
            policies = self._policies
            assert policies
            if policy := await policies.serving(slot, list(self._simulators).index(slot)):
                return policies, policy
            await asyncio.sleep(SURVEY_EVERY_SECONDS)

    async def _work(self, slot: Slot, actor: Any, renderer: str) -> None:
        schedule = self._schedule
        loaded: list[Task] = []
        while True:
            while self._settings.backlog.is_full:
                await asyncio.sleep(POLL_SECONDS)
            if not schedule.flying(slot):
                while not schedule.has_waiting:
                    await self._news.wait()
                assert self._policies
                if slot.node not in self._policies.nodes:
                    return
                policies, policy = await self._policy_for(slot)
            try:
                advancing = self._advance(slot, actor, loaded, policies, policy)
                results = await self._patiently(advancing, policies, policy)
            except (RayError, TimeoutError) as error:
                ray.kill(actor)
                await policies.drop_if_dead(policy)
                if {slot.node, policy.slot.node} <= set(alive_nodes()):
                    self._settle(
                        slot, [Crash(key, str(error)) for key in schedule.flying(slot)], ""
                    )
                schedule.release(slot)
                self._announce()
                return
            self._settle(slot, results, f"{policy.numerics}; {renderer}")

    async def _advance(
        self, slot: Slot, actor: Any, loaded: list[Task], policies: Policies, policy: Policy
    ) -> list[Outcome | Crash]:
        schedule, scenes = self._schedule, slot.node.scenes_per_simulator
        await policies.supply(policy)
        if policies is not self._policies:
            return []
        # A CPU pays for padding, so each simulator fills whole batches. A GPU's are shared.
        sharers = schedule.workers / max(1, len(policies.slots())) if policies.on_gpus else 1
        group = math.ceil(policy.batch_size / max(1, sharers))
        new = schedule.take(slot, loaded, 2 * group, scenes)
        for task in (episode.start.task for episode in new):
            loaded[:] = [*(other for other in loaded if other != task), task][-scenes:]
        return await actor.advance.remote(policy.actor, group, new) if schedule.flying(slot) else []

    async def _patiently(self, answer: Awaitable[Any], policies: Policies, policy: Policy) -> Any:
        """Time that the policy spends on training is not the simulator's silence."""
        future, since = asyncio.ensure_future(answer), time.monotonic()
        while time.monotonic() - since < self._settings.hung_after:
            await asyncio.wait([future], timeout=1)
            if future.done():
                return future.result()
            if policy.slot in policies.computing:
                since = time.monotonic()
        future.cancel()
        raise TimeoutError(f"A worker was silent for {self._settings.hung_after:g} s.")

    def _settle(self, slot: Slot, results: Sequence[Outcome | Crash], profile: str) -> None:
        for result in results:
            final = self._schedule.settle(slot, result)
            if isinstance(final, Outcome):
                final.profile, self._given_up_in_a_row = profile, 0
            elif final:
                self._given_up_in_a_row += 1
                if self._given_up_in_a_row == HOPELESS_EPISODES:
                    raise UnpatchError(
                        f"Episodes keep crashing, {ATTEMPTS} times each:\n{final[1]}"
                    )
            if final:
                self._settings.backlog.put(final)
            else:
                self._announce()
