"""What a defense's stages can ask the engine for: data, stored results and work on the model.

The same stages also run in a dry run, which only counts what is left to do. A stage need not know
that: it ends as soon as it reads a result that is missing, and its caller gets a stand-in.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, Protocol

import numpy as np

from unpatch.artefact import Artefact, NotMade
from unpatch.attacks.placement import PlacedAttack
from unpatch.attacks.recipe import Frames, State
from unpatch.defenses.family import Design
from unpatch.episode import BEHAVIOUR, ControlLoop, Episode
from unpatch.findings import Finding
from unpatch.kernels.search import Range, Trial
from unpatch.kernels.seeds import Split, derive_seed, digest
from unpatch.methods.method import Method
from unpatch.policies.spec import PolicySpec
from unpatch.sim.tasks import Task


class Job(NamedTuple):
    """The making of one artefact."""

    stage: str  # its name in the plan and on the progress bar
    kind: str  # what sort of artefact it is, such as "probe"
    key: str  # from `job_key`
    amount: int = 1
    unit: str = "fits"
    rough_seconds: float = 1.0
    name: str | None = None  # under which `load_run` gives it, if it is of use to anyone


class FrameSource(NamedTuple):
    """Clean frames. As an argument of `compute` or `train` it arrives as the `Frames`."""

    identity: Any  # for keys
    read: Callable[[], Frames]


class Rollout(Protocol):
    """An episode on a fresh layout."""

    @property
    def number(self) -> int:
        """Of its start, within its task and split."""

    @property
    def episode(self) -> Episode: ...


class Search(Hashable, Protocol):
    """A question for tuning: which values of some settings make a defense work best."""

    @property
    def attack(self) -> PlacedAttack: ...

    @property
    def names(self) -> Sequence[str]:
        """The settings to search for."""

    def inputs(self, context: Context) -> Sequence[Artefact]:
        """What the defense is fitted to before any trial."""

    def space(self, context: Context) -> dict[str, Range]: ...

    def grid(self, context: Context) -> list[dict[str, float]] | None:
        """The trials to run in place of Optuna's, if they are fixed."""

    def defense(self, values: Mapping[str, float], exposure: str) -> Any:
        """The defense that a trial runs."""


# From the number of updates that are done: how far the next part goes, and its own arguments.
type Parts = Callable[[int], tuple[int, tuple[Any, ...]]]


class Context(ABC):
    """The engine, for one policy, suite and seed."""

    config: Design
    policy: PolicySpec
    loop: ControlLoop
    tasks: tuple[Task, ...]
    seed: int
    attacks: Mapping[str, PlacedAttack]  # by label
    where: str  # the run folder, for messages

    @abstractmethod
    def frames(self, folder: Path | None, rollouts_per_task: int, split: Split) -> FrameSource:
        """The frames of the data set in `folder` or, without one, of clean rollouts."""

    @abstractmethod
    def patch(self, attack: PlacedAttack) -> Artefact:
        """The attack's `pixels`."""

    @abstractmethod
    def rollouts(
        self, split: Split, per_task: int, attack: PlacedAttack | None = None, intervals: int = 0
    ) -> list[Any]:
        """Lays out undefended rollouts that record activations. `collect` runs them."""

    @abstractmethod
    def collect(self, stage: str, rollouts: Sequence[Rollout]) -> None: ...

    @abstractmethod
    def activations(
        self, rollouts: Sequence[Rollout], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each rollout: pooled activations (call, width), and which calls saw the patch."""

    @abstractmethod
    def artefact(self, job: Job, make: Callable[[], Mapping[str, Any]]) -> Artefact:
        """The stored result of the job. `make` is called only if there is none."""

    @abstractmethod
    def keep(self, arrays: Mapping[str, Any]) -> Artefact:
        """An artefact that is so quick to derive from others that it is not stored."""

    @abstractmethod
    def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `function(policy, device, *arguments)` where the model is. Call it in `make`."""

    @abstractmethod
    def train(
        self,
        job: Job,
        train: Callable[..., State],
        *arguments: Any,
        batch: int,
        spreads: bool = False,
        parts: Parts | None = None,
    ) -> State:
        """Runs `train(policy, device, *arguments, state, until)` in parts. Call it in `make`.

        Each part returns the state for the next, with the number of updates done as "update".
        It is saved, so a resumed run loses little. If `spreads`, the rows of a `batch` may be
        shared among several GPUs. Without `parts`, a part lasts about 20 seconds.
        """

    @abstractmethod
    def trials(self, search: Search, exposure: str | None) -> tuple[list[Trial], float]:
        """The search's trials in closed loop, and the success without a defense.

        Success is that at `exposure` or, without one, over all that tuning runs under.
        """

    @abstractmethod
    def fitting(self, defense: Any, attack: PlacedAttack) -> tuple[Context, PlacedAttack]:
        """Where a defense that faces this attack is fitted, and on which attack."""

    @abstractmethod
    def note(self, finding: Finding) -> None:
        """Records something for the report."""

    @abstractmethod
    def together[T](self, *stages: Callable[[], T]) -> list[T]:
        """The results of stages that do not depend on each other, which may run side by side."""

    @abstractmethod
    def once[T](self, name: Hashable, compute: Callable[[], T]) -> T:
        """What `compute` gave when this name was first asked for."""

    def each[Item, T](self, stage: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        return self.together(*(functools.partial(stage, item) for item in items))


class Asked(NamedTuple):
    """A stage with its arguments."""

    stage: Callable[..., Any]
    arguments: tuple[Any, ...]
    command: str | None


def stage[C: Context, **P, T](
    command: str | None = None, stand_in: Callable[[str], Any] = Artefact
) -> Callable[[Callable[Concatenate[C, P], T]], Callable[Concatenate[C, P], T]]:
    """Marks a function of a context and hashable arguments as a stage, which is done only once.

    Args:
        command: The single-stage command that does it: "attack", "collect" or "fit".
        stand_in: Makes a dry run's result from a name for it. `unknown_number` is for a float.
    """

    def marked(function: Callable[Concatenate[C, P], T]) -> Callable[Concatenate[C, P], T]:
        @functools.wraps(function)
        def remembered(context: C, /, *arguments: P.args, **named: P.kwargs) -> T:
            def compute() -> T:
                try:
                    return function(context, *arguments, **named)
                except NotMade as missing:
                    # Methods that differ only in their names must get the same stand-in.
                    rest = [a for a in arguments if not isinstance(a, PlacedAttack | Method)]
                    return stand_in(digest(function.__qualname__, missing.args, repr(rest)))

            assert not named, "A stage's arguments are given by position."
            return context.once(Asked(remembered, arguments, command), compute)

        return remembered

    return marked


def unknown_number(*what: Any) -> float:
    """Stands, in a dry run, for a number that is yet to be found. Each differs from every other."""
    return 1 + derive_seed(what) / 2**60


def job_key(*ingredients: Any) -> str:
    """An artefact's key, from all that goes into it. The ingredients must go into JSON."""
    return digest(BEHAVIOUR, ingredients)


def keys_of(rollouts: Sequence[Rollout]) -> list[str]:
    return [rollout.episode.key for rollout in rollouts]
