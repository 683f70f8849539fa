"""The driver's side of the policy actors: starts them where they belong, and lends them out."""

import asyncio
import operator
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from unpatch.actors import installation
from unpatch.actors.nodes import (
    Node,
    Roster,
    Slot,
    alive_nodes,
    policy_slots,
    start_on,
    users_fault,
)
from unpatch.actors.policy_host import PolicyHost
from unpatch.actors.schedule import ATTEMPTS
from unpatch.actors.shipping import BYTES_PER_PIECE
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
    numerics: str = ""
    artefacts: dict[str, Any] = field(default_factory=dict)  # what was sent, to be awaited
    loading: Any = None


class Policies:
    """The copies of one model. Each starts when it is first needed."""

    def __init__(self, spec: PolicySpec, hung_after: float, tell: Callable[[str], None]) -> None:
        self.spec, self._hung_after, self._roster = spec, hung_after, Roster("policy", tell)
        self.nodes: Sequence[Node] = alive_nodes()
        self.on_gpus = False
        self.computing: set[Slot] = set()
        self._running: dict[Slot, Policy] = {}
        self._artefacts: dict[str, Any] = {}
        self._next_in_line = asyncio.Lock()

    def slots(self) -> list[Slot]:
        # For good: while its GPUs are away a run waits, and does not crawl on in other numerics.
        self.on_gpus |= self.spec.kind != "remote" and any(node.gpus for node in self.nodes)
        return self._roster.usable(
            self.nodes, lambda nodes: policy_slots(nodes, self.spec, self.on_gpus)
        )

    def offer(self, artefacts: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        for digest in artefacts.keys() - self._artefacts.keys():
            self._artefacts[digest] = ray.put(dict(artefacts[digest]))

    async def serving(self, simulator: Slot, index: int) -> Policy | None:
        """A loaded policy, near the simulator if there is one. `index` spreads the others."""
        slots = [slot for slot in self.slots() if not slot.spare]
        slots = [slot for slot in slots if slot not in self.computing] or slots
        if near := [slot for slot in slots if slot.node == simulator.node]:
            return await self._loaded(near[simulator.number % len(near)])
        return await self._loaded(slots[index % len(slots)]) if slots else None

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

    async def drop_if_dead(self, policy: Policy) -> None:
        if policy.slot not in self.computing or policy.slot.node not in alive_nodes():
            try:
                checks = asyncio.gather(policy.actor.check.remote(), *policy.artefacts.values())
                await asyncio.wait_for(asyncio.shield(checks), self._hung_after)
            except RayError, TimeoutError:
                self._drop(policy)

    async def compute(self, function: Callable[..., Any], arguments: tuple, members: int) -> Any:
        failures = 0
        while True:
            slots = await self._reserve(members)
            try:
                team = await asyncio.gather(*map(self._loaded, slots))
                if all(team):
                    return await self._compute(list(filter(None, team)), function, arguments)
            except (RayError, TimeoutError) as error:
                if known := users_fault(error):
                    raise known from None
                failures += slots[0].node in alive_nodes()
                if failures == ATTEMPTS:
                    raise UnpatchError(f"A worker failed {ATTEMPTS} times:\n{error}") from None
                for policy in filter(None, team):  # the others would wait for the one that failed
                    self._drop(policy)
            finally:
                self.computing -= set(slots)

    def stop(self) -> None:
        for policy in list(self._running.values()):
            self._drop(policy)

    async def _compute(
        self, team: list[Policy], function: Callable[..., Any], arguments: tuple
    ) -> Any:
        meeting_file = f"/tmp/unpatch-team-{uuid.uuid4().hex}"
        answers = (
            policy.actor.compute.remote((rank, len(team), meeting_file), function, *arguments)
            for rank, policy in enumerate(team)
        )
        return (await _unless_stuck(asyncio.gather(*answers), team, self._hung_after))[0]

    async def _reserve(self, members: int) -> list[Slot]:
        """One idle policy or, for a team, one on each GPU of the node that has most."""
        async with self._next_in_line:
            while True:
                slots = self.slots()
                free = [slot for slot in slots if slot not in self.computing]
                if slots and members > 1 and self.on_gpus and self.spec.per_gpu == 1:
                    sizes = Counter(slot.node for slot in slots)
                    busy = Counter(slot.node for slot in self.computing)
                    node = max(sizes, key=lambda node: (sizes[node], -busy[node]))
                    wanted = [slot for slot in slots if slot.node == node][:members]
                else:
                    wanted = sorted(free, key=lambda s: (not s.spare, s not in self._running))[:1]
                if wanted and not self.computing.intersection(wanted):
                    self.computing.update(wanted)
                    return wanted
                await asyncio.sleep(POLL_SECONDS)

    async def _loaded(self, slot: Slot) -> Policy | None:
        if slot not in self._running:
            gpus = (10_000 // self.spec.per_gpu) / 10_000 if self.on_gpus else 0
            policy = Policy(slot, start_on(slot.node, PolicyHost, num_cpus=0, num_gpus=gpus))
            policy.loading = asyncio.create_task(self._load(policy))
            self._running[slot] = policy
        policy = self._running[slot]
        return policy if await asyncio.shield(policy.loading) else None

    async def _load(self, policy: Policy) -> bool:
        actor, node = policy.actor, policy.slot.node
        hashes = {path: file_hash(path) for path in self.spec.files}
        try:
            for path in await actor.lacking.remote(hashes, installation.describe()):
                with path.open("rb") as file:
                    while piece := file.read(BYTES_PER_PIECE):
                        await actor.receive.remote(path, file.tell() - len(piece), piece)
                    await actor.receive.remote(path, file.tell(), b"")
            loading = actor.load.remote(self.spec, self.on_gpus)
            patience = max(self._hung_after, START_SECONDS)
            policy.batch_size, policy.numerics = await _unless_stuck(loading, [policy], patience)
        except (RayError, TimeoutError) as error:
            self._drop(policy)
            self.nodes = alive_nodes()
            self._roster.failed(node, error)
            return False
        self._roster.started(node)
        return True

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
