"""Starts a policy's actors from the driver, and assigns them to simulators and to training."""

import asyncio
import contextlib
import operator
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from unpatch.actors import installation
from unpatch.actors.nodes import NodeHealth, alive_nodes, start_on, users_fault
from unpatch.actors.placement import Node, Slot, policy_slots
from unpatch.actors.policy_host import PolicyHost
from unpatch.actors.schedule import ATTEMPTS
from unpatch.actors.shipping import BYTES_PER_PIECE
from unpatch.actors.training import Training
from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import file_hash
from unpatch.policies.spec import PolicySpec

POLL_SECONDS = 0.05
START_SECONDS = 600  # a worker gets at least this long to start


@dataclass(eq=False)
class Replica:
    """The driver's record of one policy actor, which holds one copy of the model."""

    slot: Slot
    actor: Any
    batch_size: int = 0
    numerics: str = ""  # empty until it is loaded
    artefacts: dict[str, Any] = field(default_factory=dict)  # a future for each one sent
    loading: Any = None


class Replicas:
    """All replicas of one policy. Each starts when it is first needed."""

    def __init__(self, spec: PolicySpec, hung_after: float, tell: Callable[[str], None]) -> None:
        self.spec, self._hung_after = spec, hung_after
        self._health = NodeHealth("policy", hung_after, tell)
        self.nodes: Sequence[Node] = alive_nodes()
        self.on_gpus = False
        self.computing: set[Slot] = set()
        self.jobs = 0  # counts the calls of `compute` that are running or waiting
        self.changes = 0  # rises whenever simulators should choose their replica again
        self._running: dict[Slot, Replica] = {}
        self._artefacts: dict[str, Any] = {}
        self._next_in_line = asyncio.Lock()
        self._shipping: dict[Node, asyncio.Lock] = defaultdict(asyncio.Lock)

    def slots(self) -> list[Slot]:
        """Returns the slots in which a replica may run now."""
        # This never turns off: a run that loses its GPUs waits, since a CPU would round otherwise.
        self.on_gpus |= self.spec.kind != "remote" and any(node.gpus for node in self.nodes)
        return self._health.usable(
            self.nodes, lambda nodes: policy_slots(nodes, self.spec, self.on_gpus)
        )

    def offer(self, artefacts: Mapping[str, Any]) -> None:
        """Puts artefacts in Ray's object store, from where `supply` sends them to replicas."""
        for digest in artefacts.keys() - self._artefacts.keys():
            self._artefacts[digest] = ray.put(artefacts[digest])

    async def serving(self, simulator: Slot, index: int) -> Replica | None:
        """Returns a loaded replica for a simulator, on the same node if possible.

        Simulators on nodes without a replica are spread over the others by their `index`.
        """
        slot = self._slot_for(simulator, index)
        return await self._loaded(slot) if slot else None

    def instead_of(self, replica: Replica, simulator: Slot, index: int) -> Replica:
        """Returns the replica that a simulator should ask for the rest of its episodes.

        It is another one only if that has the same numerics, and so gives the same answers.
        """
        slot = self._slot_for(simulator, index)
        if not slot or self.spec.kind == "remote":  # a connection cannot move to another actor
            return replica
        other = self._started(slot)
        return other if other.numerics == replica.numerics else replica

    async def supply(self, replica: Replica) -> None:
        """Sends a replica the offered artefacts that it lacks, and waits until it has them all."""
        while True:
            for digest in self._artefacts.keys() - replica.artefacts.keys():
                sent = replica.actor.add_artefact.remote(digest, self._artefacts[digest])
                replica.artefacts[digest] = asyncio.ensure_future(sent)
            for sending in list(replica.artefacts.values()):
                await asyncio.shield(sending)
            if len(replica.artefacts) == len(self._artefacts):
                return

    async def forget(self, replica: Replica, keys: list[str]) -> None:
        """Closes a remote policy's connections for episodes that have ended, or will run again."""
        if self.spec.kind == "remote" and keys:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(replica.actor.forget.remote(keys), self._hung_after)

    async def drop_if_dead(self, replica: Replica) -> None:
        """Kills a replica that fails a health check, so that a new one takes its slot."""
        if replica.slot not in self.computing or replica.slot.node not in alive_nodes():
            try:
                checks = asyncio.gather(replica.actor.check.remote(), *replica.artefacts.values())
                await asyncio.wait_for(asyncio.shield(checks), self._hung_after)
            except RayError, TimeoutError:
                self._drop(replica)

    async def compute(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        members: int,
        training: Training | None,
    ) -> Any:
        """Runs a function on up to `members` replicas, and tries again if one of them fails."""
        failures, self.jobs = 0, self.jobs + 1
        try:
            while True:
                async with self._reserved(members, training) as slots:
                    group = list(filter(None, await asyncio.gather(*map(self._loaded, slots))))
                    try:
                        if len(group) == len(slots):
                            return await self._compute(group, function, arguments, training)
                    except (RayError, TimeoutError) as error:
                        if known := users_fault(error):
                            raise known from None
                        failures += slots[0].node in alive_nodes()
                        if failures == ATTEMPTS:
                            why = f"A worker failed {ATTEMPTS} times:\n{error}"
                            raise UnpatchError(why) from None
                        for replica in group:  # the others would wait for the one that failed
                            self._drop(replica)
        finally:
            self.jobs -= 1

    def stop(self) -> None:
        for replica in list(self._running.values()):
            self._drop(replica)

    def _slot_for(self, simulator: Slot, index: int) -> Slot | None:
        slots = [slot for slot in self.slots() if not slot.spare]
        slots = [slot for slot in slots if slot not in self.computing] or slots
        if near := [slot for slot in slots if slot.node == simulator.node]:
            return near[simulator.number % len(near)]
        return slots[index % len(slots)] if slots else None

    async def _compute(
        self,
        group: list[Replica],
        function: Callable[..., Any],
        arguments: tuple,
        training: Training | None,
    ) -> Any:
        actors, name = [replica.actor for replica in group], training and training.name
        patience = max(self._hung_after, START_SECONDS)
        if training:
            await training.hand_to(actors, patience)
        rendezvous_file = f"/tmp/unpatch-group-{uuid.uuid4().hex}"
        answers = (
            actor.compute.remote((rank, len(group), rendezvous_file), name, function, *arguments)
            for rank, actor in enumerate(actors)
        )
        result, *_ = await _unless_stuck(asyncio.gather(*answers), group, self._hung_after)
        if training:
            await training.fetch_from(actors[0], patience)
        return result

    @contextlib.asynccontextmanager
    async def _reserved(self, members: int, training: Training | None) -> AsyncIterator[list[Slot]]:
        """Waits for idle slots, and keeps other jobs out of them until the block ends."""
        holders = training.holders if training else set()
        holding = {slot for slot, replica in self._running.items() if replica.actor in holders}
        async with self._next_in_line:
            while not (slots := self._free(members, holding)):
                await asyncio.sleep(POLL_SECONDS)
        self.computing.update(slots)
        self.changes += 1
        try:
            yield slots
        finally:
            self.computing.difference_update(slots)
            self.changes += 1

    def _free(self, members: int, holding: set[Slot]) -> list[Slot]:
        """Returns the idle slots for a job, or an empty list if it must wait.

        A distributed job gets a slot on each GPU of the node that has the most, and any other job
        gets one slot. The slots `holding` the job's state are preferred.
        """
        slots = self.slots()
        if slots and members > 1 and self.on_gpus and self.spec.per_gpu == 1:
            sizes, busy, held = (
                Counter(slot.node for slot in some) for some in (slots, self.computing, holding)
            )
            node = max(sizes, key=lambda node: (sizes[node], -busy[node], held[node]))
            group = [slot for slot in slots if slot.node == node][:members]
            return [] if self.computing.intersection(group) else group
        free = [slot for slot in slots if slot not in self.computing]
        free.sort(key=lambda slot: (not slot.spare, slot not in holding, slot not in self._running))
        return free[:1]

    def _started(self, slot: Slot) -> Replica:
        if slot not in self._running:
            gpus = (10_000 // self.spec.per_gpu) / 10_000 if self.on_gpus else 0
            replica = Replica(slot, start_on(slot.node, PolicyHost, num_cpus=0, num_gpus=gpus))
            replica.loading = asyncio.create_task(self._load(replica))
            self._running[slot] = replica
        return self._running[slot]

    async def _loaded(self, slot: Slot) -> Replica | None:
        replica = self._started(slot)
        return replica if await asyncio.shield(replica.loading) else None

    async def _load(self, replica: Replica) -> bool:
        actor, node = replica.actor, replica.slot.node
        patience, needs = max(self._hung_after, START_SECONDS), "a GPU" if self.on_gpus else "room"
        try:
            if not await self._health.placed(replica.slot, actor, needs):
                self._drop(replica)
                return False
            await self._ship(replica, patience)
            loading = actor.load.remote(self.spec, self.on_gpus)
            replica.batch_size, replica.numerics = await _unless_stuck(loading, [replica], patience)
        except (RayError, TimeoutError) as error:
            self._drop(replica)
            self.nodes = alive_nodes()
            self._health.failed(node, error)
            return False
        self._health.started(node)
        self.changes += 1
        return True

    async def _ship(self, replica: Replica, patience: float) -> None:
        """Sends the policy's files to a node that lacks them, once for all replicas there."""
        actor, hashes = replica.actor, {path: file_hash(path) for path in self.spec.files}

        async def lacking() -> list[Path]:
            asking = actor.lacking.remote(hashes, installation.describe())
            return await _unless_stuck(asking, [replica], patience)

        if not await lacking():
            return
        async with self._shipping[replica.slot.node]:
            for path in await lacking():
                with path.open("rb") as file:
                    for piece in chain(iter(lambda: file.read(BYTES_PER_PIECE), b""), [b""]):
                        sending = actor.receive.remote(path, file.tell() - len(piece), piece)
                        await asyncio.wait_for(sending, patience)

    def _drop(self, replica: Replica) -> None:
        if self._running.get(replica.slot) is replica:
            ray.kill(self._running.pop(replica.slot).actor)


async def _unless_stuck(work: Awaitable[Any], group: Sequence[Replica], patience: float) -> Any:
    """Awaits work for as long as every replica uses CPU time, and else raises TimeoutError."""
    future, before = asyncio.ensure_future(work), [-1.0] * len(group)
    while not (await asyncio.wait([future], timeout=patience))[0]:
        times = asyncio.gather(*(replica.actor.cpu_time.remote() for replica in group))
        await asyncio.wait([times, future], timeout=patience, return_when="FIRST_COMPLETED")
        if future.done():
            break
        if not times.done() or any(map(operator.eq, times.result(), before, strict=True)):
            raise TimeoutError(f"The policy did no work for {patience:g} s.")
        before = times.result()
    return future.result()
