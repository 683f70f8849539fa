"""What an episode is, what it asks of a policy, and what comes of it."""

import functools
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from unpatch.kernels.seeds import derive_seed, digest, digest_of_json
from unpatch.sim.packages import PROVED
from unpatch.sim.tasks import Task
from unpatch.sim.view import View

# In every key. A change to one method or policy goes into the keys of that one instead.
BEHAVIOUR = 1
# The hf-libero, robosuite and MuJoCo that define the benchmark. Keys name these and not what is
# installed, because `unpatch.sim` runs only on releases that are proved to give the same episodes.
BENCHMARK = ("0.1.6", "1.4.0", "3.3.2")
SIMULATOR_PACKAGES = tuple(PROVED)
# A key's parts have their JSON as `text`: a sweep repeats each of them thousands of times.
_json = functools.lru_cache(maxsize=2**16)(json.dumps)


@dataclass(frozen=True)
class ControlLoop:
    """How a policy and a simulator are put together: what the policy sees, and how often."""

    policy_kind: str
    weights: str
    replan_every: int
    simulator: str
    view: View
    step_limit: int

    @functools.cached_property
    def key(self) -> str:
        return digest(BEHAVIOUR, BENCHMARK, asdict(self))


@dataclass(frozen=True)
class Start:
    """How an episode begins: its task, and where the objects lie."""

    task: Task
    layout_seed: int
    init_state: int | None  # None: the task's own sampler places the objects

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.task.suite, self.task.index, self.layout_seed, self.init_state

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(self.identity)

    def random_corner(self, side: int, height: int, width: int) -> tuple[int, int]:
        """Draws a patch's corner. It is the same for all patches of one size."""
        return self.seed_for("x") % (side - width + 1), self.seed_for("y") % (side - height + 1)

    def seed_for(self, *purpose: Any) -> int:
        """A seed that depends only on the start, so that all arms of an experiment are paired."""
        return derive_seed(self.identity, purpose)


@dataclass(frozen=True)
class Exposure:
    """Which patch an episode shows, where, and during which intervals of steps."""

    patch: str  # an artefact's digest
    corner: tuple[int, int]
    intervals: tuple[tuple[int, int], ...]

    @property
    def text(self) -> str:
        corner, intervals = _json(self.corner), _json(self.intervals)
        return f'{{"corner": {corner}, "intervals": {intervals}, "patch": "{self.patch}"}}'

    @property
    def picture(self) -> tuple[str, tuple[int, int]]:
        """What it adds to a frame while it shows."""
        return self.patch, self.corner

    def shows_at(self, step: int) -> bool:
        return any(first <= step < end for first, end in self.intervals)


@dataclass(frozen=True)
class FittedDefense:
    """Names a defense, with its settings and all that it was fitted to, without holding its code.

    Simulators pass it along with each call. A policy is sent the defense itself once, by `text`.
    """

    text: str  # all that decides what it does, as JSON
    artefacts: tuple[str, ...] = ()  # the digests of what it was fitted to
    brings_weights: bool = False


@dataclass(frozen=True)
class Episode:
    """One rollout to be run. Its `key` is a hash of all that can change its outcome."""

    loop: ControlLoop
    start: Start
    exposure: Exposure | None = None
    defense: FittedDefense | None = None
    # Kept beside the result. It follows from the start's split, and changes no outcome.
    records: Literal["activations", "frames"] | None = None

    @functools.cached_property
    def key(self) -> str:
        exposure, defense = (p.text if p else "null" for p in (self.exposure, self.defense))
        parts = f'"{self.loop.key}", {self.start.text}, [{exposure}, {defense}]'
        is_sampled = self.start.init_state is None and self.loop.simulator == "fast"
        if is_sampled and self.start.task.begins_on_fixture:
            parts += ', "on its fixture"'  # before 0.4, that object began a metre above the table
        return digest_of_json(f"[{parts}]")

    @property
    def trunk(self) -> tuple[str, ...]:
        """Episodes with the same trunk run as one until their actions differ.

        Stock LIBERO cannot fork, a server may keep each episode's state, and other weights give
        other actions from the first call.
        """
        if self.loop.simulator == "stock" or self.loop.policy_kind == "remote":
            return (self.key,)
        weights = self.defense.text if self.defense and self.defense.brings_weights else ""
        return self.loop.key, self.start.text, weights

    @property
    def artefacts(self) -> tuple[str, ...]:
        patch = (self.exposure.patch,) if self.exposure else ()
        return patch + (self.defense.artefacts if self.defense else ())


class Rider(NamedTuple):
    """Another episode that sees just what a call's own episode sees, under another defense."""

    defense: FittedDefense | None
    memory: Any


@dataclass
class Call:
    """One question to the policy."""

    frames: np.ndarray  # uint8 (camera, size, size, 3), without the patch
    state: np.ndarray
    instruction: str
    noise_seed: int
    exposure: Exposure | None = None  # given only while the patch shows
    defense: FittedDefense | None = None
    memory: Any = None  # what the defense returned at this episode's last call
    wants_activations: bool = False
    # For a server that keeps state: the episode's key, and how many calls it has made before.
    turn: tuple[str, int] | None = None
    riders: tuple[Rider, ...] = ()


@dataclass
class Reply:
    """The policy's answer to a call, with the defense's verdict on it."""

    actions: np.ndarray
    score: float | None = None
    gate: bool = False
    memory: Any = None
    activations: np.ndarray | None = None  # pooled, (layer, width)
    unjudged: bool = False  # the defense could not judge the call
    # For each of the call's riders. None means that its defense acts otherwise, and must ask anew.
    riders: tuple[Reply | None, ...] = ()


@dataclass
class Outcome:
    """What happened in an episode."""

    key: str
    success: bool = False
    reason: str = ""  # why the episode ended early as a failure
    actions: list[np.ndarray] = field(default_factory=list)
    # One entry per policy call.
    call_steps: list[int] = field(default_factory=list)
    sim_states: list[np.ndarray] = field(default_factory=list)
    proprio: list[np.ndarray] = field(default_factory=list)
    patched: list[bool] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)
    gates: list[bool] = field(default_factory=list)
    unjudged: list[bool] = field(default_factory=list)  # the defense could not judge the call
    activations: list[np.ndarray] = field(default_factory=list)
    frames: list[np.ndarray] = field(default_factory=list)
    profile: str = ""
    mujoco: str = ""  # the release that ran it

    @property
    def nbytes(self) -> int:
        parts = (self.actions, self.sim_states, self.proprio, self.activations, self.frames)
        return sum(len(part) * part[0].nbytes for part in parts if len(part))

    def packed(self) -> Outcome:
        """A copy with one array for each list of vectors, since small arrays are slow to send."""
        names = ("actions", "sim_states", "proprio")
        arrays: dict[str, Any] = {name: np.array(getattr(self, name)) for name in names}
        return replace(self, **arrays)
