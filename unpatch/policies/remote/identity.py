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
TRIES = 20  # to get a familiar answer, since a server that draws noise sometimes gives a rare one
ROUNDING = 1e-5
MARGIN = 2  # a familiar answer is within this many times the widest gap among the first ones
SAMPLES = 24  # how many answers are kept from a server that draws noise
KEPT_ACTIONS = 10  # how many actions are kept from each such answer
DRIFT = 0.01  # the relative change in their mean that another GPU may cause


def start_question(cameras: Sequence[str], size: int) -> Question:
    """Returns a real observation, to which any policy for LIBERO has a sensible answer."""
    with Image.open(START_FRAMES) as both:
        views = np.asarray(both.resize((2 * size, size), Image.Resampling.BOX))
    frames = dict(zip(wire.IMAGE_KEYS, np.split(views, 2, axis=1), strict=True))
    seen = np.stack([frames[camera] for camera in cameras])
    return Question(seen, np.array(START_STATE, np.float32), START_INSTRUCTION)


def first_answer(server: Server, question: Question) -> np.ndarray:
    """Asks one question on a new connection, so that no episode's state is affected."""
    with Conversation(server) as conversation:
        return conversation.ask(question)


@dataclass(frozen=True)
class Identity:
    """What a server said when the run began, by which it is recognised later.

    The values are packed as MessagePack, so that they compare and pickle as plain data.

    Args:
        image_size: The side of the images that the server was sent.
        metadata: The entries of its metadata that are the same on every connection.
        answers: Its answers to `start_question`. There are none for `unpatch serve`, whose metadata
            name its weights.
    """

    image_size: int
    metadata: bytes
    answers: bytes

    @classmethod
    def of(cls, size: int, metadata: Mapping[Any, Any], answers: Sequence[np.ndarray]) -> Self:
        return cls(size, wire.pack(metadata), wire.pack(list(answers)))

    def begin(self, server: Server, may_have_restarted: bool) -> Conversation:
        """Opens a conversation with the server, or raises an error if it has been replaced.

        If the server draws noise, one answer reveals only a very different model. So a whole sample
        of answers is compared when it `may_have_restarted`.
        """
        if may_have_restarted and len(known := wire.unpack(self.answers)) == SAMPLES:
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
    """Returns the entries that are equal in both mappings."""
    return {k: v for k, v in one.items() if k in other and wire.pack(v) == wire.pack(other[k])}


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    common = min(len(one), len(other))
    return float(np.linalg.norm(np.nan_to_num(one[:common] - other[:common])))


def _replaced(server: Server, evidence: str) -> UnpatchError:
    return UnpatchError(
        f"The server at {server.address.url} is not the one that this run began with: {evidence}. "
        "Start the first one again to resume, or give this one a run folder of its own."
    )
