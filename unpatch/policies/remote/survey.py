"""Sends a server trial requests, to learn its model, its state and what its actions mean."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unpatch.errors import UnpatchError
from unpatch.policies.actions import GRIPPER, Gripper, absolute_poses, are_poses, unknown_gripper
from unpatch.policies.remote import wire
from unpatch.policies.remote.connection import Address, ServerFault, ServerSilent
from unpatch.policies.remote.conversation import Conversation, Question, Server
from unpatch.policies.remote.identity import (
    SAMPLES,
    Identity,
    check_samples,
    first_answer,
    sample_as_text,
    sample_from_text,
    shared_entries,
    start_question,
)
from unpatch.policies.spec import Choices, PolicySpec, Use

OPENPI_IMAGE_SIZE = 224
SLACK = 0.25  # how far a gripper's action may be from the value that it stands for
NEAR_HAND = 0.1  # in metres
FINGERS_CLOSED = np.array([1] * 6 + [0.25] * 2, np.float32)  # as a factor on the state


@dataclass(frozen=True)
class Remote:
    """What a `RemotePolicy` is built from.

    Args:
        server: The settings for sending it requests.
        identity: What it is recognised by.
        gripper: Its convention for the gripper, or None if that is LIBERO's.
    """

    server: Server
    identity: Identity
    gripper: Gripper | None

    def in_liberos_units(self, actions: np.ndarray) -> np.ndarray:
        return self.gripper.to_libero(actions) if self.gripper else actions


def describe_server(choices: Choices, use: Use) -> PolicySpec:
    """Returns a server's spec. Its weights cannot be seen, so its answers are hashed instead."""
    try:
        return _Survey(choices).spec(use.commits)
    except ServerFault as fault:
        raise UnpatchError(str(fault)) from fault


