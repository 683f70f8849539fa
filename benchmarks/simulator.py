"""One core's load, step, reset and frames, on the scripted expert's motion in LIBERO-10."""

import copy
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import mujoco
import numpy as np
from timing import seconds, show

from unpatch.actors.cluster import WORKER_ENVIRONMENT
from unpatch.policies.mini.expert import current_skill
from unpatch.policies.mini.expert.skills import action_for
from unpatch.sim.control import SUBSTEPS
from unpatch.sim.libero import make_env
from unpatch.sim.render import Renderer
from unpatch.sim.scene import Scene
from unpatch.sim.simulators import FastSimulator, StockSimulator
from unpatch.sim.tasks import Task
from unpatch.sim.view import CAMERAS, View

STEPS, REPLAN = 120, 10
LOADED = []


def measure(task):
    scene, stock = Scene(task), make_env(task)
    renderers = [Renderer(scene, 256), Renderer(scene, 256, plain=True), Renderer(scene, 128, True)]
    stock.seed(0)
    resets = [seconds(scene.reset, 0, 0), seconds(stock.reset)]
    stock.set_init_state(task.starts[0])
    scene.reset(0, 0).step([0] * 7)
    world, steps, actions, snapshots = scene.reset(0, 0), [], [], []
    for step in range(STEPS):
        action, twin = action_for(world, current_skill(world).command(world)), copy.copy(world.data)
        # From the same state, and each first in turn, since the second finds the caches warm.
        works = [(world.step, action), (mujoco.mj_step, scene.model, twin, SUBSTEPS)]
        order = 1 if step % 2 else -1
        steps.append([seconds(*work) for work in works[::order]][::order])
        actions.append(action)
        snapshots.append(world.snapshot)
    stock_step = np.mean([seconds(stock.step, action) for action in actions])
    frames = [
        [[seconds(r.render, snapshot, camera) for camera in ("agent", "wrist")] for r in renderers]
        for snapshot in snapshots[::REPLAN]
    ]
    for renderer in renderers:
        renderer.close()
    return [*np.mean(steps, axis=0), stock_step, *resets, *np.mean(frames[1:], axis=0).ravel()]


def load(kind, view, task):
    """Loads a task and draws its first frames, and then closes the task before it."""
    simulator = kind(task, view)
    simulator.frames(simulator.reset(0, 0))
    if LOADED:
        LOADED.pop().close()
    LOADED.append(simulator)


def loads():
    """Times loads in turns. Each kind has a process, or it would find the other's caches warm."""
    os.environ.update(WORKER_ENVIRONMENT)
    full, draft = View(tuple(CAMERAS), 256, 256), View(("agent",), 128, 128, True)
    kinds = [(FastSimulator, full), (FastSimulator, draft), (StockSimulator, full)]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in kinds]
    # The first task only pays for imports, and shares nothing but the robot with the next.
    tasks = [Task("libero_90", 80), *(Task("libero_10", index) for index in range(10))]
    times = [
        [
            pool.submit(seconds, load, *kind, task).result()
            for pool, kind in zip(pools, kinds, strict=True)
        ]
        for task in tasks
    ]
    for pool in pools:
        pool.shutdown()
    ours, drafts, stock = np.mean(times[1:], axis=0)
    show("A load and its first frames", ours, "stock", stock)
    show("A load and its first draft", drafts, "stock", stock)


def main(arguments):
    loads()
    means = np.mean([measure(Task("libero_10", index)) for index in range(10)], axis=0)
    step, bare, stock_step, reset, stock_reset, agent, wrist, plain_agent, plain_wrist, draft, _ = (
        means
    )
    show("A step", step, "mj_step × 25", bare)
    show("A step", step, "stock", stock_step)
    show("A reset", reset, "stock", stock_reset)
    show("An agent frame", agent, "MuJoCo alone", plain_agent)
    show("A wrist frame", wrist, "MuJoCo alone", plain_wrist)
    show("A draft", draft, "a full frame", agent)
