"""Asks a server for the actions of one episode."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unpatch.policies.remote import wire
from unpatch.policies.remote.connection import Address, Connection


@dataclass(frozen=True)
class Server:
    """The settings for sending requests to a server.

    Args:
        address: Where it is.
        cameras: The cameras that are rendered for it, in the order of a question's frames.
        takes_reset: Whether it accepts `reset: true` in an episode's first request.
    """

    address: Address
    cameras: tuple[str, ...]
    takes_reset: bool = True


class Question(NamedTuple):
    """One observation to send to a server."""

    frames: np.ndarray  # uint8 (camera, size, size, 3)
    state: np.ndarray
    instruction: str
    noise_seed: int = 0


class Conversation(contextlib.AbstractContextManager):
    """A connection to `server` for one episode, so that its state follows that episode alone."""

    def __init__(self, server: Server) -> None:
        self._server, self._connection = server, Connection(server.address)
        self.metadata = self._connection.metadata
        self.is_ours = "unpatch" in self.metadata
        self.asked = 0
        self.acknowledged_reset = False
        self.unjudged = False  # whether the server's defense could not judge the last question

    def ask(self, question: Question) -> np.ndarray:
        """Returns the server's actions as (chunk, 7), without converting their units."""
        request, resets = self._request(question), self._server.takes_reset and not self.asked
        # Never `reset: false`, since some servers look only for the key.
        reply = self._connection.exchange(request | {wire.RESET_KEY: True} if resets else request)
        if resets and not (isinstance(reply, Mapping) and "actions" in reply):
            self.acknowledged_reset = True
            reply = self._connection.exchange(request)
        actions = self._actions_in(reply)
        self.asked += 1
        self.unjudged = self.is_ours and reply["defense"].get("unjudged", False)
        return actions

    def close(self) -> None:
        self._connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, question: Question) -> dict[str, Any]:
        """Builds openpi's request. A camera that is not rendered is sent as a black image."""
        seen = dict(zip(self._server.cameras, question.frames, strict=True))
        black = np.zeros_like(question.frames[0])
        request = {key: seen.get(camera, black) for camera, key in wire.IMAGE_KEYS.items()}
        request |= {wire.STATE_KEY: question.state, wire.PROMPT_KEY: question.instruction}
        if self.is_ours:  # ask for actions in place of errors, to count unjudged calls and NaNs
            request |= {wire.SEED_KEY: question.noise_seed, wire.UNCHECKED_KEY: True}
        return request

    def _actions_in(self, reply: Any) -> np.ndarray:
        fault = self._connection.fault
        if not isinstance(reply, Mapping):
            raise fault(f"answered with a {type(reply).__name__}, not a map that holds `actions`.")
        if "actions" not in reply:
            words = {k: v if isinstance(v, str | dict) else "…" for k, v in reply.items()}
            raise fault("answered without the key `actions`, which openpi's protocol needs", words)
        try:
            actions = np.array(reply["actions"], np.float32)
        except TypeError, ValueError:
            raise fault("sent `actions` that are not an array in openpi's encoding.") from None
        if actions.shape == (7,) or (actions.ndim == 3 and actions.shape[::2] == (1, 7)):
            actions = actions.reshape(-1, 7)  # a single action, or a batch of one
        if actions.ndim != 2 or actions.shape[1] != 7 or not len(actions):
            raise fault(
                f"sent actions of the shape {actions.shape}, not (chunk, 7). "
                "It must serve a policy for LIBERO."
            )
        return actions