class _Survey:
    def __init__(self, choices: Choices) -> None:
        address = Address.of(str(choices.url))
        self._choices, self._url = choices, address.url
        cameras = tuple(sorted(choices.cameras or wire.IMAGE_KEYS))
        self._server = Server(address, cameras, takes_reset=False)
        with Conversation(self._server) as talk:
            self._metadata, self._is_ours = talk.metadata, talk.is_ours
            self._keeps_state = talk.is_ours and self._metadata.pop("keeps_state", False)
            native = talk.metadata["image_size"] if talk.is_ours else OPENPI_IMAGE_SIZE
            self._size = choices.image_size or native
            self._noise = _noise_question(len(cameras), self._size)
            self._start = start_question(cameras, self._size)
            grasping = self._start._replace(state=self._start.state * FINGERS_CLOSED)
            questions = (self._noise, self._noise, self._start, grasping)
            self._in_a_row = [talk.ask(question) for question in questions]
        self._acknowledges_reset = False
        self._fresh = [self._answer_after_reset(), first_answer(self._server, self._start)]
        self._repeats = _same(*self._fresh)
        while not self._repeats and len(self._fresh) < SAMPLES:
            self._fresh.append(first_answer(self._server, self._start))

    def spec(self, kept: Mapping[str, str]) -> PolicySpec:
        choices, server, first = self._choices, self._server, self._in_a_row[0]
        if not self._is_ours:
            self._check_meaning()
        gripper = None if choices.gripper == Gripper() else choices.gripper
        given = [choice for choice in (gripper, choices.one_at_a_time) if choice is not None]
        name = wire.pack([self._metadata, *self._behaviour(), *given])
        weights = hashlib.sha256(name).hexdigest()[:32]
        identity = Identity.of(self._size, self._metadata, [] if self._is_ours else self._fresh)
        note = (
            f"The server at {self._url} answers one observation in different ways, so its episodes "
            "do not repeat. It draws its own noise, or keeps state that `reset` does not clear."
        )
        return PolicySpec(
            kind="remote",
            weights=weights,
            source=Remote(server, identity, gripper),
            commits={} if self._repeats else self._first_sample(weights, kept),
            notes=() if self._repeats else (note,),
            cameras=server.cameras,
            image_size=self._size,
            chunk=len(first),
            batch_size=1,
            one_at_a_time=self._one_at_a_time(),
        )

    def _first_sample(self, weights: str, kept: Mapping[str, str]) -> dict[str, str]:
        """Returns the sample of noisy answers that the run keeps, and checks new answers by it.

        Noisy answers cannot be part of a key, so the run stores them as it stores a hub's commit.
        """
        name = f"{self._url} {weights} {self._size} {' '.join(self._server.cameras)}"
        if name not in kept:
            return {name: sample_as_text(self._fresh)}
        check_samples(self._server, sample_from_text(kept[name]), self._fresh)
        return {name: kept[name]}

    def _answer_after_reset(self) -> np.ndarray:
        """Returns the answer to an episode's first request.

        It also finds out whether the server accepts `reset`, and drops the metadata that differ
        between connections.
        """
        resetting = replace(self._server, takes_reset=True)
        with Conversation(resetting) as talk:
            self._metadata = shared_entries(self._metadata, talk.metadata)
            try:
                answer = talk.ask(self._start)
            except ServerSilent as fault:
                raise ServerFault(
                    f"{fault} The request began an episode with `reset: true`, which needs a reply."
                ) from fault
            except ServerFault:  # it refuses keys that it does not know
                pass
            else:
                self._server, self._acknowledges_reset = resetting, talk.acknowledged_reset
                return answer
        return first_answer(self._server, self._start)

    @property
    def _is_stateless(self) -> bool:
        first, again, later, _ = self._in_a_row
        # A defense may keep state only after it has found a patch, which no question here shows.
        forgets = _same(first, again) and _same(later, self._fresh[0])
        return self._repeats and forgets and not self._keeps_state

    def _behaviour(self) -> list[Any]:
        """Returns the values that stand for the server's behaviour in the policy's key.

        The way that episodes are kept apart is among them only if the server may keep state.
        """
        first = self._in_a_row[0]
        if self._is_stateless:
            return [first]
        if self._repeats:
            return [self._fresh[0], *self._two_turns()]
        return [self._url, first.shape, "a connection for each episode"]

    def _two_turns(self, interrupted: bool = False) -> list[np.ndarray]:
        with Conversation(self._server) as talk:
            first = talk.ask(self._noise)
            if interrupted:
                with Conversation(self._server) as other:
                    other.ask(self._start)
                    other.ask(self._start)  # so that even a count of calls differs
            return [first, talk.ask(self._noise)]

    def _one_at_a_time(self) -> bool:
        if told := self._choices.one_at_a_time:
            return True
        if self._is_shared():
            if told is False:
                raise UnpatchError(
                    f"policy.one_at_a_time: the server at {self._url} cannot keep two episodes "
                    "apart. Remove this key."
                )
            return True
        # Noise hides state, so look for signs of it. Single actions mostly come from a queue.
        has_signs = self._acknowledges_reset or len(self._fresh[0]) == 1
        return told is None and not self._repeats and has_signs

    def _is_shared(self) -> bool:
        """Whether episodes on two connections are seen to disturb each other."""
        if self._is_ours:
            return self._metadata.get("one_at_a_time", False)
        try:
            interrupted = self._two_turns(interrupted=True)
        except ServerFault:  # it serves one client at a time
            return True
        return self._repeats and not _same(interrupted[1], self._two_turns()[1])

    def _check_meaning(self) -> None:
        """Refuses actions that are not finite, are poses, or have another gripper convention.

        The last check relies on the gripper being open at an episode's start, with nothing to
        grasp.
        """
        who, answers = f"The server at {self._url}", [*self._in_a_row, *self._fresh]
        if not any(np.isfinite(answer).all() for answer in self._fresh):
            raise UnpatchError(
                f"{who} answers an ordinary observation with actions that are not finite. Check "
                "its weights, its precision and its normalisation statistics."
            )
        if are_poses(np.median(np.abs(np.concatenate(self._fresh)), axis=0)):
            raise absolute_poses(who, "it answered with a turn near π")
        pairs = ((self._in_a_row[0], self._noise), (self._fresh[0], self._start))
        if all(np.linalg.norm(a[0, :3] - q.state[:3]) < NEAR_HAND for a, q in pairs):
            raise absolute_poses(who, "its actions follow the position of the hand")
        # Answers that ignore the observation show no convention.
        if self._choices.gripper or all(_same(answers[0], other) for other in answers):
            return
        at_start = np.median([answer[0, GRIPPER] for answer in self._fresh])
        if at_start > 1 - SLACK:
            raise unknown_gripper(who, "it answered 1 at an episode's start, with nothing to grasp")
        grips = np.concatenate(answers)[:, GRIPPER]
        if grips.min() > -SLACK and grips.max() > 1 - SLACK and abs(at_start) < SLACK:
            raise unknown_gripper(who, "it answered 0 at an episode's start, and never -1")


def _noise_question(cameras: int, size: int) -> Question:
    frames = np.random.RandomState(0).randint(256, size=(cameras, size, size, 3))
    state = np.array([-0.1, 0, 0.7, 3.14, 0, 0, 0.04, -0.04], np.float32)
    return Question(frames.astype(np.uint8), state, "put the bowl on the plate")


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)
