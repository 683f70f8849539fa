"""Arms that share their work give the rows that they give alone, bit for bit."""

import contextlib
import pickle
from dataclasses import replace

import numpy as np
import own_methods
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_own_hooks import PATCH, fitted

import unpatch
from unpatch.actors.schedule import Schedule
from unpatch.artefact import make_artefact
from unpatch.config import load_config
from unpatch.defenses.filters import Jpeg
from unpatch.defenses.suppress.defense import Always, Gated, Oracle
from unpatch.episode import Episode, Exposure, FittedDefense
from unpatch.flows.setup import resolve
from unpatch.methods.parcel import Parcel
from unpatch.rollout.inference import Inference
from unpatch.rollout.loop import rollout, settled_world
from unpatch.rollout.scenes import SceneCache
from unpatch.rollout.worker import Worker

STEPS = 23  # which the last chunk overshoots
(SETUP,) = resolve(load_config({"tasks": 2}))  # its stove has a marker, and a place that varies
LOOP = replace(SETUP.loop, step_limit=STEPS)
STARTS = [start for _, start in SETUP.starts("tune", 2)]
EXPOSURES = [
    None,
    *(Exposure("patch", (5, 80), (interval,)) for interval in [(0, 23), (10, 15), (10, 23)]),
    Exposure("patch", (60, 60), ((10, 15),)),
    Exposure("nothing", (5, 80), ((5, 10),)),  # it is transparent, so only the labels differ
]


class Late(unpatch.Defense):
    """It counts its calls, and acts only from its fourth call."""

    def tokens(self, tokens, call):
        call.memory = call.score = (call.memory or 0) + 1
        return tokens * 0.5 if call.memory > 3 else tokens


class Fatal(unpatch.Defense):
    def tokens(self, tokens, call):
        call.memory = (call.memory or 0) + 1
        return tokens * float("nan") if call.memory > 2 else tokens


class Counting(Inference):
    rows = 0

    def answer(self, calls):
        self.rows += len(calls)
        return pickle.loads(pickle.dumps(super().answer(pickle.loads(pickle.dumps(calls)))))


@pytest.fixture(scope="module")
def inference(mini):
    inference = Counting(mini, "cpu", 4)
    inference.add_artefact("patch", {"pixels": PATCH})
    inference.add_artefact("nothing", {"pixels": np.zeros((9, 9, 4), np.uint8)})
    return inference


@pytest.fixture(scope="module")
def defenses(inference):
    random = np.random.default_rng(0)
    shift = make_artefact({"layer": 1, "shift": random.normal(size=96).astype(np.float32)})
    probe = make_artefact({"layer": 0, "weight": random.normal(size=96) / 100, "bias": 0.0})

    def suppressing(defense, *artefacts):
        digests = tuple(artefact.digest for artefact in artefacts)
        for artefact in artefacts:
            inference.add_artefact(artefact.digest, artefact.arrays)
        inference.add_artefact(defense.key_for(digests), Parcel(defense))
        return FittedDefense(defense.key_for(digests), digests)

    simple = (Jpeg(), Late(), Fatal(), own_methods.Average(), own_methods.MeanShift())
    return [
        None,
        suppressing(Gated().at(1.0, 1.0), shift, probe),  # whose gate never opens
        suppressing(Gated().at(1.0, 0.0), shift, probe),  # and always does
        suppressing(Always().at(1.0, None), shift),
        suppressing(Oracle().at(1.0, None), shift),
        *(fitted(inference, defense) for defense in simple),
        replace(fitted(inference, own_methods.Shrink()), brings_weights=True),
    ]


@pytest.fixture(scope="module")
def scenes():
    with contextlib.closing(SceneCache(1)) as scenes:
        yield scenes


@pytest.fixture(scope="module")
def alone(inference, scenes):
    known = {}

    def outcome(episode):
        if (name := (episode.key, episode.records)) not in known:
            steps = rollout(episode, scenes.simulator(episode, ()))
            try:
                call = next(steps)
                while True:
                    call = steps.send(inference.answer([call])[0])
            except StopIteration as end:
                known[name] = end.value.packed()
        return known[name]

    return outcome


