"""Works out how many simulators and policy replicas fit on each node."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unpatch.actors.schedule import SCENES_KEPT
from unpatch.policies.spec import PolicySpec

SIMULATORS_PER_CPU_POLICY = 4
# These cover a fast simulator's peak with one scene, and its peak for each scene if it keeps more.
BYTES_PER_SIMULATOR, BYTES_PER_SCENE = 1.3e9, 0.8e9
BYTES_PER_STOCK_SIMULATOR = 2e9
BYTES_PER_PARAMETER = 5  # on a CPU: float32, and room to work
BYTES_BESIDE_A_GPU = 4e9  # of main memory, for CUDA's libraries and a checkpoint that is loading
LARGE_MODEL = 20_000_000  # parameters


class Node(NamedTuple):
    """A machine in the cluster, and the resources that it offers."""

    id: str
    name: str
    cores: int
    gpus: int
    memory: float


class Room(NamedTuple):
    """How many simulators fit on a node, and how many scenes each may keep loaded."""

    simulators: int
    scenes: int


class Slot(NamedTuple):
    """The position of one actor on a node."""

    node: Node
    number: int  # counted within the node
    spare: bool = False  # a spare replica only trains, and simulators do not ask it


def room_on(node: Node, spec: PolicySpec, on_gpus: bool, is_stock: bool = False) -> Room:
    """Fits simulators and their scenes into the memory that the node's replicas leave."""
    replicas = sum(not slot.spare for slot in policy_slots([node], spec, on_gpus))
    each = BYTES_BESIDE_A_GPU if on_gpus else BYTES_PER_PARAMETER * spec.parameters
    left = node.memory - replicas * each
    if is_stock:  # which holds one episode at a time, and so needs no second scene
        return Room(min(node.cores, max(1, int(left / BYTES_PER_STOCK_SIMULATOR))), 1)
    simulators = max(1, min(node.cores, int(left / BYTES_PER_SIMULATOR)))
    scenes = max(1, min(SCENES_KEPT, int(left / simulators / BYTES_PER_SCENE)))
    return Room(min(node.cores, simulators), scenes)


def simulator_slots(nodes: Sequence[Node], count_on: Callable[[Node], int]) -> list[Slot]:
    """Lists the slots for simulators, in an order that spreads the first few over all nodes."""
    slots = (Slot(node, number) for node in nodes for number in range(count_on(node)))
    return sorted(slots, key=lambda slot: slot.number)


def policy_slots(nodes: Sequence[Node], spec: PolicySpec, on_gpus: bool) -> list[Slot]:
    """Lists the slots for a policy's replicas, node by node."""
    slots = []
    for node in nodes:
        if on_gpus:
            most = serving = node.gpus * spec.per_gpu
        elif spec.parameters < LARGE_MODEL:
            most, serving = node.cores, math.ceil(node.cores / SIMULATORS_PER_CPU_POLICY)
        else:
            # A large model on one thread is the bottleneck, so each core gets a replica if it fits.
            pair = BYTES_PER_PARAMETER * spec.parameters + BYTES_PER_SIMULATOR
            most = serving = min(node.cores, max(1, int(node.memory / pair)))
        slots += [Slot(node, number, number >= serving) for number in range(most)]
    return slots
