"""The ways in which LIBERO evaluations silently go wrong."""

import gc
import os
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
from stock import not_drawing

from unpatch.config import load_config
from unpatch.episode import Episode, Exposure, Reply
from unpatch.flows.setup import resolve
from unpatch.rollout.loop import rollout
from unpatch.sim.libero import import_libero, seed_layout
from unpatch.sim.simulators import FastSimulator, StockSimulator
from unpatch.sim.tasks import OFFICIAL_STARTS, Suite, Task, task_names
from unpatch.sim.view import View

STOVE, DRAFT = Task("libero_10", 2), View(("agent",), 128, 128, draft=True)


@pytest.fixture(scope="module")
def simulator():
    simulator = FastSimulator(STOVE, DRAFT)
    yield simulator
    simulator.close()


def finish(steps, actions):
    """Answers every call with the same chunk. Returns the calls and the outcome."""
    calls = [next(steps)]
    try:
        while True:
            calls.append(steps.send(Reply(np.array(actions, np.float32))))
    except StopIteration as end:
        return calls, end.value


def an_episode(exposure=None, **config):
    (setup,) = resolve(load_config({"tasks": [2], **config}))
    return Episode(setup.loop, setup.starts("eval", 1)[0][1], exposure)


def test_fixtures_follow_the_layout_seed_and_nothing_else(simulator):
    first = simulator.reset(1, 0).snapshot
    assert not np.array_equal(first[-7:], simulator.reset(2, 0).snapshot[-7:])
    np.random.seed(123)
    assert np.array_equal(first, simulator.reset(1, 0).snapshot)
    assert np.random.rand() == np.random.RandomState(123).rand()


def test_interleaved_episodes_equal_solo_ones(simulator):
    def steps(seed):
        world = simulator.reset(seed, seed)
        if seed == 1:
            world.data.joint("flat_stove_1_button").qpos = 1.5  # only this episode's stove burns
        for _ in range(60):
            towards_the_stove = [0.3, 0.5, -0.9, 0, 0, 0.05, (-1) ** seed]
            world.step(towards_the_stove)
            yield world.data.qpos.tobytes(), simulator.frames(world).tobytes()

    solo = [list(steps(seed)) for seed in range(3)]
    interleaved = list(zip(*map(steps, range(3)), strict=True))
    assert interleaved == list(zip(*solo, strict=True))
    assert solo[0][-1] != solo[2][-1]


def test_frames_survive_other_scenes_opening_and_closing(simulator):
    world = simulator.reset(1, 0)
    before = simulator.frames(world)
    for kind in (FastSimulator, StockSimulator):
        with not_drawing():
            other = kind(Task("libero_10", 5), View(("agent",), 64, 64))
        frames = [other.frames(other.reset(0, 0)) for _ in range(2)]
        assert np.array_equal(*frames)
        assert frames[0].std() > 20
        other.close()
        del other
        gc.collect()
        assert np.array_equal(simulator.frames(world), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_reset_swallows_no_error(error):
    import_libero()

    def reset():
        raise error

    with pytest.raises(error):
        seed_layout(0, reset)


def test_a_reset_gives_up_on_an_impossible_layout():
    import_libero()
    from robosuite.utils.errors import RandomizationError

    def reset():
        raise RandomizationError

    with pytest.raises(RuntimeError, match="cannot place"):
        seed_layout(0, reset)


def test_all_fifty_starts_are_evaluated_and_differ(simulator):
    (setup,) = resolve(load_config({"tasks": [2]}))
    starts = [start for _, start in setup.starts("eval", OFFICIAL_STARTS)]
    poses = [simulator.reset(start.layout_seed, start.init_state).data.qpos for start in starts]
    assert np.array_equal(poses, STOVE.starts[:, 1 : 1 + len(poses[0])])
    assert len(np.unique(poses, axis=0)) == 50


@pytest.mark.parametrize("suite", get_args(Suite))
def test_tasks_are_numbered_worded_and_started_as_in_libero(suite):
    import_libero()
    from libero.libero import benchmark

    stock = benchmark.get_benchmark(suite)()
    assert len(stock.tasks) == len(task_names(suite))
    for index, expected in enumerate(stock.tasks):
        task = Task(suite, index)
        assert (task.name, task.instruction) == (expected.name, expected.language)
        assert np.array_equal(task.starts, stock.get_task_init_states(index))
        assert len(task.starts) == OFFICIAL_STARTS


def test_frames_are_upright(simulator):
    frame = simulator.frames(simulator.reset(0, 0))[0]
    dark_cupboards, pale_table = frame[:25].mean(), frame[-25:].mean()
    assert dark_cupboards + 60 < pale_table


def test_control_runs_at_20_hz(simulator):
    world = simulator.reset(0, 0)
    world.step(np.zeros(7))
    assert world.data.time == pytest.approx(0.05)


def test_the_config_sets_the_replan_interval_not_the_chunk(simulator):
    calls, outcome = finish(rollout(an_episode(), simulator), np.zeros((50, 7)))
    assert outcome.call_steps == list(range(0, 520, 5))
    assert (len(outcome.actions), outcome.success, outcome.reason) == (520, False, "")
    assert len({call.noise_seed for call in calls}) == len(calls)


def test_the_step_limit_cuts_a_chunk_and_the_patch_shows_on_schedule(simulator):
    exposure = Exposure("patch", (0, 0), ((7, 17), (28, 38)))
    episode = an_episode(exposure, policy={"replan_every": 7})
    _, outcome = finish(rollout(episode, simulator), np.zeros((10, 7)))
    assert len(outcome.actions) == 520
    assert np.compress(outcome.patched, outcome.call_steps).tolist() == [7, 14, 28, 35]


def test_a_nan_action_ends_the_episode_with_its_reason(simulator):
    _, outcome = finish(rollout(an_episode(), simulator), [[0] * 7, [np.nan] * 7])
    assert (outcome.success, outcome.reason, len(outcome.actions)) == (
        False,
        "non-finite action",
        1,
    )


def test_diverged_physics_is_noticed_and_leaves_no_log_file(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = simulator.reset(0, 0)
    assert not world.diverged
    world.data.qvel[10] = 1e12
    world.step(np.zeros(7))
    assert world.diverged
    assert not list(tmp_path.iterdir())


def test_import_survives_egl_and_cuda_numbers_that_differ_and_leaves_home_alone(tmp_path):
    environment = {"CUDA_VISIBLE_DEVICES": "3", "MUJOCO_EGL_DEVICE_ID": "0", "HOME": str(tmp_path)}
    code = (
        "import os; from unpatch.sim.libero import import_libero; import_libero();"
        "print(os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("3\n", "")
    assert not (tmp_path / ".libero").exists()
