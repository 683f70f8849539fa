"""Which actors belong on which nodes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError

from unpatch.actors.schedule import ATTEMPTS, SCENES_KEPT
from unpatch.errors import UnpatchError
from unpatch.policies.spec import PolicySpec

SIMULATORS_PER_CPU_POLICY = 4
BYTES_PER_SCENE = 1.7e9  # nearly all textures
LARGE_MODEL = 20_000_000  # parameters


class Node(NamedTuple):
    id: str
    name: str
    cores: int
    gpus: int
    memory: float

    @property
    def scenes_per_simulator(self) -> int:
        return max(1, min(SCENES_KEPT, int(self.memory / self.cores / BYTES_PER_SCENE)))


class Slot(NamedTuple):
    node: Node
    number: int  # within the node
    spare: bool = False  # a policy that simulators leave to training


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
    remote: Any = ray.remote(label_selector={"ray.io/node-id": node.id}, **resources)  # type: ignore[call-overload]
    return remote(host).remote()


def simulator_slots(nodes: Sequence[Node]) -> list[Slot]:
    """In an order that spreads the first few over all nodes."""
    slots = (Slot(node, number) for node in nodes for number in range(node.cores))
    return sorted(slots, key=lambda slot: slot.number)


def policy_slots(nodes: Sequence[Node], spec: PolicySpec, on_gpus: bool) -> list[Slot]:
    slots = []
    for node in nodes:
        if on_gpus:
            most = serving = node.gpus * spec.per_gpu
        elif spec.parameters < LARGE_MODEL:
            most, serving = node.cores, math.ceil(node.cores / SIMULATORS_PER_CPU_POLICY)
        else:
            # It is the bottleneck, and runs on one thread: a copy for each core, as memory allows.
            most = serving = min(node.cores, max(1, int(0.8 * node.memory / (4 * spec.parameters))))
        slots += [Slot(node, number, number >= serving) for number in range(most)]
    return slots


class Roster:
    """The nodes that can play one role. A node on which its actors do not start is left out."""

    def __init__(self, role: str, tell: Callable[[str], None]) -> None:
        self._role, self._tell = role, tell
        self._failures: Counter[Node] = Counter()
        self._complaint = ""

    def usable(
        self, nodes: Sequence[Node], slots_on: Callable[[list[Node]], list[Slot]]
    ) -> list[Slot]:
        slots = slots_on([node for node in nodes if self._failures[node] < ATTEMPTS])
        if not slots and any(self._failures[node] >= ATTEMPTS for node in nodes):
            raise UnpatchError(self._complaint)
        return slots

    def started(self, node: Node) -> None:
        self._failures[node] = 0

    def failed(self, node: Node, error: Exception) -> None:
        before, known = self._failures[node], users_fault(error)
        self._failures[node] += ATTEMPTS if known else 1
        if before < ATTEMPTS <= self._failures[node]:
            self._complaint = f"A {self._role} cannot start on {node.name}. {known or error}"
            if len(alive_nodes()) > 1:
                self._tell(f"{self._complaint} Going on without that node.")


def users_fault(error: Exception) -> UnpatchError | None:
    cause = error.cause if isinstance(error, RayTaskError) else None
    return cause if isinstance(cause, UnpatchError) else None
