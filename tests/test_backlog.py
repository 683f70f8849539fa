"""Simulators must not outrun a driver that is slow to write."""

import time
from dataclasses import replace

import pytest

from unpatch.actors.cluster import ray_at
from unpatch.actors.pool import Pool
from unpatch.config import load_config
from unpatch.episode import Episode
from unpatch.flows.bench import resolve


@pytest.mark.slow
def test_simulators_wait_until_the_driver_takes_their_episodes(monkeypatch):
    (bench,) = resolve(load_config({"tasks": 5}))
    rig = replace(bench.rig, step_limit=5)
    episodes = [Episode(rig, start) for _, start in bench.starts("tune", 100)]
    pool = Pool(ray_at(None, 1), 1, None, 600, print)
    try:
        pool.share(None)  # Ray's variables must be set before the dispatcher is imported
        monkeypatch.setattr("unpatch.actors.dispatcher.LONGEST_BACKLOG", 3)
        pool.submit(bench.policy, [episodes], {})
        taken = pool.results(300)
        time.sleep(5)
        taken += (waiting := pool.results(0))
        assert len(waiting) <= 3 + 2 * bench.policy.batch_size  # and those that were in flight
        while more := pool.results(60 if len(taken) < len(episodes) else 0):
            taken += more
    finally:
        pool.stop()
        pool.join()
    assert sorted(outcome.key for outcome in taken) == sorted(e.key for e in episodes)
