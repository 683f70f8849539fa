"""Keeps a simulator busy on every core of every node, as nodes and actors come and go."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from unpatch.actors import gpus, installation
from unpatch.actors.backlog import Backlog
from unpatch.actors.demand import Demand
from unpatch.actors.nodes import Roster, Wait, alive_nodes, run_on, start_on, users_fault
from unpatch.actors.placement import Node, Room, Slot, room_on, simulator_slots
from unpatch.actors.policies import POLL_SECONDS, START_SECONDS, Policies, Policy
from unpatch.actors.schedule import ATTEMPTS, Crash, Schedule
from unpatch.actors.simulator_host import SimulatorHost
from unpatch.actors.training import Training
from unpatch.episode import Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec
from unpatch.rollout.startup import numeric_profile
from unpatch.sim.tasks import Task

SURVEY_EVERY_SECONDS = 1.0
HOPELESS_EPISODES = 10
EPISODES_WORTH_A_CORE = 20  # of a node that takes minutes to come


class Settings(NamedTuple):
    most_simulators: int | None
    assets: Path | None
    hung_after: float
    backlog: Backlog  # a crash in it is an episode that was given up
    tell: Callable[[str], None]
    renderer: str


@dataclass(eq=False)
class _Simulator:
    slot: Slot
    actor: Any
    scenes: int  # that it may keep loaded
    renderer: str = ""
    loaded: list[Task] = field(default_factory=list)  # the latest last
    # Whom it asks, and at which of their `changes` that was chosen.
    policies: Policies = field(init=False)
    policy: Policy = field(init=False)
    chosen_at: int = 0


class Dispatcher:
    """Lives in one event loop, and needs a running Ray."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._schedule = settings, Schedule()
        self._roster = Roster("simulator", settings.hung_after, settings.tell)
        self._demand = Demand()
        self._wait: Wait | None = None
        self._on_its_gpus: dict[Node, asyncio.Future[int]] = {}  # how many simulators may draw
        self._policies: Policies | None = None
        self._simulators: dict[Slot, asyncio.Task[None]] = {}
        self._news = asyncio.Event()  # of episodes to take
        self._given_up_in_a_row = 0

    async def watch(self) -> None:
        """Runs until it is cancelled, or nothing can go on."""
        known = alive_nodes()
        with contextlib.closing(self._demand):
            while True:
                known = self._survey(known)
                await asyncio.sleep(SURVEY_EVERY_SECONDS)

    async def submit(
        self,
        spec: PolicySpec,
        blocks: Sequence[Sequence[Episode]],
        artefacts: Mapping[str, Any],
    ) -> None:
        self._use(spec).offer(artefacts)
        self._schedule.one_at_a_time = spec.one_at_a_time
        for block in blocks:
            self._schedule.add(block)
        self._fill_slots()
        self._announce()

    async def compute(
        self,
        spec: PolicySpec,
        function: Callable[..., Any],
        arguments: tuple,
        members: int,
        training: Training | None,
    ) -> Any:
        return await self._use(spec).compute(function, arguments, members, training)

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

    def _survey(self, known: list[Node]) -> list[Node]:
        nodes = alive_nodes()
        for change, some in (("joined", {*nodes} - {*known}), ("left", {*known} - {*nodes})):
            for node in some:
                self._settings.tell(f"The node {node.name} {change}.")
        if self._policies:
            self._policies.nodes = nodes
            self._policies.changes += nodes != known
            self._fill_slots()
            self._ask_for_nodes(self._policies)
        return nodes

    def _fill_slots(self) -> None:
        for slot, task in list(self._simulators.items()):
            if task.done():
                self._simulators.pop(slot).result()
        if self._policies and self._schedule.remaining:
            slots = self._slots(self._policies)
            for slot in slots:
                if slot not in self._simulators and len(self._simulators) < self._wanted(1):
                    self._simulators[slot] = asyncio.create_task(self._live(slot))
            self._schedule.workers = max(1, len(self._simulators))

    def _wanted(self, episodes_each: int) -> int:
        most = 1 if self._schedule.one_at_a_time else self._settings.most_simulators or math.inf
        return int(min(most, math.ceil(self._schedule.remaining / episodes_each)))

    def _slots(self, policies: Policies) -> list[Slot]:
        policies.slots()  # which settles whether they are on GPUs

        def count_on(node: Node) -> int:
            return self._room_on(node, policies).simulators

        return self._roster.usable(policies.nodes, lambda nodes: simulator_slots(nodes, count_on))

    def _room_on(self, node: Node, policies: Policies) -> Room:
        room, memory = room_on(node, policies.spec, policies.on_gpus), "memory"
        if self._settings.renderer == "gpu":
            room = room._replace(scenes=1)
            survey = self._on_its_gpus.get(node)
            if survey and survey.done() and not survey.exception():
                room, memory = min((room, memory), (Room(survey.result(), 1), "GPU memory"))
        if room.simulators < min(node.cores, self._wanted(1)):
            self._roster.tell_once(
                f"{node.name} has {node.cores} cores, but {memory} for only {room.simulators} "
                "simulators."
            )
        return room

    def _ask_for_nodes(self, policies: Policies) -> None:
        """Tells an autoscaler what the work could use, and the user what it cannot go without."""
        nodes, remaining = policies.nodes, self._schedule.remaining
        has = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
        hosts = policies.jobs + bool(remaining)
        cores = self._wanted(EPISODES_WORTH_A_CORE)
        self._demand.update(has, (cores, hosts) if policies.on_gpus else (max(cores, hosts), 0))
        if hosts and not policies.slots() and policies.on_gpus:
            what = "a node with a GPU"
        elif (remaining or (hosts and not policies.on_gpus)) and not has[0]:
            what = "a node with cores"
        else:
            self._wait = None
            return
        if not self._wait or self._wait.what != what:
            self._wait = Wait(what, self._settings.hung_after, self._settings.tell)
        self._wait.check()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _live(self, slot: Slot) -> None:
        """One simulator actor, from its start to its first fault."""
        assert self._policies
        settings, node, actor = self._settings, slot.node, None
        patience = max(settings.hung_after, START_SECONDS)
        try:
            if settings.renderer == "gpu" and slot.number >= await self._renderers_on(node):
                return
            actor = start_on(node, SimulatorHost, num_cpus=1)
            simulator = _Simulator(slot, actor, self._room_on(node, self._policies).scenes)
            place = (slot.number, node.cores, simulator.scenes, settings.renderer, settings.assets)
            preparing = asyncio.ensure_future(actor.prepare.remote(*place, installation.describe()))
            # Both take seconds to start.
            placed, _ = await asyncio.gather(
                self._roster.placed(slot, actor, "a core"), self._choose_policy(simulator)
            )
            if placed:
                simulator.renderer = await asyncio.wait_for(preparing, patience)
                self._roster.started(node)
                await self._work(simulator)
        except (RayError, TimeoutError) as error:
            self._on_its_gpus.pop(node, None)
            self._roster.failed(node, error)
        if actor:
            ray.kill(actor)
        self._announce()

    async def _renderers_on(self, node: Node) -> int:
        if node not in self._on_its_gpus:
            survey = run_on(node, gpus.renderers_that_fit, node.gpus)
            self._on_its_gpus[node] = asyncio.ensure_future(asyncio.wait_for(survey, START_SECONDS))
        return await asyncio.shield(self._on_its_gpus[node])

    async def _choose_policy(self, simulator: _Simulator) -> None:
        slot = simulator.slot
        while True:
            assert self._policies
            policies, simulator.chosen_at = self._policies, self._policies.changes
            if policy := await policies.serving(slot, list(self._simulators).index(slot)):
                simulator.policies, simulator.policy = policies, policy
                return
            await asyncio.sleep(SURVEY_EVERY_SECONDS)

    async def _work(self, simulator: _Simulator) -> None:
        schedule, slot = self._schedule, simulator.slot
        while True:
            while self._settings.backlog.is_full:
                await asyncio.sleep(POLL_SECONDS)
            if not schedule.flying(slot):
                while not schedule.has_waiting:
                    await self._news.wait()
                assert self._policies
                if slot.node not in self._policies.nodes:
                    return
                await self._choose_policy(simulator)
            try:
                results = await self._patiently(simulator)
            except (RayError, TimeoutError) as error:
                if known := users_fault(error):
                    raise known from None
                return await self._abandon(simulator, error)
            policy = simulator.policy
            await simulator.policies.forget(policy, [result.key for result in results])
            self._settle(slot, results, numeric_profile(policy.numerics, simulator.renderer))

    async def _abandon(self, simulator: _Simulator, error: Exception) -> None:
        """Its episodes run again, and are blamed unless a node has left."""
        slot, policy, keys = simulator.slot, simulator.policy, self._schedule.flying(simulator.slot)
        ray.kill(simulator.actor)
        await simulator.policies.drop_if_dead(policy)
        await simulator.policies.forget(policy, keys)
        if {slot.node, policy.slot.node} <= set(alive_nodes()):
            self._settle(slot, [Crash(key, str(error)) for key in keys], "")
        self._schedule.release(slot)

    async def _patiently(self, simulator: _Simulator) -> list[Outcome | Crash]:
        """Time that the policy spends on training is not the simulator's silence."""
        future, since = asyncio.create_task(self._advance(simulator)), time.monotonic()
        while time.monotonic() - since < self._settings.hung_after:
            await asyncio.wait([future], timeout=1)
            if future.done():
                return future.result()
            if simulator.policy.slot in simulator.policies.computing:
                since = time.monotonic()
        future.cancel()
        raise TimeoutError(f"A worker was silent for {self._settings.hung_after:g} s.")

    async def _advance(self, simulator: _Simulator) -> list[Outcome | Crash]:
        """Until its policy has answered. It leaves one that has turned to training."""
        schedule, slot, policies = self._schedule, simulator.slot, simulator.policies
        while policies is self._policies:
            if simulator.chosen_at != policies.changes:
                simulator.chosen_at, index = policies.changes, list(self._simulators).index(slot)
                simulator.policy = policies.instead_of(simulator.policy, slot, index)
            policy, loaded = simulator.policy, simulator.loaded
            await policies.supply(policy)
            if policies is not self._policies:
                break
            # A CPU pays for padding, so each simulator fills whole batches. A GPU's are shared.
            sharers = schedule.workers / max(1, len(policies.slots())) if policies.on_gpus else 1
            group = math.ceil(policy.batch_size / max(1, sharers))
            new = schedule.take(slot, loaded, 2 * group, simulator.scenes)
            for task in (episode.start.task for episode in new):
                loaded[:] = [*(other for other in loaded if other != task), task][
                    -simulator.scenes :
                ]
            if not schedule.flying(slot):
                break
            results = await simulator.actor.advance.remote(policy.actor, group, new)
            if results is not None:
                return results
        return []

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
