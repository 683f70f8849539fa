"""Infrastructure errors are retried and never scored, on real Ray."""

import os
import signal

import numpy as np
import psutil
import pytest

from unpatch import UnpatchError
from unpatch.config import load_config
from unpatch.episode import Episode
from unpatch.flows.bench import resolve
from unpatch.flows.runner import Runner
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row

CONFIG = {"policy": "odd_policies:Unreliable", "tasks": [5], "workers": 1, "hung_after": 20}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    orders, out = tmp_path_factory.mktemp("orders"), tmp_path_factory.mktemp("out")
    config = load_config(CONFIG)
    (bench,) = resolve(config)
    with pytest.MonkeyPatch.context() as patch, Runner(config, RunFolder(out)) as runner:
        patch.setenv("UNRELIABLE", str(orders))
        yield runner, bench, orders


def episodes(bench, count=3):
    return [Episode(bench.rig, start) for _, start in bench.starts("tune", count)]


def run(setup, meanwhile=lambda: None):
    runner, bench, _ = setup
    outcomes = []
    runner.pool.submit(bench.policy, [episodes(bench)], {})
    while len(outcomes) < 3:
        runner.pool.check()
        outcomes += runner.pool.results(0.1)
        meanwhile()
    assert len({outcome.key for outcome in outcomes}) == len(outcomes)
    return {o.key: (o.success, o.reason, np.array(o.actions).tobytes()) for o in outcomes}


def order(setup, fault, episode=0, step=10):
    _, bench, orders = setup
    path = orders / f"{fault}-{episodes(bench, 4)[episode].start.seed_for('noise', step)}"
    path.touch()
    return path


@pytest.fixture(scope="module")
def undisturbed(setup):
    results = run(setup)
    assert any(success for success, *_ in results.values())
    return results


def test_passing_policy_faults_change_nothing(setup, undisturbed):
    orders = [order(setup, "die-once"), order(setup, "nan-once", 1, 20)]
    orders.append(order(setup, "late-once", 2, 30))
    assert run(setup) == undisturbed
    assert not any(path.exists() for path in orders)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_simulator_is_replaced(setup, undisturbed, how):
    children = psutil.Process().children(recursive=True)
    victims = [child for child in children if "SimulatorHost" in " ".join(child.cmdline())]
    assert len(victims) == 1
    assert run(setup, lambda: victims and os.kill(victims.pop().pid, how)) == undisturbed


def test_a_nan_that_repeats_is_a_failure_with_a_reason(setup, undisturbed):
    path = order(setup, "nan-always")
    results = run(setup)
    path.unlink()
    key = episodes(setup[1])[0].key
    assert results[key][:2] == (False, "non-finite action")
    assert results | {key: undisturbed[key]} == undisturbed


def test_an_episode_that_always_crashes_is_set_aside_and_the_rest_finish(setup):
    runner, bench, _ = setup
    path = order(setup, "raise-always", 3, 0)
    rows = [Row(bench.cell("tune"), n, episode) for n, episode in enumerate(episodes(bench, 4))]
    with pytest.raises(UnpatchError, match="incomplete: 1 episodes"):
        runner.rollouts("tune", bench, rows)
    assert [row.episode in runner.cache for row in rows] == [True, True, True, False]
    (error,) = (runner.folder.path / "errors").children()
    assert "out of memory, say" in error.read().decode()
    path.unlink()
    assert runner.rollouts("tune", bench, rows)
