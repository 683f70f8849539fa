"""Pools on real Ray, and work for their policy actors."""

import contextlib
import os
import time
from dataclasses import replace

import numpy as np

from unpatch.actors.cluster import ray_at
from unpatch.actors.pool import Pool
from unpatch.config import load_config
from unpatch.episode import Episode
from unpatch.flows.setup import resolve


@contextlib.contextmanager
def pool_at(address=None, hung_after=600, tell=print):
    pool = Pool(ray_at(address, 1), None, None, hung_after, tell)
    try:
        yield pool
    finally:
        pool.stop()
        pool.join()


def short_episodes(count, steps):
    """And their policy."""
    (setup,) = resolve(load_config({"tasks": 5}))
    loop = replace(setup.loop, step_limit=steps)
    return setup.policy, [Episode(loop, start) for _, start in setup.starts("tune", count)]


def actions_of(pool, count):
    outcomes = []
    while len(outcomes) < count:
        pool.check()
        outcomes += pool.results(0.1)
    return {outcome.key: np.array(outcome.actions).tobytes() for outcome in outcomes}


def process(policy, device):
    return os.getpid()


def hold(policy, device, flag):
    """Keeps its policy from answering until the file that it makes is deleted."""
    flag.touch()
    while flag.exists():
        time.sleep(0.05)


def count_up(policy, device, state):
    return {name: array + 1 for name, array in state.items()}, os.getpid()
