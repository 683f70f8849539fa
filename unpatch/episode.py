"""What an episode is, what it asks of a policy, and what comes of it."""

import functools
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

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
    """How a policy and a simulator are put together."""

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
        """Patches of one size lie at the same place."""
        return self.seed_for("x") % (side - width + 1), self.seed_for("y") % (side - height + 1)

    def seed_for(self, *purpose: Any) -> int:
        """Depends on nothing but the start, so that all arms of an experiment are paired."""
        return derive_seed(self.identity, purpose)


@dataclass(frozen=True)
class Exposure:
    patch: str  # an artefact's digest
    corner: tuple[int, int]
    intervals: tuple[tuple[int, int], ...]

    @property
    def text(self) -> str:
        corner, intervals = _json(self.corner), _json(self.intervals)
        return f'{{"corner": {corner}, "intervals": {intervals}, "patch": "{self.patch}"}}'

    def shows_at(self, step: int) -> bool:
        return any(first <= step < end for first, end in self.intervals)


@dataclass(frozen=True)
class Protection:
    """A defense and the settings that one episode uses it with."""

    method: str
    artefacts: tuple[str, ...]  # digests
    mode: str
    strength: float
    threshold: float | None = None

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


@dataclass(frozen=True)
class Episode:
    loop: ControlLoop
    start: Start
    exposure: Exposure | None = None
    protection: Protection | None = None
    # Kept beside the result. It follows from the start's split, and changes no outcome.
    records: Literal["activations", "frames"] | None = None

    @functools.cached_property
    def key(self) -> str:
        exposure, protection = (p.text if p else "null" for p in (self.exposure, self.protection))
        parts = f'"{self.loop.key}", {self.start.text}, [{exposure}, {protection}]'
        is_sampled = self.start.init_state is None and self.loop.simulator == "fast"
        if is_sampled and self.start.task.begins_on_fixture:
            parts += ', "on its fixture"'  # before 0.4, that object began a metre above the table
        return digest_of_json(f"[{parts}]")

    @property
    def artefacts(self) -> tuple[str, ...]:
        patch = (self.exposure.patch,) if self.exposure else ()
        return patch + (self.protection.artefacts if self.protection else ())


@dataclass
class Call:
    """One question to the policy."""

    frames: np.ndarray  # uint8 (camera, size, size, 3), without the patch
    state: np.ndarray
    instruction: str
    noise_seed: int
    exposure: Exposure | None = None  # given only while the patch shows
    protection: Protection | None = None
    memory: Any = None  # what the defense returned at this episode's last call
    wants_activations: bool = False
    # For a server that keeps state: the episode's key, and how many calls it has made before.
    turn: tuple[str, int] | None = None


@dataclass
class Reply:
    actions: np.ndarray
    score: float | None = None
    gate: bool = False
    memory: Any = None
    activations: np.ndarray | None = None  # pooled, (layer, width)
    unjudged: bool = False  # the defense could not judge the call


@dataclass
class Outcome:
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
        """With an array for each list of vectors: thousands of small ones are slow to send."""
        names = ("actions", "sim_states", "proprio")
        arrays: dict[str, Any] = {name: np.array(getattr(self, name)) for name in names}
        return replace(self, **arrays)
