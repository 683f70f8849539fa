"""Adapts a policy server to the policy protocol."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from unpatch.policies.protocol import Hooks, Observation
from unpatch.policies.remote.connection import ServerFault
from unpatch.policies.remote.conversation import Conversation, Question
from unpatch.policies.remote.survey import Remote


class RemotePolicy:
    """A policy that asks a server, with one connection for each running episode.

    Args:
        remote: The server, as `describe_server` found it.
        device: Not used, since the model runs on the server.
    """

    def __init__(self, remote: Remote, device: str) -> None:
        self.model, self._remote = nn.Module(), remote
        self._conversations: dict[str, Conversation] = {}
        self._may_have_restarted = True  # at first, and again after each fault
        self.unjudged: list[bool] = []  # the last call's rows that its defense could not judge

    def act(self, observation: Observation, hooks: Hooks) -> Tensor:
        frames = (255 * observation.images).round().byte().movedim(2, -1).numpy(force=True)
        states = observation.state.numpy(force=True)
        rows = zip(frames, states, observation.instructions, observation.noise_seeds, strict=True)
        actions, self.unjudged = [], []
        for row, (parts, turn) in enumerate(itertools.zip_longest(rows, observation.turns)):
            # Outside a run, each row of the batch is one endless episode.
            episode, asked = turn or (f"row {row}", None)
            try:
                conversation = self._conversation(episode, asked)
                actions.append(conversation.ask(Question(*parts)))
            except Exception:
                self.forget([episode])  # a late reply must never be taken for the next one
                self._may_have_restarted = True
                raise
            self.unjudged.append(conversation.unjudged)
        return torch.from_numpy(self._remote.in_liberos_units(np.stack(actions)))

    def forget(self, episodes: Iterable[str]) -> None:
        """Closes the connections of these episodes."""
        for episode in episodes:
            if conversation := self._conversations.pop(episode, None):
                conversation.close()

    def _conversation(self, episode: str, asked: int | None) -> Conversation:
        remote = self._remote
        if asked == 0:  # it may be a retry
            self.forget([episode])
        if not asked and episode not in self._conversations:
            self._conversations[episode] = remote.identity.begin(
                remote.server, self._may_have_restarted
            )
            self._may_have_restarted = False
        conversation = self._conversations.get(episode)
        if not conversation or asked not in (None, conversation.asked):
            # A new connection would go on without the state that the server had built up.
            raise ServerFault(f"An episode lost its connection to {remote.server.address.url}.")
        return conversation
