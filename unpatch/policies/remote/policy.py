"""A server behind the policy protocol."""

import numpy as np
import torch
from torch import Tensor, nn

from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.remote.client import Connection, Server


class RemotePolicy:
    def __init__(self, server: Server, device: str) -> None:
        self.model, self._server = nn.Module(), server
        self._connection: Connection | None = None

    def act(self, observation: Observation, hooks: Hooks) -> Tensor:
        frames = (255 * observation.images).round().byte().movedim(2, -1).numpy(force=True)
        states = observation.state.numpy(force=True)
        rows = zip(frames, states, observation.instructions, observation.noise_seeds, strict=True)
        connection, self._connection = self._connection or Connection(self._server), None
        try:
            actions = [connection.ask(*row) for row in rows]
        except Exception:
            connection.close()  # a late reply must never be taken for the next one
            raise
        self._connection = connection
        return torch.from_numpy(np.stack(actions))
