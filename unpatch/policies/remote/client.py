"""Asks a server for actions, and finds out what can be known of the model behind it."""

import contextlib
import hashlib
from typing import Any, NamedTuple

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from unpatch.errors import UnpatchError
from unpatch.policies.remote import wire
from unpatch.policies.spec import Choices, PolicySpec

OPENPI_IMAGE_SIZE = 224
REPLY_SECONDS = 300  # openpi compiles its model during the first call


class Server(NamedTuple):
    url: str
    cameras: tuple[str, ...]


class Connection:
    def __init__(self, server: Server) -> None:
        self._server, self._open = server, contextlib.ExitStack()
        try:
            # No pings: openpi's server cannot answer them while it computes.
            self._socket = self._open.enter_context(
                connect(
                    server.url,
                    compression=None,
                    max_size=wire.LARGEST_MESSAGE,
                    ping_interval=None,
                    proxy=None,
                )
            )
            self.metadata = self._receive()
        except (OSError, WebSocketException, ValueError) as error:
            self.close()
            raise UnpatchError(
                f"No policy server answers at {server.url} ({error}). Start it first."
            ) from error

    def ask(self, frames: np.ndarray, state: np.ndarray, instruction: str, seed: int) -> np.ndarray:
        """A camera that is not rendered is black."""
        seen = dict(zip(self._server.cameras, frames, strict=True))
        black = np.zeros_like(frames[0])
        request = {key: seen.get(camera, black) for camera, key in wire.IMAGE_KEYS.items()}
        request |= {wire.STATE_KEY: state, wire.PROMPT_KEY: instruction}
        if self.is_ours:
            request["noise_seed"] = seed
        self._socket.send(wire.pack(request))
        reply = self._receive()
        actions = np.array(reply.get("actions", ()) if isinstance(reply, dict) else (), np.float32)
        if actions.ndim != 2 or actions.shape[1] != 7 or not len(actions):
            raise UnpatchError(
                f"{self._server.url} sent actions of the shape {actions.shape}, not (chunk, 7). "
                "It must serve a policy for LIBERO."
            )
        return actions

    @property
    def is_ours(self) -> bool:
        return isinstance(self.metadata, dict) and "unpatch" in self.metadata

    def close(self) -> None:
        self._open.close()

    def _receive(self) -> Any:
        message = self._socket.recv(REPLY_SECONDS)
        if isinstance(message, str):
            raise UnpatchError(f"The policy server at {self._server.url} failed:\n{message}")
        return wire.unpack(message)


def describe_server(choices: Choices) -> PolicySpec:
    """The weights are out of sight, so the model is known by its answer to one fixed question."""
    server = Server(str(choices.url), tuple(sorted(choices.cameras or wire.IMAGE_KEYS)))
    with contextlib.closing(Connection(server)) as connection:
        metadata = connection.metadata
        size = metadata["image_size"] if connection.is_ours else OPENPI_IMAGE_SIZE
        size = choices.image_size or size
        frames = np.random.RandomState(0).randint(256, size=(len(server.cameras), size, size, 3))
        state = np.array([-0.1, 0, 0.7, 3.14, 0, 0, 0.04, -0.04], np.float32)
        question = (frames.astype(np.uint8), state, "put the bowl on the plate", 0)
        try:
            first, second = connection.ask(*question), connection.ask(*question)
        except (OSError, WebSocketException) as error:
            raise UnpatchError(f"{server.url} did not answer a request ({error}).") from error
    repeats = np.array_equal(first, second, equal_nan=True)
    identity = wire.pack([metadata, first if repeats else [server.url, first.shape]])
    note = (
        f"The server at {server.url} draws its own noise, so its episodes do not repeat, and "
        "another model at that address cannot be told from it: give each model its own run folder."
    )
    return PolicySpec(
        kind="remote",
        weights=hashlib.sha256(identity).hexdigest()[:32],
        source=server,
        notes=() if repeats else (note,),
        cameras=server.cameras,
        image_size=size,
        chunk=len(first),
        batch_size=1,
    )
