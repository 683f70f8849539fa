"""Starts actors on a cluster's nodes, and keeps track of the nodes where that fails."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayTaskError

from unpatch.actors.placement import Node, Slot
from unpatch.actors.schedule import ATTEMPTS
from unpatch.errors import UnpatchError

SILENT_SECONDS = 20.0  # a run waits this long before it says what it is waiting for
LEAST_WAIT_SECONDS = 120.0  # it waits at least this long before it gives up


def alive_nodes() -> list[Node]:
    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
            *(int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU")),  # type: ignore[call-arg]
            node["Resources"].get("memory", 0),
        )
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def start_on(node: Node, host: type, **resources: float) -> Any:
    """Starts an actor of the class `host` on a node."""
    remote: Any = ray.remote(label_selector={"ray.io/node-id": node.id}, **resources)  # type: ignore[call-overload]
    return remote(host).remote()


def run_on(node: Node, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a function on a node, in a new process and without retries."""
    options: Any = {"num_cpus": 0, "max_calls": 1, "max_retries": 0}
    remote: Any = ray.remote(label_selector={"ray.io/node-id": node.id}, **options)
    return remote(function).remote(*arguments)


class Wait:
    """A wait for something that the cluster must provide, with a time limit."""

    def __init__(self, what: str, hung_after: float, tell: Callable[[str], None]) -> None:
        self.what, self._tell = what, tell
        self._patience = max(hung_after, LEAST_WAIT_SECONDS)
        self._since, self._told = time.monotonic(), False

    def check(self) -> None:
        """Tells the user once that the run is waiting, and raises when the time is up."""
        waited = time.monotonic() - self._since
        if waited > self._patience:
            raise UnpatchError(
                f"Gave up after waiting {self._patience:g} s for {self.what}. The same command "
                "resumes the run, and a larger `hung_after` waits longer."
            )
        if waited > SILENT_SECONDS and not self._told:
            self._told = True
            self._tell(f"Waiting for {self.what}.")


class NodeHealth:
    """Tracks which nodes can run one kind of actor, and leaves out those where none starts."""

    def __init__(self, role: str, hung_after: float, tell: Callable[[str], None]) -> None:
        self._role, self._hung_after, self._tell = role, hung_after, tell
        self._failures: Counter[Node] = Counter()
        self._full: set[Node] = set()  # other jobs hold all their slots but those in `_placed`
        self._placed: set[Slot] = set()
        self._alive: Sequence[Node] = ()
        self._complaint = ""
        self._told: set[str] = set()

    def usable(
        self, nodes: Sequence[Node], slots_on: Callable[[list[Node]], list[Slot]]
    ) -> list[Slot]:
        """Returns the slots on nodes that are not left out. Raises if that leaves none."""
        self._alive = nodes
        healthy = [node for node in nodes if self._failures[node] < ATTEMPTS]
        slots = [s for s in slots_on(healthy) if s.node not in self._full or s in self._placed]
        if not slots and (len(healthy) < len(nodes) or self._full.intersection(nodes)):
            raise UnpatchError(self._complaint)
        return slots

    async def placed(self, slot: Slot, actor: Any, needs: str) -> bool:
        """Waits for Ray to place an actor, and returns whether it did.

        Ray itself would wait for ever for a resource that another job holds.
        """
        what = f"{needs} on {slot.node.name} that no other job holds, to start a {self._role}"
        wait = Wait(what, self._hung_after, self.tell_once)
        ready = asyncio.ensure_future(actor.__ray_ready__.remote())
        try:
            while not (await asyncio.wait([ready], timeout=1))[0]:
                if slot.node not in self._alive:
                    return False
                wait.check()
        except UnpatchError as error:
            self._full.add(slot.node)
            self._placed.discard(slot)
            self._complaint = str(error)
            return False
        ready.result()
        self._placed.add(slot)
        return True

    def started(self, node: Node) -> None:
        """Records that an actor has started on a node, which clears the node's failures."""
        self._failures[node] = 0

    def failed(self, node: Node, error: Exception) -> None:
        """Records a failed start. An error that the user must fix rules the node out at once."""
        before, known = self._failures[node], users_fault(error)
        self._failures[node] += ATTEMPTS if known else 1
        if before < ATTEMPTS <= self._failures[node]:
            self._complaint = f"A {self._role} cannot start on {node.name}. {known or error}"
            if len(alive_nodes()) > 1:
                self._tell(f"{self._complaint} Going on without that node.")

    def tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._tell(text)


def users_fault(error: BaseException) -> UnpatchError | None:
    """Returns the UnpatchError inside one of Ray's errors, if there is one.

    A policy's error is wrapped twice: once by its own actor, and once by the simulator that asked
    it.
    """
    while isinstance(error, RayTaskError):
        error = error.cause
    return error if isinstance(error, UnpatchError) else None
