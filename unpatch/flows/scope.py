"""The part of a `Context` that needs no other stage: storing, noting, and work on the model."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from unpatch.actors import gpus
from unpatch.actors.training import Training
from unpatch.artefact import Artefact, make_artefact
from unpatch.attacks.recipe import State
from unpatch.config import Config
from unpatch.defenses.context import Context, FrameSource, Job, Parts, Rollout
from unpatch.findings import Finding
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.methods.parcel import call_parcelled, parcelled

PART_SECONDS, FEWEST_PARTS = 20, 20
BYTES_PER_SECOND = 2e7  # of state: a part lasts long enough for saving it to cost little
IMAGES_WORTH_SEVERAL_GPUS = 50_000


class Scope(Context):
    """One setup in one session. The engine's own stages are written against this."""

    config: Config

    def __init__(self, session: Session, setup: Setup) -> None:
        self.session, self.setup, self.config = session, setup, session.config
        self.policy, self.loop, self.tasks = setup.policy, setup.loop, setup.tasks
        self.seed, self.attacks, self.where = setup.seed, setup.attacks, str(session.folder.path)

    def collect(self, stage: str, rollouts: Sequence[Any]) -> None:
        self.session.rollouts(stage, self.setup, rollouts)

    def activations(
        self, rollouts: Sequence[Rollout], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        return self.session.activations([rollout.episode for rollout in rollouts], layer)

    def artefact(self, job: Job, make: Callable[[], Mapping[str, Any]]) -> Artefact:
        if job.name:
            entry = self.setup.labels | {"kind": job.kind, "name": job.name, "key": job.key}
            self.session.named_artefacts.append(entry)
        return self.session.artefact(job, make)

    def keep(self, arrays: Mapping[str, Any]) -> Artefact:
        return self.session.hold(make_artefact(arrays))

    def note(self, finding: Finding) -> None:
        self.session.findings.append(finding.model_copy(update=self.setup.labels))

    def together[T](self, *stages: Callable[[], T]) -> list[T]:
        return self.session.together(*stages)

    def once[T](self, name: Hashable, compute: Callable[[], T]) -> T:
        return self.session.once((self.setup, name), compute)

    def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        sent = [a.read() if isinstance(a, FrameSource) else parcelled(a) for a in arguments]
        return self.session.pool.compute(self.policy, call_parcelled, parcelled(function), *sent)

    def train(
        self,
        job: Job,
        train: Callable[..., State],
        *arguments: Any,
        batch: int,
        spreads: bool = False,
        parts: Parts | None = None,
    ) -> State:
        session, progress = self.session, f"{job.kind}-progress"
        saved = session.store.get(progress, job.key)
        training, updates = Training(dict(saved.arrays) if saved else {}), 1
        members = batch if spreads and job.amount * batch >= IMAGES_WORTH_SEVERAL_GPUS else 1
        sent = [self._for_many_parts(value) for value in (train, *arguments)]
        while True:
            done = int(training.state.get("update", 0))
            until, more = parts(done) if parts else (min(job.amount, done + updates), ())
            part = (job.stage, batch, until, *sent, *more)
            took = session.pool.train(self.policy, training, _part, *part, members=members)
            if until == job.amount:
                session.pool.finish(training)
                return training.state
            session.store.put(progress, job.key, training.state)
            session.reached(until)
            size = sum(array.nbytes for array in training.state.values())
            seconds = PART_SECONDS + size / BYTES_PER_SECOND
            updates = math.ceil(min(updates * seconds / took, job.amount / FEWEST_PARTS))

    def _for_many_parts(self, value: Any) -> Any:
        """Frames are sent once, however many parts and jobs use them."""
        if not isinstance(value, FrameSource):
            return parcelled(value)
        return self.once(value.read, lambda: self.session.pool.share(value.read()))


def _part(
    policy: Any, device: str, state: State, stage: str, batch: int, until: int, *given: Any
) -> tuple[State, float]:
    """Runs one part and times it there, since the wait for a policy says nothing of its pace."""
    started = time.monotonic()
    remedy = (
        f"Lower its `batch`, which is {batch}, or set `policy.precision: bfloat16`. "
        "docs/vlas.md says what each job needs."
    )
    with gpus.explaining_memory(f"in the stage '{stage}'", remedy):
        return call_parcelled(policy, device, *given, state, until), time.monotonic() - started
