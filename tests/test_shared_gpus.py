"""Rollouts and training on a real node with one core and two logical GPUs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from clusters import LOGICAL_GPUS, Cluster, actors, wait_for
from pools import actions_of, count_up, hold, pool_at, process, short_episodes

from unpatch.actors import replicas
from unpatch.actors.training import Training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    """The policy has a file that the node cannot see, since it works in another folder.

    Ray is imported before the pool starts, as in a notebook.
    """
    folder = tmp_path_factory.mktemp("driver")
    spec, episodes = short_episodes(3, 60)
    spec = replace(spec, files=(*spec.files, Path("only-here.bin")))
    (folder / "only-here.bin").write_bytes(b"weights")
    with (
        Cluster(XDG_CACHE_HOME=str(folder / "cache"), **LOGICAL_GPUS) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        node = cluster.add(1, gpus=2)
        patch.chdir(folder)
        patch.setenv("RAY_AUTH_TOKEN", cluster.environment["RAY_AUTH_TOKEN"])
        patch.setattr(replicas, "chain", sent := mock.Mock(wraps=replicas.chain))
        patch.setenv("RAY_ADDRESS", cluster.address)
        with pool_at("auto") as pool:
            pool.compute(spec, process, members=2)
            yield pool, spec, episodes, node, sent


def test_a_checkpoint_goes_once_to_a_node_with_two_policies(setup):
    _, spec, _, node, sent = setup
    assert len(actors("PolicyHost", node)) == 2
    assert sent.call_count == len(spec.files)


def test_a_simulator_leaves_a_gpu_that_turns_to_training(setup, tmp_path):
    pool, spec, episodes, node, _ = setup
    pool.submit(spec, [episodes], {})
    undisturbed = actions_of(pool, len(episodes))
    pool.submit(spec, [episodes], {})
    wait_for(node, lambda: actors("SimulatorHost.advance", node))
    flag = tmp_path / "training"
    with ThreadPoolExecutor() as threads:
        training = threads.submit(pool.compute, spec, hold, flag)
        wait_for(node, flag.exists)
        try:
            moved = threads.submit(actions_of, pool, len(episodes)).result(120)
            assert not training.done()
        finally:
            flag.unlink()
    assert moved == undisturbed


def test_training_state_stays_in_its_actor_and_outlives_it(setup):
    pool, spec, *_ = setup
    training = Training({"count": np.zeros(3)})
    first = pool.train(spec, training, count_up)
    training.state = {"count": np.full(3, 100.0)}  # which would show, if it were sent
    assert pool.train(spec, training, count_up) == first
    assert training.state["count"].tolist() == [2, 2, 2]
    os.kill(first, signal.SIGKILL)
    time.sleep(0.1)
    assert pool.train(spec, training, count_up) != first
    pool.train(spec, training, count_up, members=2)
    assert training.state["count"].tolist() == [4, 4, 4]
    pool.finish(training)
