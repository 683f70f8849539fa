"""Simulators must not outrun a driver that is slow to write."""

import time
from dataclasses import replace

import numpy as np
import pytest

from unpatch.actors import backlog
from unpatch.actors.cluster import ray_at
from unpatch.actors.pool import Pool
from unpatch.actors.schedule import Crash
from unpatch.config import load_config
from unpatch.episode import Episode, Outcome
from unpatch.flows.setup import resolve


def test_a_backlog_is_full_by_its_bytes_and_not_by_its_length():
    waiting, small = backlog.Backlog(), Outcome("small", actions=[np.zeros(7)] * 520)
    results = [Crash("crashed", ""), *[small] * 2000]
    for result in results:
        waiting.put(result)
    assert not waiting.is_full
    waiting.put(Outcome("film", frames=[np.zeros((2, 256, 256, 3), np.uint8)] * 400))
    assert waiting.is_full
    assert [result.key for result in waiting.take(0)] == [*(r.key for r in results), "film"]
    assert not waiting.is_full and waiting.take(0) == []


@pytest.mark.slow
def test_simulators_wait_until_the_driver_takes_their_episodes(monkeypatch):
    (setup,) = resolve(load_config({"tasks": 5}))
    loop = replace(setup.loop, step_limit=5)
    episodes = [Episode(loop, start) for _, start in setup.starts("tune", 100)]
    pool = Pool(ray_at(None, 1), 1, None, 600, print)
    try:
        monkeypatch.setattr(backlog, "MOST_BYTES", 1)
        pool.submit(setup.policy, [episodes], {})
        taken = pool.results(300)
        time.sleep(5)
        taken += (waiting := pool.results(0))
        assert len(waiting) <= 2 * setup.policy.batch_size  # those that were in flight
        while more := pool.results(60 if len(taken) < len(episodes) else 0):
            taken += more
    finally:
        pool.stop()
        pool.join()
    assert sorted(outcome.key for outcome in taken) == sorted(e.key for e in episodes)
