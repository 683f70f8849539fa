"""Infrastructure errors are retried and never scored, on real Ray."""

import os
import signal

import numpy as np
import psutil
import pytest

from unpatch import UnpatchError
from unpatch.config import load_config
from unpatch.episode import Episode
from unpatch.flows.runner import Runner
from unpatch.flows.setup import resolve
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row

CONFIG = {"policy": "odd_policies:Unreliable", "tasks": [5], "workers": 1, "hung_after": 20}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    orders, out = tmp_path_factory.mktemp("orders"), tmp_path_factory.mktemp("out")
    config = load_config(CONFIG)
    (setup,) = resolve(config)
    with pytest.MonkeyPatch.context() as patch, Runner(config, RunFolder(out)) as runner:
        patch.setenv("UNRELIABLE", str(orders))
        yield runner, setup, orders


def episodes(setup, count=3):
    return [Episode(setup.loop, start) for _, start in setup.starts("tune", count)]


def run(started, meanwhile=lambda: None):
    runner, setup, _ = started
    outcomes = []
    runner.pool.submit(setup.policy, [episodes(setup)], {})
    while len(outcomes) < 3:
        runner.pool.check()
        outcomes += runner.pool.results(0.1)
        meanwhile()
    assert len({outcome.key for outcome in outcomes}) == len(outcomes)
    return {o.key: (o.success, o.reason, np.array(o.actions).tobytes()) for o in outcomes}


def order(started, fault, episode=0, step=10):
    _, setup, orders = started
    path = orders / f"{fault}-{episodes(setup, 4)[episode].start.seed_for('noise', step)}"
    path.touch()
    return path


@pytest.fixture(scope="module")
def undisturbed(started):
    results = run(started)
    assert any(success for success, *_ in results.values())
    return results


def test_passing_policy_faults_change_nothing(started, undisturbed):
    orders = [order(started, "die-once"), order(started, "nan-once", 1, 20)]
    orders.append(order(started, "late-once", 2, 30))
    assert run(started) == undisturbed
    assert not any(path.exists() for path in orders)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_simulator_is_replaced(started, undisturbed, how):
    children = psutil.Process().children(recursive=True)
    victims = [child for child in children if "SimulatorHost" in " ".join(child.cmdline())]
    assert len(victims) == 1
    assert run(started, lambda: victims and os.kill(victims.pop().pid, how)) == undisturbed


def test_a_nan_that_repeats_is_a_failure_with_a_reason(started, undisturbed):
    path = order(started, "nan-always")
    results = run(started)
    path.unlink()
    key = episodes(started[1])[0].key
    assert results[key][:2] == (False, "non-finite action")
    assert results | {key: undisturbed[key]} == undisturbed


def test_an_episode_that_always_crashes_is_set_aside_and_the_rest_finish(started):
    runner, setup, _ = started
    path = order(started, "raise-always", 3, 0)
    rows = [Row(setup.cell("tune"), n, episode) for n, episode in enumerate(episodes(setup, 4))]
    with pytest.raises(UnpatchError, match="incomplete: 1 episodes"):
        runner.rollouts("tune", setup, rows)
    assert [row.episode in runner.cache for row in rows] == [True, True, True, False]
    (error,) = (runner.folder.path / "errors").children()
    assert "out of memory, say" in error.read().decode()
    path.unlink()
    assert runner.rollouts("tune", setup, rows)
