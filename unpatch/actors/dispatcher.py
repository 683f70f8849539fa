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
from unpatch.actors.nodes import NodeHealth, Wait, alive_nodes, run_on, start_on, users_fault
from unpatch.actors.placement import Node, Room, Slot, room_on, simulator_slots
from unpatch.actors.replicas import POLL_SECONDS, START_SECONDS, Replica, Replicas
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
EPISODES_WORTH_A_CORE = 20  # fewer would be done before a new node arrives


class Settings(NamedTuple):
    """What a dispatcher takes from the config, and where it sends results and messages."""

    most_simulators: int | None
    assets: Path | None
    hung_after: float
    backlog: Backlog  # a crash in it is an episode that was given up
    tell: Callable[[str], None]
    renderer: str


@dataclass(eq=False)
class _Simulator:
    """The driver's record of one simulator actor."""

    slot: Slot
    actor: Any
    scenes: int  # how many it may keep loaded
    renderer: str = ""
    loaded: list[Task] = field(default_factory=list)  # the most recently used comes last
    # It asks `replica`, which was chosen when `replicas.changes` was `chosen_at`.
    replicas: Replicas = field(init=False)
    replica: Replica = field(init=False)
    chosen_at: int = 0


class Dispatcher:
    """Starts actors and hands them work. It runs in one event loop, and needs a running Ray."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._schedule = settings, Schedule()
        self._health = NodeHealth("simulator", settings.hung_after, settings.tell)
        self._demand = Demand()
        self._wait: Wait | None = None
        self._gpu_renderers: dict[Node, asyncio.Future[int]] = {}  # how many fit on each node
        self._replicas: Replicas | None = None
        self._simulators: dict[Slot, asyncio.Task[None]] = {}
        self._episodes_queued = asyncio.Event()
        self._given_up_in_a_row = 0
        self._is_stock = False  # whether the episodes run on stock LIBERO, which needs more memory

    async def watch(self) -> None:
        """Follows the cluster's nodes until it is cancelled or the run cannot go on."""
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
        """Queues blocks of episodes, and starts simulators for them."""
        self._use(spec).offer(artefacts)
        self._schedule.one_at_a_time = spec.one_at_a_time
        self._is_stock |= any(block[0].loop.simulator == "stock" for block in blocks if block)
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
        """Puts a value in Ray's object store, and returns its reference in a list."""
        return [ray.put(value)]  # a bare reference would be awaited

    def _use(self, spec: PolicySpec) -> Replicas:
        """Returns a policy's replicas. It stops those of the last, whose work must be over."""
        if not self._replicas or self._replicas.spec != spec:
            if self._replicas:
                assert not (self._schedule.remaining or self._replicas.computing)
                self._replicas.stop()
            self._replicas = Replicas(spec, self._settings.hung_after, self._settings.tell)
        return self._replicas

    def _survey(self, known: list[Node]) -> list[Node]:
        """Reacts to nodes that have joined or left, and returns the present ones."""
        nodes = alive_nodes()
        for change, some in (("joined", {*nodes} - {*known}), ("left", {*known} - {*nodes})):
            for node in some:
                self._settings.tell(f"The node {node.name} {change}.")
        if self._replicas:
            self._replicas.nodes = nodes
            self._replicas.changes += nodes != known
            self._fill_slots()
            self._ask_for_nodes(self._replicas)
        return nodes

    def _fill_slots(self) -> None:
        """Starts simulators in free slots, as far as there is work for them."""
        for slot, task in list(self._simulators.items()):
            if task.done():
                self._simulators.pop(slot).result()
        if self._replicas and self._schedule.remaining:
            slots = self._slots(self._replicas)
            for slot in slots:
                if slot not in self._simulators and len(self._simulators) < self._wanted(1):
                    self._simulators[slot] = asyncio.create_task(self._run_simulator(slot))
            self._schedule.workers = max(1, len(self._simulators))

    def _wanted(self, episodes_each: int) -> int:
        """Returns how many simulators could each be given so many episodes."""
        most = 1 if self._schedule.one_at_a_time else self._settings.most_simulators or math.inf
        return int(min(most, math.ceil(self._schedule.remaining / episodes_each)))

    def _slots(self, replicas: Replicas) -> list[Slot]:
        replicas.slots()  # this updates `replicas.on_gpus`

        def count_on(node: Node) -> int:
            return self._room_on(node, replicas).simulators

        return self._health.usable(replicas.nodes, lambda nodes: simulator_slots(nodes, count_on))

    def _room_on(self, node: Node, replicas: Replicas) -> Room:
        room, memory = room_on(node, replicas.spec, replicas.on_gpus, self._is_stock), "memory"
        if self._settings.renderer == "gpu":
            room = room._replace(scenes=1)
            survey = self._gpu_renderers.get(node)
            if survey and survey.done() and not survey.exception():
                room, memory = min((room, memory), (Room(survey.result(), 1), "GPU memory"))
        if room.simulators < min(node.cores, self._wanted(1)):
            self._health.tell_once(
                f"{node.name} has {node.cores} cores, but {memory} for only {room.simulators} "
                "simulators."
            )
        return room

    def _ask_for_nodes(self, replicas: Replicas) -> None:
        """Tells an autoscaler what the work could use, and the user what it is waiting for."""
        nodes, remaining = replicas.nodes, self._schedule.remaining
        has = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
        hosts = replicas.jobs + bool(remaining)
        cores = self._wanted(EPISODES_WORTH_A_CORE)
        self._demand.update(has, (cores, hosts) if replicas.on_gpus else (max(cores, hosts), 0))
        if hosts and not replicas.slots() and replicas.on_gpus:
            what = "a node with a GPU"
        elif (remaining or (hosts and not replicas.on_gpus)) and not has[0]:
            what = "a node with cores"
        else:
            self._wait = None
            return
        if not self._wait or self._wait.what != what:
            self._wait = Wait(what, self._settings.hung_after, self._settings.tell)
        self._wait.check()

    def _announce(self) -> None:
        """Wakes the simulators that are waiting for episodes."""
        self._episodes_queued.set()
        self._episodes_queued = asyncio.Event()

    async def _run_simulator(self, slot: Slot) -> None:
        """Starts a simulator actor, and keeps it working until its first fault."""
        assert self._replicas
        settings, node, actor = self._settings, slot.node, None
        patience = max(settings.hung_after, START_SECONDS)
        try:
            if settings.renderer == "gpu" and slot.number >= await self._renderers_on(node):
                return
            actor = start_on(node, SimulatorHost, num_cpus=1)
            simulator = _Simulator(slot, actor, self._room_on(node, self._replicas).scenes)
            placement = (slot.number, node.cores, simulator.scenes)
            software = (settings.renderer, settings.assets, installation.describe())
            preparing = asyncio.ensure_future(actor.prepare.remote(*placement, *software))
            # The simulator and its replica each take seconds to start, so they start together.
            placed, _ = await asyncio.gather(
                self._health.placed(slot, actor, "a core"), self._choose_replica(simulator)
            )
            if placed:
                simulator.renderer = await asyncio.wait_for(preparing, patience)
                self._health.started(node)
                await self._work(simulator)
        except (RayError, TimeoutError) as error:
            self._gpu_renderers.pop(node, None)
            self._health.failed(node, error)
        if actor:
            ray.kill(actor)
        self._announce()

    async def _renderers_on(self, node: Node) -> int:
        if node not in self._gpu_renderers:
            survey = run_on(node, gpus.renderers_that_fit, node.gpus)
            self._gpu_renderers[node] = asyncio.ensure_future(
                asyncio.wait_for(survey, START_SECONDS)
            )
        return await asyncio.shield(self._gpu_renderers[node])

    async def _choose_replica(self, simulator: _Simulator) -> None:
        """Gives a simulator a loaded replica to ask, and waits if there is none."""
        slot = simulator.slot
        while True:
            assert self._replicas
            replicas, simulator.chosen_at = self._replicas, self._replicas.changes
            if replica := await replicas.serving(slot, list(self._simulators).index(slot)):
                simulator.replicas, simulator.replica = replicas, replica
                return
            await asyncio.sleep(SURVEY_EVERY_SECONDS)

    async def _work(self, simulator: _Simulator) -> None:
        schedule, slot = self._schedule, simulator.slot
        while True:
            while self._settings.backlog.is_full:
                await asyncio.sleep(POLL_SECONDS)
            if not schedule.running(slot):
                while not schedule.has_waiting:
                    await self._episodes_queued.wait()
                assert self._replicas
                if slot.node not in self._replicas.nodes:
                    return
                await self._choose_replica(simulator)
            try:
                results = await self._advance_unless_hung(simulator)
            except (RayError, TimeoutError) as error:
                if known := users_fault(error):
                    raise known from None
                return await self._abandon(simulator, error)
            replica = simulator.replica
            await simulator.replicas.forget(replica, [result.key for result in results])
            self._settle(slot, results, numeric_profile(replica.numerics, simulator.renderer))

    async def _abandon(self, simulator: _Simulator, error: Exception) -> None:
        """Kills a simulator and requeues its episodes, as crashed unless a node has left."""
        slot, replica = simulator.slot, simulator.replica
        keys = self._schedule.running(slot)
        ray.kill(simulator.actor)
        await simulator.replicas.drop_if_dead(replica)
        await simulator.replicas.forget(replica, keys)
        if {slot.node, replica.slot.node} <= set(alive_nodes()):
            self._settle(slot, [Crash(key, str(error)) for key in keys], "")
        self._schedule.release(slot)

    async def _advance_unless_hung(self, simulator: _Simulator) -> list[Outcome | Crash]:
        """Advances a simulator, and raises TimeoutError if it is silent for too long.

        The time that its replica spends on training does not count.
        """
        future, since = asyncio.create_task(self._advance(simulator)), time.monotonic()
        while time.monotonic() - since < self._settings.hung_after:
            await asyncio.wait([future], timeout=1)
            if future.done():
                return future.result()
            if simulator.replica.slot in simulator.replicas.computing:
                since = time.monotonic()
        future.cancel()
        raise TimeoutError(f"A worker was silent for {self._settings.hung_after:g} s.")

    async def _advance(self, simulator: _Simulator) -> list[Outcome | Crash]:
        """Gives a simulator new episodes, and runs it until its replica has answered.

        A simulator whose replica has turned to training moves to another.
        """
        schedule, slot, replicas = self._schedule, simulator.slot, simulator.replicas
        while replicas is self._replicas:
            if simulator.chosen_at != replicas.changes:
                simulator.chosen_at, index = replicas.changes, list(self._simulators).index(slot)
                simulator.replica = replicas.instead_of(simulator.replica, slot, index)
            replica, loaded = simulator.replica, simulator.loaded
            await replicas.supply(replica)
            if replicas is not self._replicas:
                break
            # A CPU pays for padding, so each simulator fills whole batches. A GPU's are shared.
            sharers = schedule.workers / max(1, len(replicas.slots())) if replicas.on_gpus else 1
            group = math.ceil(replica.batch_size / max(1, sharers))
            new = schedule.take(slot, loaded, 2 * group, simulator.scenes)
            for task in (episode.start.task for episode in new):
                loaded[:] = [*(other for other in loaded if other != task), task][
                    -simulator.scenes :
                ]
            if not schedule.running(slot):
                break
            results = await simulator.actor.advance.remote(replica.actor, group, new)
            if results is not None:
                return results
        return []

    def _settle(self, slot: Slot, results: Sequence[Outcome | Crash], profile: str) -> None:
        """Passes final results on to the backlog. The schedule queues the others again."""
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
