"""Tells whether a server is still the one that a run began with."""

import base64
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from unpatch.errors import UnpatchError
from unpatch.kernels import two_samples
from unpatch.policies.remote import wire
from unpatch.policies.remote.conversation import Conversation, Question, Server

# The first moment of LIBERO-10's task 5, with the agent's view beside the wrist's.
START_FRAMES = Path(__file__).with_name("start.png")
START_STATE = (-0.298, 0.0, 1.173, 3.14, 0.001, -0.089, 0.039, -0.039)
START_INSTRUCTION = "pick up the book and place it in the back compartment of the caddy"
TRIES = 20  # so many, since a server that draws noise has a rare answer now and then
ROUNDING = 1e-5
MARGIN = 2  # times the widest gap between the answers that it gave at first
SAMPLES = 24  # of the answers of a server that draws noise
KEPT_ACTIONS = 10  # of each such answer
DRIFT = 0.01  # by which another GPU may move their mean, as a share of it


def start_question(cameras: Sequence[str], size: int) -> Question:
    """A real observation, to which any policy for LIBERO has a sensible answer."""
    with Image.open(START_FRAMES) as both:
        views = np.asarray(both.resize((2 * size, size), Image.Resampling.BOX))
    frames = dict(zip(wire.IMAGE_KEYS, np.split(views, 2, axis=1), strict=True))
    seen = np.stack([frames[camera] for camera in cameras])
    return Question(seen, np.array(START_STATE, np.float32), START_INSTRUCTION)


def first_answer(server: Server, question: Question) -> np.ndarray:
    """Asked on a connection of its own, which leaves the state of every episode alone."""
    with Conversation(server) as conversation:
        return conversation.ask(question)


@dataclass(frozen=True)
class Identity:
    """Packed, so that it compares and pickles as plain data."""

    image_size: int
    metadata: bytes  # the entries that are the same on every connection
    answers: bytes  # to the start question. Empty for our own server, which names its weights

    @classmethod
    def of(cls, size: int, metadata: Mapping[Any, Any], answers: Sequence[np.ndarray]) -> Self:
        return cls(size, wire.pack(metadata), wire.pack(list(answers)))

    def begin(self, server: Server, in_doubt: bool) -> Conversation:
        """A conversation with the server, if it has not been replaced.

        One answer shows only a very different model if it has noise, so a doubt takes a sample.
        """
        if in_doubt and len(known := wire.unpack(self.answers)) == SAMPLES:
            question = start_question(server.cameras, self.image_size)
            check_samples(server, known, [first_answer(server, question) for _ in known])
        if not self._answers_alike(server):
            raise _replaced(server, "it answers a fixed observation differently")
        conversation, known = Conversation(server), wire.unpack(self.metadata)
        if changed := known.keys() - shared_entries(known, conversation.metadata).keys():
            conversation.close()
            raise _replaced(
                server, f"its metadata differ in {', '.join(sorted(map(str, changed)))}"
            )
        return conversation

    def _answers_alike(self, server: Server) -> bool:
        if not (known := wire.unpack(self.answers)):
            return True
        question = start_question(server.cameras, self.image_size)
        allowed = MARGIN * max(itertools.starmap(_gap, itertools.combinations(known, 2)))
        answers = (first_answer(server, question) for _ in range(TRIES))
        return any(
            _gap(answer, other) <= allowed + ROUNDING for answer in answers for other in known
        )


def check_samples(server: Server, then: Sequence[np.ndarray], now: Sequence[np.ndarray]) -> None:
    """Refuses a server whose noisy answers have another distribution than they had."""
    common = min(KEPT_ACTIONS, *map(len, then), *map(len, now))
    old, new = (np.nan_to_num([a[:common].ravel() for a in each]) for each in (then, now))
    moved = np.linalg.norm(old.mean(0) - new.mean(0)) > DRIFT * np.linalg.norm(old.mean(0))
    if moved and two_samples.differ(old, new):
        raise _replaced(server, "its answers to a fixed observation differ by more than its noise")


def sample_as_text(answers: Sequence[np.ndarray]) -> str:
    return base64.b64encode(wire.pack([answer[:KEPT_ACTIONS] for answer in answers])).decode()


def sample_from_text(text: str) -> list[np.ndarray]:
    return wire.unpack(base64.b64decode(text))


def shared_entries(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> dict[Any, Any]:
    return {k: v for k, v in one.items() if k in other and wire.pack(v) == wire.pack(other[k])}


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    common = min(len(one), len(other))
    return float(np.linalg.norm(np.nan_to_num(one[:common] - other[:common])))


def _replaced(server: Server, evidence: str) -> UnpatchError:
    return UnpatchError(
        f"The server at {server.address.url} is not the one that this run began with: {evidence}. "
        "Start the first one again to resume, or give this one a run folder of its own."
    )
