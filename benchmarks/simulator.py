"""Times the fast simulator beside stock LIBERO, in one run, on all LIBERO-10 tasks.

Both replay the same actions, those of the scripted expert, so steps include grasps and contacts.
Run it on an idle machine: python benchmarks/simulator.py
"""

import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from unpatch.sim.expert import current_skill
from unpatch.sim.expert.skills import action_for
from unpatch.sim.libero import make_env
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.tasks import Task

STEPS, REPEATS = 150, 3


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def measure(task: Task) -> np.ndarray:
    """Median milliseconds: a step and a reset, stock then fast; a full and a draft frame."""
    scene, stock = Scene(task), make_env(task)
    world, actions = scene.reset(0, 0), []
    for _ in range(STEPS):
        actions.append(action_for(world, current_skill(world).command(world)))
        world.step(actions[-1])
    renderers = [Renderer(scene, 256), Renderer(scene, 128, draft=True)]

    def stock_reset() -> None:
        stock.seed(0)
        stock.reset()
        stock.set_init_state(task.starts[0])

    rounds = []
    for _ in range(REPEATS):
        resets = [seconds(stock_reset), seconds(scene.reset, 0, 0)]
        world = scene.reset(0, 0)
        steps = [np.mean([seconds(env.step, a) for a in actions]) for env in (stock, world)]
        frames = [seconds(partial(renderer.render, world.snapshot)) for renderer in renderers]
        rounds.append([*steps, *resets, *frames])
    for renderer in renderers:
        renderer.close()
    return 1000 * np.median(rounds, axis=0)


def show(name: object, ms: np.ndarray) -> None:
    ratios = [f"{a:7.2f} /{b:6.2f} ={a / b:6.1f}×" for a, b in ms.reshape(3, 2)]
    print(f"{name!s:>4}", *ratios, sep="   ", flush=True)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["LP_NUM_THREADS"] = "0"
    headings = ("step ms, stock / fast", "reset ms, stock / fast", "frame ms, full / draft")
    print("task", *(f"{heading:>24}" for heading in headings), sep="   ")
    results = []
    for index in range(10):
        results.append(measure(Task("libero_10", index)))
        show(index, results[-1])
    show("mean", np.mean(results, axis=0))
