"""Moves a training run's state, which stays in the policy actors from one part to the next."""

import asyncio
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unpatch.actors.shipping import BYTES_PER_PIECE

type State = dict[str, np.ndarray]


class Training:
    """The driver's copy of a training state, for saving and for actors that join in.

    The state travels in pieces, since an encoder's weights and moments outgrow Ray's object store.
    """

    def __init__(self, state: State) -> None:
        self.state, self.name = state, uuid.uuid4().hex
        self.holders: set[Any] = set()

    async def hand_to(self, actors: Sequence[Any], patience: float) -> None:
        """Makes these actors the holders of the state, and sends it to those that lack it."""
        import ray  # Ray must not be imported before its environment variables are set

        self.release(keep=actors)
        newcomers = [actor for actor in actors if actor not in self.holders]
        for names in pieces(self.state) if newcomers else ():
            piece = ray.put({name: self.state[name] for name in names})  # one copy serves the node
            sending = (actor.hold_state.remote(self.name, piece) for actor in newcomers)
            await asyncio.wait_for(asyncio.gather(*sending), patience)
        self.holders = set(actors)

    async def fetch_from(self, actor: Any, patience: float) -> None:
        """Replaces the driver's copy with the state that an actor holds."""
        state: State = {}
        for names in await asyncio.wait_for(actor.state_pieces.remote(self.name), patience):
            state |= copied(await asyncio.wait_for(actor.state.remote(self.name, names), patience))
        self.state = state

    def release(self, keep: Sequence[Any] = ()) -> None:
        """Tells all holders except those in `keep` to drop the state."""
        for actor in self.holders.difference(keep):
            actor.drop_state.remote(self.name).future()  # the future absorbs a dead actor's error
        self.holders.intersection_update(keep)


def pieces(state: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
    """Yields the names of a state's arrays, in groups that are small enough to send."""
    names, size = [], 0
    for name, array in state.items():
        names.append(name)
        size += array.nbytes
        if size >= BYTES_PER_PIECE:
            yield names
            names, size = [], 0
    if names:
        yield names


def in_saved_layout(state: Mapping[str, Any]) -> State:
    """Lays a state out as a saved one is, so that a resumed run rounds as an unbroken one does."""
    return {name: np.asarray(array, order="C") for name, array in state.items()}


def copied(piece: Mapping[str, np.ndarray]) -> State:
    """Copies arrays, since those that Ray delivers are read-only and occupy its object store."""
    return {name: np.array(array) for name, array in piece.items()}