def together(inference, scenes, episodes, most_active=4):
    worker = Worker(scenes)
    worker.add(episodes)
    while worker.running:
        while worker.start_one(most_active):
            pass
        batch, worker.calls = worker.calls, []
        for (branch, _), reply in zip(batch, inference.answer([c for _, c in batch]), strict=True):
            worker.resume(branch, reply)
    return {outcome.key: outcome for outcome in worker.finished}


def as_bytes(outcome):
    return {
        name: repr(np.shape(v)) + repr(np.array(v).tolist()) for name, v in vars(outcome).items()
    }


arms = st.tuples(st.sampled_from(EXPOSURES), st.integers(0, 10), st.sampled_from([0, 0, 0, 1]))


@settings(max_examples=8)
@given(st.lists(arms, min_size=5, max_size=12, unique=True), st.integers(1, 6))
def test_each_row_is_that_of_the_episode_alone(inference, defenses, scenes, alone, arms, active):
    episodes = [
        Episode(LOOP, STARTS[start], exposure, defenses[which], records(exposure, which))
        for exposure, which, start in arms
    ]
    outcomes = together(inference, scenes, episodes, active)
    assert len(outcomes) == len(episodes)
    for episode in episodes:
        assert as_bytes(outcomes[episode.key]) == as_bytes(alone(episode))


def records(exposure, defense):
    return None if defense else "activations" if exposure else "frames"


@pytest.mark.parametrize(
    ("arms", "rows"),
    [
        ([(0, 0), (0, 1), (0, 4)], 5),  # no defense acts
        ([(1, 2), (1, 3), (1, 4)], 5),  # all make the same edit
        ([(0, 0), (2, 0), (3, 0)], 2 + 2 + 3 + 3),  # the patch comes at the third call
        ([(0, 0), (0, 6)], 3 + 2 + 2),  # a user's defense acts from the fourth
        ([(0, 0), (5, 0)], 5 + 1),  # a patch that changes no action does not fork
    ],
)
def test_the_policy_is_asked_once_for_each_answer(inference, defenses, scenes, arms, rows):
    inference.rows = 0
    together(
        inference, scenes, [Episode(LOOP, STARTS[0], EXPOSURES[e], defenses[d]) for e, d in arms]
    )
    assert inference.rows == rows


def test_a_fork_goes_on_as_its_world_does_through_contact(scenes):
    simulator = scenes.simulator(Episode(LOOP, STARTS[0]), ())
    actions = np.random.default_rng(0).normal([0.2, 0, -0.8, 0, 0, 0, 0], 0.3, (60, 7))
    world, unforked = (settled_world(simulator, STARTS[0]) for _ in range(2))
    contacts = set()
    for action in actions:
        world, left = world.fork(), world
        left.step(-action)
        assert world.step(action) == unforked.step(action)
        assert world.snapshot.tobytes() == unforked.snapshot.tobytes()
        contacts.add(world.data.ncon)
    assert len(contacts) > 2


def test_an_error_ends_just_the_episodes_of_its_branch(inference, scenes, monkeypatch):
    worker = Worker(scenes, lambda error, episodes: episodes)
    worker.add(episodes := [Episode(LOOP, start, e) for start in STARTS for e in EXPOSURES[:2]])
    worker.start_one(2)
    monkeypatch.setattr(scenes.simulator(episodes[0], ()), "frames", lambda world: 1 / 0)
    worker.start_one(2)
    assert worker.finished == episodes[2:] and list(worker.running.values()) == episodes[:2]


@pytest.mark.parametrize(("workers", "taken"), [(1, [12]), (2, [6, 6]), (4, [3, 3, 3, 3])])
def test_a_starts_arms_go_to_one_worker_unless_others_would_idle(workers, taken):
    schedule = Schedule()
    schedule.workers = workers
    schedule.add([Episode(LOOP, start, exposure) for exposure in EXPOSURES for start in STARTS])
    shares = [schedule.take(worker, [], 8) for worker in range(workers)]
    assert [len(share) for share in shares] == taken
    assert sum(len({episode.start for episode in share}) for share in shares) == max(2, workers)
    schedule.release(0)
    assert schedule.take("another", [], 8) == shares[0]


@pytest.mark.parametrize("change", [{"simulator": "stock"}, {"policy_kind": "remote"}])
def test_what_cannot_fork_shares_nothing(change):
    assert len({Episode(replace(LOOP, **change), STARTS[0], e).trunk for e in EXPOSURES}) == 6
