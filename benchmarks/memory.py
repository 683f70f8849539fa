"""A simulator's memory over all LIBERO-10 tasks. Its process imports only what an actor does."""

import contextlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from unpatch.actors.cluster import WORKER_ENVIRONMENT
from unpatch.actors.schedule import SCENES_KEPT
from unpatch.actors.simulator_host import SimulatorHost
from unpatch.episode import Episode, Reply
from unpatch.rollout.startup import start_renderer


def main(arguments):
    from unpatch.config import load_config
    from unpatch.flows.setup import resolve

    (setup,) = resolve(load_config({"policy": "cheap_policy:Cheap"}))
    loop = replace(setup.loop, step_limit=5)
    episodes = [Episode(loop, start) for _, start in setup.starts("eval", arguments.episodes)]
    os.environ.update(WORKER_ENVIRONMENT)  # which glibc reads as a process starts
    for scenes in range(1, SCENES_KEPT + 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            apart.submit(changing_tasks, episodes, scenes).result()


def changing_tasks(episodes, capacity):
    """Short episodes with both cameras, twice through the tasks, so that a leak would show."""
    start_renderer("software", 0, None)
    from unpatch.rollout.loop import rollout

    scenes = SimulatorHost()._scenes
    scenes.capacity = capacity
    for turn in (1, 2):
        for episode in sorted(episodes, key=lambda episode: episode.start.task):
            steps = rollout(episode, scenes.simulator(episode, running=()))
            next(steps)
            with contextlib.suppress(StopIteration):
                steps.send(Reply(np.zeros((5, 7), np.float32)))
        print(
            f"Keeping {capacity} of the scenes, after {turn * len(episodes)} episodes: "
            f"{gigabytes('VmRSS'):.2f} GB, and a peak of {gigabytes('VmHWM'):.2f} GB",
            flush=True,
        )


def gigabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-6
