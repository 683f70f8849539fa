"""The driver's side of the policy actors: starts them where they belong, and lends them out."""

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
from unpatch.actors.nodes import Roster, alive_nodes, start_on, users_fault
from unpatch.actors.placement import Node, Slot, policy_slots
from unpatch.actors.policy_host import PolicyHost
from unpatch.actors.schedule import ATTEMPTS
from unpatch.actors.shipping import BYTES_PER_PIECE
from unpatch.actors.training import Training
from unpatch.errors import UnpatchError
from unpatch.policies.fingerprint import file_hash
from unpatch.policies.spec import PolicySpec

POLL_SECONDS = 0.05
START_SECONDS = 600  # the least patience with a worker that is starting


@dataclass(eq=False)
class Policy:
    slot: Slot
    actor: Any
    batch_size: int = 0
    numerics: str = ""  # empty until it is loaded
    artefacts: dict[str, Any] = field(default_factory=dict)  # what was sent, to be awaited
    loading: Any = None


class Policies:
    """The copies of one model. Each starts when it is first needed."""

    def __init__(self, spec: PolicySpec, hung_after: float, tell: Callable[[str], None]) -> None:
        self.spec, self._hung_after = spec, hung_after
        self._roster = Roster("policy", hung_after, tell)
        self.nodes: Sequence[Node] = alive_nodes()
        self.on_gpus = False
        self.computing: set[Slot] = set()
        self.jobs = 0  # that compute, or wait to
        self.changes = 0  # in which policy a simulator should ask
        self._running: dict[Slot, Policy] = {}
        self._artefacts: dict[str, Any] = {}
        self._next_in_line = asyncio.Lock()
        self._shipping: dict[Node, asyncio.Lock] = defaultdict(asyncio.Lock)

    def slots(self) -> list[Slot]:
        # For good: while its GPUs are away a run waits, and does not crawl on in other numerics.
        self.on_gpus |= self.spec.kind != "remote" and any(node.gpus for node in self.nodes)
        return self._roster.usable(
            self.nodes, lambda nodes: policy_slots(nodes, self.spec, self.on_gpus)
        )

    def offer(self, artefacts: Mapping[str, Any]) -> None:
        for digest in artefacts.keys() - self._artefacts.keys():
            self._artefacts[digest] = ray.put(artefacts[digest])

    async def serving(self, simulator: Slot, index: int) -> Policy | None:
        """A loaded policy, near the simulator if there is one. `index` spreads the others."""
        slot = self._slot_for(simulator, index)
        return await self._loaded(slot) if slot else None

    def instead_of(self, policy: Policy, simulator: Slot, index: int) -> Policy:
        """The one to ask from now on, in the middle of episodes. It answers exactly alike."""
        slot = self._slot_for(simulator, index)
        if not slot or self.spec.kind == "remote":  # whose episodes each have a connection
            return policy
        other = self._started(slot)
        return other if other.numerics == policy.numerics else policy

    async def supply(self, policy: Policy) -> None:
        """When this returns, the policy has every artefact that was offered."""
        while True:
            for digest in self._artefacts.keys() - policy.artefacts.keys():
                sent = policy.actor.add_artefact.remote(digest, self._artefacts[digest])
                policy.artefacts[digest] = asyncio.ensure_future(sent)
            for sending in list(policy.artefacts.values()):
                await asyncio.shield(sending)
            if len(policy.artefacts) == len(self._artefacts):
                return

    async def forget(self, policy: Policy, keys: list[str]) -> None:
        """Closes a remote policy's connections for episodes that have ended, or will run again."""
        if self.spec.kind == "remote" and keys:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(policy.actor.forget.remote(keys), self._hung_after)

    async def drop_if_dead(self, policy: Policy) -> None:
        if policy.slot not in self.computing or policy.slot.node not in alive_nodes():
            try:
                checks = asyncio.gather(policy.actor.check.remote(), *policy.artefacts.values())
                await asyncio.wait_for(asyncio.shield(checks), self._hung_after)
            except RayError, TimeoutError:
                self._drop(policy)

    async def compute(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        members: int,
        training: Training | None,
    ) -> Any:
        failures, self.jobs = 0, self.jobs + 1
        try:
            while True:
                async with self._reserved(members, training) as slots:
                    team = list(filter(None, await asyncio.gather(*map(self._loaded, slots))))
                    try:
                        if len(team) == len(slots):
                            return await self._compute(team, function, arguments, training)
                    except (RayError, TimeoutError) as error:
                        if known := users_fault(error):
                            raise known from None
                        failures += slots[0].node in alive_nodes()
                        if failures == ATTEMPTS:
                            why = f"A worker failed {ATTEMPTS} times:\n{error}"
                            raise UnpatchError(why) from None
                        for policy in team:  # the others would wait for the one that failed
                            self._drop(policy)
        finally:
            self.jobs -= 1

    def stop(self) -> None:
        for policy in list(self._running.values()):
            self._drop(policy)

    def _slot_for(self, simulator: Slot, index: int) -> Slot | None:
        slots = [slot for slot in self.slots() if not slot.spare]
        slots = [slot for slot in slots if slot not in self.computing] or slots
        if near := [slot for slot in slots if slot.node == simulator.node]:
            return near[simulator.number % len(near)]
        return slots[index % len(slots)] if slots else None

    async def _compute(
        self,
        team: list[Policy],
        function: Callable[..., Any],
        arguments: tuple,
        training: Training | None,
    ) -> Any:
        actors, name = [policy.actor for policy in team], training and training.name
        patience = max(self._hung_after, START_SECONDS)
        if training:
            await training.hand_to(actors, patience)
        meeting_file = f"/tmp/unpatch-team-{uuid.uuid4().hex}"
        answers = (
            actor.compute.remote((rank, len(team), meeting_file), name, function, *arguments)
            for rank, actor in enumerate(actors)
        )
        result, *_ = await _unless_stuck(asyncio.gather(*answers), team, self._hung_after)
        if training:
            await training.fetch_from(actors[0], patience)
        return result

    @contextlib.asynccontextmanager
    async def _reserved(self, members: int, training: Training | None) -> AsyncIterator[list[Slot]]:
        holders = training.holders if training else set()
        holding = {slot for slot, policy in self._running.items() if policy.actor in holders}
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
        """One idle policy or, for a team, one on each GPU of the node that has most.

        Those `holding` the job's state come first.
        """
        slots = self.slots()
        if slots and members > 1 and self.on_gpus and self.spec.per_gpu == 1:
            sizes, busy, held = (
                Counter(slot.node for slot in some) for some in (slots, self.computing, holding)
            )
            node = max(sizes, key=lambda node: (sizes[node], -busy[node], held[node]))
            team = [slot for slot in slots if slot.node == node][:members]
            return [] if self.computing.intersection(team) else team
        free = [slot for slot in slots if slot not in self.computing]
        free.sort(key=lambda slot: (not slot.spare, slot not in holding, slot not in self._running))
        return free[:1]

    def _started(self, slot: Slot) -> Policy:
        if slot not in self._running:
            gpus = (10_000 // self.spec.per_gpu) / 10_000 if self.on_gpus else 0
            policy = Policy(slot, start_on(slot.node, PolicyHost, num_cpus=0, num_gpus=gpus))
            policy.loading = asyncio.create_task(self._load(policy))
            self._running[slot] = policy
        return self._running[slot]

    async def _loaded(self, slot: Slot) -> Policy | None:
        policy = self._started(slot)
        return policy if await asyncio.shield(policy.loading) else None

    async def _load(self, policy: Policy) -> bool:
        actor, node = policy.actor, policy.slot.node
        patience, needs = max(self._hung_after, START_SECONDS), "a GPU" if self.on_gpus else "room"
        try:
            if not await self._roster.placed(policy.slot, actor, needs):
                self._drop(policy)
                return False
            await self._ship(policy, patience)
            loading = actor.load.remote(self.spec, self.on_gpus)
            policy.batch_size, policy.numerics = await _unless_stuck(loading, [policy], patience)
        except (RayError, TimeoutError) as error:
            self._drop(policy)
            self.nodes = alive_nodes()
            self._roster.failed(node, error)
            return False
        self._roster.started(node)
        self.changes += 1
        return True

    async def _ship(self, policy: Policy, patience: float) -> None:
        """Sends the files that its node lacks. Of a node's policies, the first does it for all."""
        actor, hashes = policy.actor, {path: file_hash(path) for path in self.spec.files}

        async def lacking() -> list[Path]:
            asking = actor.lacking.remote(hashes, installation.describe())
            return await _unless_stuck(asking, [policy], patience)

        if not await lacking():
            return
        async with self._shipping[policy.slot.node]:
            for path in await lacking():
                with path.open("rb") as file:
                    for piece in chain(iter(lambda: file.read(BYTES_PER_PIECE), b""), [b""]):
                        sending = actor.receive.remote(path, file.tell() - len(piece), piece)
                        await asyncio.wait_for(sending, patience)

    def _drop(self, policy: Policy) -> None:
        if self._running.get(policy.slot) is policy:
            ray.kill(self._running.pop(policy.slot).actor)


async def _unless_stuck(work: Awaitable[Any], team: Sequence[Policy], patience: float) -> Any:
    """It may take any time, for as long as every member is seen to work."""
    future, before = asyncio.ensure_future(work), [-1.0] * len(team)
    while not (await asyncio.wait([future], timeout=patience))[0]:
        efforts = asyncio.gather(*(policy.actor.effort.remote() for policy in team))
        await asyncio.wait([efforts, future], timeout=patience, return_when="FIRST_COMPLETED")
        if future.done():
            break
        if not efforts.done() or any(map(operator.eq, efforts.result(), before, strict=True)):
            raise TimeoutError(f"The policy did no work for {patience:g} s.")
        before = efforts.result()
    return future.result()
